"""A region while it is being chosen."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.ops.table import Kind
from ort_ops.passes import cost
from ort_ops.passes.fusion.units import Unit


@dataclass(eq=False)
class Group:
    # The values that it writes to memory, and the typical element count of the first.
    written: list[ir.Value]
    count: int
    # The length of the last axis that its reductions fold, if it has any.
    row: int | None = None
    units: dict[Unit, None] = field(default_factory=dict)
    # The inputs that it reads at any other place than the element, or the row, that it is writing.
    scattered: set[ir.Value] = field(default_factory=set)
    off_row: set[ir.Value] = field(default_factory=set)

    @property
    def moves_last_axis(self) -> bool:
        return any(unit.form.moves_last_axis for unit in self.units)

    @property
    def compacts(self) -> bool:
        return next(iter(self.units)).kind is Kind.COMPACTION

    def inputs(self) -> tuple[list[ir.Value], list[ir.Value]]:
        """What it reads on the host, and from device memory."""
        return _inputs(self.units)

    def has_room(self, units: Iterable[Unit]) -> bool:
        joined = {**self.units, **dict.fromkeys(units)}
        sizes, tensors = _inputs(joined)
        return len(joined) <= cost.MAX_STEPS and len(sizes) <= HOST_SLOTS and len(tensors) <= cost.MAX_INPUTS


def _inputs(units: dict[Unit, None]) -> tuple[list[ir.Value], list[ir.Value]]:
    inner = {value for unit in units for value in unit.outputs}
    sizes = dict.fromkeys(value for unit in units for value in unit.sizes)
    tensors = dict.fromkeys(value for unit in units for _, value in unit.tensors if value not in inner)
    return list(sizes), list(tensors)
