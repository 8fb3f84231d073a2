"""Builds the host tensors of one graph anew, from constants and the sizes of values that are in memory anyway."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_ops.graph.editing import Names
from ort_ops.shapes import Facts
from ort_ops.symbolic.dims import Dim, Symbol, dim_of, symbol_of, symbols_in, terms_of
from ort_ops.symbolic.facts import Fact

# How many functions deep a size is computed from others, before it is read from a tensor instead.
_MAX_DEPTH = 2
# The first opset at which ORT has each function for int64.
_FUNCTION_OPSETS = {"Div": 7, "Broadcast": 9, "UnlessZero": 9, "Min": 12, "Max": 12}
_SHAPE_SLICE_OPSET = 15


class _Source(NamedTuple):
    value: ir.Value
    axis: int
    # Reading this size would keep the value out of a region.
    pins: bool


class ShapeTensors:
    """Follows a walk through `graph`. New nodes go in front of `cursor`, and equal ones are made once."""

    def __init__(self, graph: ir.Graph, outer: ShapeTensors | None, facts: Facts, names: Names, opset: int) -> None:
        self.graph = graph
        self.cursor: ir.Node | None = None
        self._outer = outer
        self._facts = facts
        self._names = names
        self._opset = opset
        self._sources: dict[Dim, _Source] = {}
        self._made: dict[Hashable, ir.Value] = {}

    def offer(self, value: ir.Value, *, pins: bool = False) -> None:
        """Lets the nodes from here on read the sizes of `value`. The earliest offer of a size wins."""
        for axis, dim in enumerate(self._facts[value].dims or ()):
            if not isinstance(dim, int):
                known = self._source(dim, may_pin=True)
                if known is None or (known.pins and not pins):
                    self._sources[dim] = _Source(value, axis, pins)

    def can_build(self, fact: Fact) -> bool:
        if fact.contents is None or fact.constant is not None:
            return fact.contents is not None
        if fact.dtype != ir.DataType.INT64 or fact.contents.ndim > 1:
            return False
        return all(self._reachable(dim, may_pin=True) for dim in fact.contents.ravel())

    def build(self, fact: Fact) -> ir.Value:
        """A value with the contents of `fact`, which `can_build` has accepted."""
        assert fact.contents is not None
        if fact.constant is not None:
            return self.constant(fact.constant)
        if fact.contents.ndim == 0:
            dim = fact.contents.item()
            source = self._direct(dim)
            vector, position = (self._node("Shape", source.value), source.axis) if source else (self._size(dim), 0)
            value = self._node("Gather", vector, self.constant(np.array(position, np.int64)))
        else:
            value = self._vector(fact.contents.tolist())
        self._facts[value] = Fact(fact.dtype, fact.dims, fact.contents, host=True)
        return value

    def constant(self, array: np.ndarray) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            tensor = ir.tensor(array.copy())
            self._made[key] = self._insert("Constant", [], [ir.AttrTensor("value", tensor)])
            self._facts[self._made[key]] = Fact(tensor.dtype, array.shape, array, fixed=True)
        return self._made[key]

    def _source(self, dim: Dim, may_pin: bool) -> _Source | None:
        source = self._sources.get(dim)
        if source is not None and (may_pin or not source.pins):
            return source
        return self._outer._source(dim, may_pin) if self._outer else None

    def _reachable(self, dim: Dim, may_pin: bool, depth: int = 0) -> bool:
        return self._source(dim, may_pin) is not None or self._computable(dim, may_pin, depth)

    def _computable(self, dim: Dim, may_pin: bool, depth: int = 0) -> bool:
        symbol = symbol_of(dim)
        if symbol is None:
            return all(self._reachable(dim_of(each), may_pin, depth) for each in symbols_in(dim))
        if depth == _MAX_DEPTH or self._opset < _FUNCTION_OPSETS.get(symbol.function or "", self._opset + 1):
            return False
        return all(self._reachable(operand, may_pin, depth + 1) for operand in symbol.operands)

    def _direct(self, dim: Dim) -> _Source | None:
        """The axis to read `dim` from, or None if it is better computed."""
        if isinstance(dim, int):
            return None
        # A product of known sizes is computed, which keeps no further tensor alive.
        if self._computable(dim, may_pin=False):
            return self._source(dim, may_pin=False) if symbol_of(dim) else None
        return self._source(dim, may_pin=True)

    def _vector(self, dims: Sequence[Dim]) -> ir.Value:
        def origin(dim: Dim) -> Hashable:
            source = self._direct(dim)
            return source.value if source else isinstance(dim, int)

        for index, dim in enumerate(dims):
            # The constants may be sizes of the same tensor too, and then one node reads them all.
            source = self._direct(dim)
            first = source.axis - index if source else -1
            if source and first >= 0 and (self._facts[source.value].dims or ())[first:][: len(dims)] == tuple(dims):
                return self._axes(source.value, list(range(first, first + len(dims))))
        parts = []
        for key, run in itertools.groupby(dims, origin):
            if isinstance(key, ir.Value):
                parts.append(self._axes(key, [source.axis for dim in run if (source := self._direct(dim))]))
            elif key:
                parts.append(self.constant(np.array(list(run), np.int64)))
            else:
                parts += map(self._size, run)
        return parts[0] if len(parts) == 1 else self._node("Concat", *parts, axis=0)

    def _axes(self, value: ir.Value, axes: list[int]) -> ir.Value:
        if axes == list(range(self._facts.rank(value) or 0)):
            return self._node("Shape", value)
        if self._opset >= _SHAPE_SLICE_OPSET and axes == list(range(axes[0], axes[-1] + 1)):
            return self._node("Shape", value, start=axes[0], end=axes[-1] + 1)
        return self._node("Gather", self._node("Shape", value), self.constant(np.array(axes, np.int64)))

    def _size(self, dim: Dim) -> ir.Value:
        """`dim` as a vector of one element."""
        if isinstance(dim, int):
            return self.constant(np.array([dim], np.int64))
        if source := self._direct(dim):
            return self._axes(source.value, [source.axis])
        if symbol := symbol_of(dim):
            return self._function(symbol)
        terms = [
            self._chain("Mul", [*(self._size(dim_of(s)) for s in monomial), *map(self._size, {factor} - {1})])
            if monomial
            else self._size(factor)
            for monomial, factor in terms_of(dim)
        ]
        return self._chain("Add", terms)

    def _function(self, symbol: Symbol) -> ir.Value:
        operands = [self._size(operand) for operand in symbol.operands]
        if symbol.function == "UnlessZero":
            size, fallback = operands
            return self._node("Where", self._node("Equal", size, self._size(0)), fallback, size)
        if symbol.function != "Broadcast":
            return self._chain(str(symbol.function), operands)
        result = operands[0]
        for operand in operands[1:]:
            result = self._node("Where", self._node("Equal", result, self._size(1)), operand, result)
        return result

    def _chain(self, op_type: str, operands: Sequence[ir.Value]) -> ir.Value:
        result = operands[0]
        for operand in operands[1:]:
            result = self._node(op_type, result, operand)
        return result

    def _node(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        key = (op_type, inputs, tuple(attributes.items()))
        if key not in self._made:
            self._made[key] = self._insert(op_type, inputs, [ir.AttrInt64(*item) for item in attributes.items()])
        return self._made[key]

    def _insert(self, op_type: str, inputs: Sequence[ir.Value], attributes: Sequence[ir.Attr]) -> ir.Value:
        assert self.cursor is not None
        value = ir.Value(name=self._names.value(f"sizes/{op_type}_output"))
        node = ir.Node("", op_type, inputs, attributes, outputs=[value], name=self._names.node(f"sizes/{op_type}"))
        self.graph.insert_before(self.cursor, node)
        return value
