"""Writes a stage's nodes as the two programs of a Product."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops.dtypes import DType
from ort_ops.ops.fused import Program, Step
from ort_ops.passes.fusion.units import Unit
from ort_ops.passes.stages.products.gathering import Stage
from ort_ops.passes.stages.products.multiplications import Link


def programs(stage: Stage, dtype: DType) -> tuple[Program, Program, list[ir.Value], list[ir.Value]]:
    """The prologue and the epilogue, and the inputs on the host and on the device."""
    sizes = list(dict.fromkeys(size for unit in stage.before + stage.after for size in unit.sizes))
    epilogue = _Writer(sizes, stage.products)
    for each in stage.products:
        result: Hashable = each
        if each.addend:
            factor = [Link("Mul", (np.array(each.beta, dtype),))] * (each.beta != 1)
            result = epilogue.step("Add", [result, epilogue.chain(each.addend, factor)])
        epilogue.aliases[each.result] = epilogue.chain(result, each.after)
    epilogue.add(stage.after)
    second = epilogue.program(stage.outputs)

    prologue, first = _Writer(sizes), stage.products[0]
    prologue.add(stage.before)
    factors = [prologue.chain(first.left, first.before[0])]
    factors += [prologue.chain(each.right, each.before[1]) for each in stage.products]
    return prologue.program([*factors, *epilogue.tensors[len(stage.products) :]]), second, sizes, prologue.tensors


class _Writer:
    """A value is named by anything hashable. One that no step gives becomes a device input."""

    def __init__(self, sizes: Sequence[ir.Value], tensors: Sequence[Any] = ()) -> None:
        self._sizes, self.tensors = [("host", size) for size in sizes], list(tensors)
        self.aliases: dict[Hashable, Hashable] = {}
        self._constants: dict[Hashable, np.ndarray] = {}
        self._steps: dict[Hashable, tuple[str, list[Hashable], Mapping[str, Any]]] = {}

    def step(self, op_type: str, operands: Sequence[Any], attributes: Mapping[str, Any] | None = None) -> Hashable:
        result = ("step", len(self._steps))
        self._steps[result] = op_type, list(map(self._name, operands)), attributes or {}
        return result

    def chain(self, value: Hashable, links: Sequence[Link]) -> Hashable:
        for link in links:
            value = self.step(link.op_type, [value, *link.others], link.attributes)
        return value

    def add(self, units: Sequence[Unit]) -> None:
        for unit in units:
            as_data = dict(unit.tensors)
            operands = [
                ("host", each) if isinstance(each, ir.Value) and position not in as_data else each
                for position, each in enumerate(unit.form.operands)
            ]
            self.aliases[unit.outputs[0]] = self.step(unit.form.op_type, operands, unit.form.attributes)

    def program(self, outputs: Sequence[Hashable]) -> Program:
        results = list(map(self._name, outputs))
        numbers = {name: n for n, name in enumerate([*self._sizes, *self.tensors, *self._constants, *self._steps])}
        steps = tuple(
            Step(op_type, tuple(None if name is None else numbers[name] for name in operands), attributes)
            for op_type, operands, attributes in self._steps.values()
        )
        constants = tuple(self._constants.values())
        return Program(len(self._sizes), len(self.tensors), constants, steps, tuple(numbers[name] for name in results))

    def _name(self, value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            key = (value.dtype, value.shape, value.tobytes())
            self._constants[key] = value
            return key
        name = self.aliases.get(value, value)
        if isinstance(name, ir.Value) and name not in self.tensors:
            self.tensors.append(name)
        return name
