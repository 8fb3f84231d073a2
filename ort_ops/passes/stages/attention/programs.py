"""Writes the nodes of a cone as an Attention operator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops.errors import InvalidInput
from ort_ops.ops.attention import HOST_SLOTS, Attention
from ort_ops.ops.base import MAX_HOST_ELEMENTS
from ort_ops.ops.fused import Program, Step
from ort_ops.passes.fusion.units import Unit
from ort_ops.passes.stages.attention.cones import Cone
from ort_ops.passes.stages.attention.cores import Guard
from ort_ops.passes.stages.attention.factors import Factor
from ort_ops.passes.stages.attention.scope import Scope, Unfit, source

# A value of the program, before it has a number: its kind, and its place among those of that kind.
_HOST, _DEVICE, _PRODUCT, _CONSTANT, _STEP = range(5)
_Name = tuple[int, int]


def stage_of(cone: Cone, scope: Scope) -> tuple[Attention, list[ir.Value | None]]:
    """The operator and its inputs. Like layers get equal operators, in whatever order the graph has their nodes."""
    core, writer = cone.core, _Writer(cone, scope)
    outputs = [writer.ordered(writer.name(each.value), each) for each in core.operands]
    writer.names[core.first.result.value] = (_PRODUCT, 0)
    writer.names[core.second.result.value] = writer.ordered((_PRODUCT, 1), core.second.result)
    outputs += [writer.name(source(core.softmax)), writer.name(core.second.left.value)]
    if scope.facts.dtype(core.second.left.value) != core.dtype:
        outputs[-1] = writer.step("Cast", [outputs[-1]], {"to": int(core.dtype or 0)})[0]
    outputs += map(writer.name, [core.result, *cone.written, *cone.kept])
    try:
        op = Attention(
            writer.program(outputs).encode(),
            core.scale,
            guarded=core.guard is Guard.NAN_ROWS,
            written=len(cone.written),
            wide=scope.facts.dtype(core.first.result.value) != core.dtype,
            zeroes_shut_rows=core.guard is Guard.SHUT_ROWS,
            tf32=core.dtype == ir.DataType.FLOAT,  # No kernel covers that type unless it is allowed.
            spreads=core.second.spreads,
        )
    except InvalidInput as error:
        raise Unfit(f"it is too large for one stage: {error}") from None
    hosts, tensors = writer.inputs
    return op, [*hosts, *[None] * (HOST_SLOTS - len(hosts)), *tensors]


class _Writer:
    def __init__(self, cone: Cone, scope: Scope) -> None:
        self._cone, self._scope = cone, scope
        self.names: dict[ir.Value, _Name] = {}
        self.inputs: tuple[list[ir.Value], list[ir.Value]] = [], []
        self._constants: dict[Hashable, np.ndarray] = {}
        self._steps: list[tuple[str, Sequence[_Name | None], Mapping[str, Any], int]] = []
        self._results = 0

    def name(self, value: ir.Value) -> _Name:
        """Adds what it is computed from, if that is not there yet."""
        if value not in self.names:
            if unit := self._cone.maker(value):
                self.names.update(zip(unit.outputs, self._unit(unit), strict=True))
            else:
                self.names[value] = self._uniform(value) or self._input(_DEVICE, value)
        return self.names[value]

    def ordered(self, name: _Name, factor: Factor) -> _Name:
        return name if factor.is_plain else self.step("Transpose", [name], {"perm": factor.order})[0]

    def step(
        self, op_type: str, inputs: Sequence[_Name | None], attributes: Mapping[str, Any], count: int = 1
    ) -> list[_Name]:
        self._steps.append((op_type, inputs, attributes, count))
        self._results += count
        return [(_STEP, place) for place in range(self._results - count, self._results)]

    def program(self, outputs: Sequence[_Name]) -> Program:
        counts = [*map(len, self.inputs), 2, len(self._constants)]

        def number(name: _Name) -> int:
            return sum(counts[: name[0]]) + name[1]

        steps = tuple(
            Step(op_type, tuple(name and number(name) for name in inputs), attributes, count)
            for op_type, inputs, attributes, count in self._steps
        )
        return Program(counts[0], counts[1] + 2, tuple(self._constants.values()), steps, tuple(map(number, outputs)))

    def _unit(self, unit: Unit) -> list[_Name]:
        if unit in self._cone.core.skipped:
            return [self.name(source(unit))]
        if (index := self._scope.picked(unit)) is not None:  # As a slice, its elements keep their strides.
            axis = self._constant(np.array([unit.form.attributes.get("axis", 0)], np.int64))
            bounds = [self._constant(np.array([each], np.int64)) for each in (index, index + 1)]
            return self.step("Squeeze", [*self.step("Slice", [self.name(source(unit)), *bounds, axis], {}), axis], {})
        as_data = dict(unit.tensors)
        operands: list[_Name | None] = []
        for position, each in enumerate(unit.form.operands):
            if isinstance(each, ir.Value):
                operands.append(self.name(each) if position in as_data else self._input(_HOST, each))
            else:
                operands.append(None if each is None else self._constant(each))
        return self.step(unit.form.op_type, operands, unit.form.attributes, len(unit.outputs))

    def _input(self, kind: int, value: ir.Value) -> _Name:
        if value not in self.inputs[kind]:
            self.inputs[kind].append(value)
        return kind, self.inputs[kind].index(value)

    def _constant(self, array: np.ndarray) -> _Name:
        key = array.dtype, array.shape, array.tobytes()
        self._constants.setdefault(key, array)
        return _CONSTANT, list(self._constants).index(key)

    def _uniform(self, value: ir.Value) -> _Name | None:
        """A stored mask that masks nothing, as exporters leave for models of a fixed length, needs no load."""
        facts = self._scope.facts
        if not facts[value].fixed or facts.dtype(value) != ir.DataType.BOOL or facts.count(value) > MAX_HOST_ELEMENTS:
            return None
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or len(distinct := np.unique(tensor.numpy())) != 1:
            return None
        operands = [distinct.reshape(()), np.array(tensor.shape.numpy(), np.int64)]
        return self.step("Expand", list(map(self._constant, operands)), {})[0]
