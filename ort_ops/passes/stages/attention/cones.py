"""Chooses which of the steps that lead to an attention its stage computes itself."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_ops.ops.table import Kind
from ort_ops.passes import cost
from ort_ops.passes.fusion.units import Unit
from ort_ops.passes.stages.attention.cores import Core
from ort_ops.passes.stages.attention.factors import is_product
from ort_ops.passes.stages.attention.scope import Scope

# Instructions an element. A dearer step is not computed again by every layer and head.
_CHEAP = 4
_MOST_OPERAND_STEPS = 64
_DEEPEST_MASK = 32


@dataclass
class Cone:
    core: Core
    units: dict[ir.Node, Unit]
    # The nodes that nothing else needs. The other members are also computed where they were.
    dying: set[ir.Node]
    # Graph outputs that the stage writes, and other values that it may store because it reads them many times.
    written: list[ir.Value] = field(default_factory=list)
    kept: list[ir.Value] = field(default_factory=list)

    def maker(self, value: ir.Value) -> Unit | None:
        node = value.producer()
        return self.units.get(node) if node else None


class Cones:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._facts = scope, scope.facts
        self._positional: dict[ir.Value, bool] = {}
        self._squares: dict[Unit, frozenset[ir.Value]] = {}

    def of(self, core: Core) -> Cone:
        units = {unit.nodes[0]: unit for unit in core.units}
        cone = Cone(core, units, {*units, core.first.node, core.second.node})
        operands = [each.value for each in core.operands] + [v for unit in core.leading for _, v in unit.tensors]
        self._grow(cone, operands, is_mask=False)
        self._grow(cone, (value for unit in core.scores for _, value in unit.tensors), is_mask=True)
        for factor in core.operands[1:]:
            value = factor.value
            while (unit := cone.maker(value)) and (self._scope.is_view(unit) or unit in core.skipped):
                value = unit.tensors[0][1]
            if unit and value not in (*cone.written, *cone.kept):
                cone.kept.append(value)
        return cone

    def _grow(self, cone: Cone, values: Iterable[ir.Value], is_mask: bool) -> None:
        """Later nodes first, so that each is judged when all its readers have been."""
        scope, seen = self._scope, set(cone.dying)
        pending: list[tuple[int, Unit]] = []

        def consider(value: ir.Value) -> None:
            if (unit := scope.unit(value.producer())) and unit.nodes[0] not in seen:
                seen.add(unit.nodes[0])
                heapq.heappush(pending, (-scope.order[unit.nodes[0]], unit))

        for value in values:
            consider(value)
        while pending:
            unit = heapq.heappop(pending)[1]
            node, is_output = unit.nodes[0], any(value.is_graph_output() for value in unit.outputs)
            dies = all(reader in cone.dying for value in unit.outputs for reader in scope.readers(value))
            if self._facts[unit.outputs[0]].fixed:  # It may be computed once, while the model loads.
                takes = is_mask and not is_output and self._suits_scores(unit, dies=False)
            elif is_mask:
                takes = not is_output and self._suits_scores(unit, dies)
            else:
                takes = len(cone.units) < _MOST_OPERAND_STEPS and self._suits_operand(unit, dies, is_output)
            # A copy must not read an input after an output that shares its buffer has been written.
            if not takes or (not dies and scope.bindings.awaiting(node) & ~scope.bindings.dependents[cone.core.result]):
                continue
            cone.units[node] = unit
            cone.dying.update([node] * dies)
            cone.written[:0] = unit.outputs * is_output
            for _, value in unit.tensors:
                consider(value)

    def _suits_operand(self, unit: Unit, dies: bool, is_output: bool) -> bool:
        if is_output and (not dies or unit.is_alias or len(unit.outputs) > 1):
            return False
        if self._scope.is_view(unit):
            return True
        is_cheap = unit.kind is Kind.JOIN or (unit.kind is Kind.POINTWISE and unit.form.cost <= _CHEAP)
        return dies and is_cheap and not self._is_epilogue(unit)

    def _is_epilogue(self, unit: Unit, depth: int = 4) -> bool:
        """Whether it follows a product, a norm or a lookup, whose kernel does it for nothing."""
        for _, value in unit.tensors if unit.kind is Kind.POINTWISE or unit.is_alias else ():
            if (node := value.producer()) is None or not self._scope.only_reader(value):
                continue
            maker = self._scope.unit(node)
            is_own_kernel = maker and maker.kind in (Kind.REDUCTION, Kind.GATHER) and not self._scope.is_view(maker)
            if is_product(node) or node.op_type in ("Gemm", "Conv") or is_own_kernel:
                return True
            if maker and depth and self._is_epilogue(maker, depth - 1):
                return True
        return False

    def _suits_scores(self, unit: Unit, dies: bool) -> bool:
        """What varies along the keys alone, or the queries alone, is small. It is stored, unless it is positions."""
        value = unit.outputs[0]
        if self._is_positional(value):
            return True
        if not self._is_square(value):
            return False
        return (dies and unit.kind is Kind.POINTWISE) or (_is_cheap(unit) and (dies or self._reads_less(unit)))

    def _is_square(self, value: ir.Value) -> bool:
        dims = self._facts[value].likely_dims or ()
        return len(dims) >= 2 and 1 not in dims[-2:]

    def _is_positional(self, value: ir.Value, depth: int = 0) -> bool:
        """Whether cheap steps make it from no tensor at all."""
        if value not in self._positional:
            unit = self._scope.unit(value.producer())
            self._positional[value] = (
                unit is not None
                and depth < _DEEPEST_MASK
                and _is_cheap(unit)
                and all(self._is_positional(each, depth + 1) for _, each in unit.tensors)
            )
        return self._positional[value]

    def _reads_less(self, unit: Unit, depth: int = 0) -> bool:
        """Whether the stored squares that it would be computed from are no larger than it. A slice reads a part."""
        if unit not in self._squares:
            found: set[ir.Value] = set()
            for _, value in unit.tensors:
                if self._is_square(value) and not self._is_positional(value):
                    maker = self._scope.unit(value.producer())
                    inlines = (
                        maker and depth < _DEEPEST_MASK and _is_cheap(maker) and self._reads_less(maker, depth + 1)
                    )
                    found |= self._squares[maker] if maker and inlines else {value}
            self._squares[unit] = frozenset(found)
        facts, own = self._facts, unit.outputs[0]
        read = sum(
            min(facts.count(each), facts.count(own)) * cost.item_bytes(facts, each) for each in self._squares[unit]
        )
        return read <= cost.value_bytes(facts, own)


def _is_cheap(unit: Unit) -> bool:
    if unit.kind is Kind.POINTWISE:
        return unit.form.cost <= _CHEAP
    return unit.kind in (Kind.RESHAPE, Kind.SOURCE) or unit.form.op_type in ("Slice", "Trilu", "Tile")
