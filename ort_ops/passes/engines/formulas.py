"""Follows a model's shape arithmetic node by node, into formulas over tensors' sizes, which an engine computes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.indexmap.sizes import ARITHMETIC, Code, pinned
from ort_ops.ops.base import HostValue
from ort_ops.ops.table import Kind, entry, reads_sizes
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import NO_ANSWER, Site, Unknown

_EXACT = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_MOST_ELEMENTS = 64
# An engine refuses an overflow, which in ONNX Runtime wraps. So a constant beyond this may only be moved or chosen.
_LARGEST_OPERAND = 1 << 40
_CHOOSERS = ("Min", "Max", "Where")


@dataclass(eq=False)
class Formula:
    """WORD has a tensor and an axis. A formula's serial is above those of its operands."""

    code: Code
    left: Term | ir.Value
    right: Term
    serial: int


Term = int | Formula


def needed(terms: Iterable[Term], known: Container[Term] = ()) -> list[Term]:
    """The terms and all that they are made of, operands first, but for those that are `known`."""
    found: dict[Term, None] = {}
    pending = list(terms)
    while pending:
        if (term := pending.pop()) not in found and term not in known:
            found[term] = None
            if isinstance(term, Formula) and not isinstance(term.left, ir.Value):
                pending += [term.left, term.right]
    return sorted(found, key=lambda term: term.serial if isinstance(term, Formula) else -1)


def _loses(op: str, large: Term) -> bool:
    """Whether Min or Max prefers any size to it."""
    return isinstance(large, int) and op == ("Min" if large > 0 else "Max")


class Formulas:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._facts, self._opset = facts, model.opset_imports.get("", 0)
        self._made: dict[tuple[Code, Any, Term], Formula] = {}
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._measured: dict[ir.Value, dict[ir.Value, None]] = {}
        self._extents: dict[ir.Value, list[Formula]] = {}
        self._large: set[Term] = set()  # The formulas that may choose a constant beyond `_LARGEST_OPERAND`.
        self._renamed: dict[ir.Value, ir.Value] = {}
        self.nodes: dict[ir.Node, int] = {}
        """Those that were followed, each with its place in the order."""
        for node in editing.all_nodes(model.graph):
            if node.domain == "" and node.outputs and all(facts[value].host for value in node.outputs):
                with contextlib.suppress(*NO_ANSWER):
                    self._follow(Site(node, facts, self._opset))

    def of(self, value: ir.Value | None) -> np.ndarray | None:
        """The words of a host value as an array of terms, or None if an engine cannot compute them."""
        constant = self._facts[value].constant
        if constant is not None and constant.dtype in dtypes.ALL and constant.size <= _MOST_ELEMENTS:
            return np.array(list(map(pinned, HostValue.of(constant).words)), object).reshape(constant.shape)
        return None if value is None else self._arrays.get(value)

    def measured(self, value: ir.Value | None) -> list[ir.Value]:
        """The tensors whose Shape nodes lead to `value`."""
        is_constant = value is None or self._facts[value].constant is not None
        return [] if is_constant else [self._renamed.get(each, each) for each in self._measured[value]]  # type: ignore[index]

    def makers(self, values: Iterable[ir.Value | None]) -> list[ir.Node]:
        """The nodes that compute `values` from those tensors and from constants, in order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer() if value and self._facts[value].constant is None else None
            if node and node not in found:
                found.add(node)
                pending += () if reads_sizes(node) else node.inputs
        return sorted(found, key=self.nodes.__getitem__)

    def rename(self, old: ir.Value, new: ir.Value) -> None:
        self._renamed[old] = new
        for formula in self._extents.pop(old, ()):
            formula.left = new

    def _follow(self, site: Site) -> None:
        node = site.node
        outputs = [self._facts[value] for value in node.outputs]
        shapes = [fact.guess for fact in outputs if fact.dtype in _EXACT and fact.dims == fact.guess]
        if len(shapes) != len(outputs) or any(each is None or np.prod(each) > _MOST_ELEMENTS for each in shapes):
            raise Unknown
        arrays: Sequence[Any]
        if reads_sizes(node):
            arrays, measured = [self._sizes(site)], [node.inputs[0]]
        else:
            given = [value for value in node.inputs if value is not None]
            if any(self.of(value) is None or self._facts.dtype(value) not in _EXACT for value in given):
                raise Unknown
            arrays, measured = self._results(site, shapes), [x for value in given for x in self.measured(value)]
        arrays = [np.array(array, object).reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]
        for value, array in zip(node.outputs, arrays, strict=True):
            self._arrays[value], self._measured[value] = array, dict.fromkeys(measured)  # type: ignore[arg-type]
        self.nodes[node] = len(self.nodes)

    def _sizes(self, site: Site) -> Any:
        tensor, fact = site.node.inputs[0], site.inputs[0]
        if tensor is None or fact.dtype not in dtypes.BY_ONNX_CODE or fact.host:
            raise Unknown
        sizes = [d if isinstance(d, int) else self._make(Code.WORD, tensor, n) for n, d in enumerate(site.dims())]
        if site.op == "Size":
            return self._product(sizes)
        return sizes[site.attribute("start", 0) : site.attribute("end")]

    def _results(self, site: Site, shapes: Sequence[Any]) -> Sequence[Any]:
        operator, operands = entry(site.node), [self.of(value) for value in site.node.inputs]
        if operator.kind is Kind.RESHAPE:
            return operands[:1]
        if operator.contents and (operator.kind in (Kind.MOVEMENT, Kind.JOIN, Kind.GATHER) or site.op == "Expand"):
            site.inputs = [
                fact if fact.constant is not None or array is None else replace(fact, contents=array)
                for fact, array in zip(site.inputs, operands, strict=True)
            ]
            return [np.asarray(each).astype(object) for each in operator.contents(site, shapes)]
        arrays = [each for each in operands if each is not None]
        if site.op not in _CHOOSERS and any(self._is_large(term) for each in arrays for term in each.ravel().tolist()):
            raise Unknown
        dtype = self._facts.dtype(site.node.outputs[0])
        if site.op == "ReduceProd" and arrays[0].ndim == 1 and np.prod(shapes[0]) == 1 and arrays[0].size > 1:
            return [self._wrapped(self._product(arrays[0].tolist()), dtype)]
        function = self._function(site, dtype)
        rows = list(zip(*(each.ravel().tolist() for each in np.broadcast_arrays(*arrays)), strict=True))
        results = [self._wrapped(function(*row), dtype) for row in rows]
        for row, result in zip(rows, results, strict=True):
            if any(self._is_large(term) and not _loses(site.op, term) for term in row):
                self._large.add(result)
        return [results]

    def _is_large(self, term: Term) -> bool:
        return abs(term) > _LARGEST_OPERAND if isinstance(term, int) else term in self._large

    def _function(self, site: Site, dtype: ir.DataType | None) -> Callable[..., Term]:
        add, subtract, floor_divide, modulo, minimum, maximum = (
            functools.partial(self._make, code)
            for code in (Code.ADD, Code.SUBTRACT, Code.DIVIDE, Code.MODULO, Code.MINIMUM, Code.MAXIMUM)
        )
        multiply = self._multiply

        def less(a: Term, b: Term) -> Term:
            return maximum(minimum(subtract(b, a), 1), 0)

        def differ(a: Term, b: Term) -> Term:
            return add(less(a, b), less(b, a))

        def absolute(a: Term) -> Term:
            return maximum(a, subtract(0, a))

        def divide(a: Term, b: Term) -> Term:
            signs = multiply(maximum(minimum(a, 1), -1), maximum(minimum(b, 1), -1))
            return multiply(signs, floor_divide(absolute(a), absolute(b)))

        functions: dict[str, Callable[..., Term]] = {
            "Abs": absolute,
            "Add": add,
            "And": minimum,
            "Cast": lambda a: differ(a, 0) if dtype == ir.DataType.BOOL else a,
            "Div": divide,
            "Equal": lambda a, b: subtract(1, differ(a, b)),
            "Greater": lambda a, b: less(b, a),
            "GreaterOrEqual": lambda a, b: subtract(1, less(a, b)),
            "Less": less,
            "LessOrEqual": lambda a, b: subtract(1, less(b, a)),
            "Max": lambda *terms: functools.reduce(maximum, terms),
            "Min": lambda *terms: functools.reduce(minimum, terms),
            "Mod": (lambda a, b: subtract(a, multiply(b, divide(a, b)))) if site.attribute("fmod") else modulo,
            "Mul": multiply,
            "Neg": lambda a: subtract(0, a),
            "Not": lambda a: subtract(1, a),
            "Or": maximum,
            "Sub": subtract,
            "Where": lambda condition, a, b: add(multiply(condition, a), multiply(subtract(1, condition), b)),
            "Xor": differ,
        }
        if site.op not in functions or site.attribute("broadcast"):
            raise Unknown
        return functions[site.op]

    def _multiply(self, left: Term, right: Term) -> Term:
        return self._make(Code.MULTIPLY, left, right)

    def _product(self, terms: Sequence[Term]) -> Term:
        return functools.reduce(self._multiply, terms) if terms else 1

    def _wrapped(self, term: Term, dtype: ir.DataType | None) -> Term:
        if dtype != ir.DataType.INT32:
            return term
        return self._make(Code.SUBTRACT, self._make(Code.MODULO, self._make(Code.ADD, term, 1 << 31), 1 << 32), 1 << 31)

    def _make(self, code: Code, left: Term | ir.Value, right: Term) -> Term:
        if isinstance(left, int) and isinstance(right, int):
            if abs(number := ARITHMETIC[code](left, right)) >> 63:
                raise Unknown
            return number
        if (code, left, right) not in self._made:
            made = self._made[code, left, right] = Formula(code, left, right, len(self._made))
            if isinstance(left, ir.Value):
                self._extents.setdefault(left, []).append(made)
        return self._made[code, left, right]
