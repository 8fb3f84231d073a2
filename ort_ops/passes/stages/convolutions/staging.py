"""Makes a stage of each channels-last convolution, and of the pointwise steps after it."""

import dataclasses
from collections.abc import Container
from typing import Any

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.graph.bodies import make_node
from ort_ops.ops.convolution import Convolution
from ort_ops.ops.table import Kind, entry, reads_sizes
from ort_ops.passes import cost
from ort_ops.passes.fusion import regions
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.units import Unit, translate
from ort_ops.passes.report import FusedRegion
from ort_ops.passes.stages.convolutions.lowering import SLIDING
from ort_ops.passes.state import State, Target
from ort_ops.schedule import convolutions as schedule
from ort_ops.shapes import Facts

_MOST_STEPS = 16


def make_stages(state: State, leave: Container[ir.Node]) -> bool:
    changed = False
    for graph in editing.all_graphs(state.model.graph):
        # The nodes that a stage may still take in. The last stage is first, so that it gets a sum of two convolutions.
        order = {node: place for place, node in enumerate(graph)}
        free = {node for node in order if node not in leave}
        stages = [_Stage(node, state, free, order) for node in reversed(graph) if SLIDING in node.meta]
        stages.sort(key=lambda stage: stage.place)
        _alternate(stages, state.facts)
        state.report.regions += [stage.insert(graph) for stage in reversed(stages)][::-1]
        changed |= bool(stages)
    return changed


def _alternate(stages: list["_Stage"], facts: Facts) -> None:
    """Has each stage start where its largest input was last touched, since that end is still in the cache."""
    backwards: set[ir.Value] = set()
    for stage in stages:
        tensors = [value for value in (stage.factors[0], *stage.others) if not facts[value].fixed] or stage.factors
        if max(tensors, key=facts.count) in backwards:
            backwards -= {*tensors}
        else:
            stage.op = dataclasses.replace(stage.op, backwards=True)
            backwards |= {*tensors, *stage.members[-1].outputs}


class _Stage:
    def __init__(self, node: ir.Node, state: State, free: set[ir.Node], order: dict[ir.Node, int]) -> None:
        self.node, self.state, self.facts, self.free, self.order = node, state, state.facts, free, order
        transposes: list[Any] = [value and value.producer() for value in node.inputs]
        self.factors: list[ir.Value] = [each.inputs[0] for each in transposes]
        self.core: list[ir.Node] = [*transposes, node, *node.outputs[0].consumers()]
        self.sums = self.core[-1].outputs[0]
        target = state.settings.engine
        assert target is not None
        self._take(self._epilogue(), target)
        dtype, weight = dtypes.from_onnx(self.facts.dtype(self.sums) or 0), self.facts.guess(self.factors[1]) or ()
        if not schedule.is_generated(self.op, dtype, weight, target.architecture):
            # Regions take the rest, along with what comes after it.
            shapes = [self.facts.guess(value) or () for value in (self.sums, *self.others)]
            taken = schedule.library_epilogue(self.op, shapes, weight[1:-1])
            self._take(self._private(self.units[: taken.steps]), target)
        self.members = [*self.core, *(unit.nodes[0] for unit in self.units)]
        self.place = order[self.members[-1]]
        free -= {*self.members}

    def _take(self, units: list[Unit], target: Target) -> None:
        """Makes them the epilogue, whose inputs are the sums and then the `others`."""
        group = Group([units[-1].outputs[0] if units else self.sums], 0, units=dict.fromkeys(units))
        self.units, self.others = units, [value for value in group.inputs()[1] if value is not self.sums]
        epilogue, sliding = regions.program(group, [self.sums, *self.others]), self.node.meta[SLIDING]
        self.op = Convolution(epilogue.encode(), **dataclasses.asdict(sliding), tf32=target.tf32, timed=target.timed)

    def insert(self, graph: ir.Graph) -> FusedRegion:
        """The stages that read its result must be in place, since they hold the old value."""
        state, units = self.state, self.units
        members, inputs = self.members, [*self.factors, *self.others]
        result, name = members[-1].outputs[0], editing.label(self.node)
        stage = make_node(self.op, inputs, 1, state.bodies.names.node(f"{name}/stage"))
        state.bodies.attach(stage, members, inputs, [result], constant=self.facts.constant)
        graph.insert_after(members[-1], stage)
        self.facts[stage.outputs[0]] = self.facts[result]
        stage.outputs[0].name = state.bodies.names.value(f"{result.name}/unfused")
        regions.hand_over(result, stage.outputs[0], self.facts, name_sizes=False)
        for member in members[len(self.core) - 1 : -1]:
            for reader in filter(reads_sizes, member.outputs[0].consumers()):
                editing.set_input(reader, 0, stage.outputs[0])
        shown = [self.node, *members[len(self.core) :]]
        labels, op_types = tuple(map(editing.label, shown)), tuple(member.op_type for member in shown)
        editing.remove(*members)
        return FusedRegion(str(stage.name), labels, op_types, 2 * len(units) * cost.value_bytes(self.facts, self.sums))

    def _epilogue(self) -> list[Unit]:
        """The pointwise steps that follow from the sums, up to one whose result is all that is needed of them."""
        units: list[Unit] = []
        waiting = set(self.sums.consumers())
        while (waiting := {each for each in waiting if not reads_sizes(each)}) and len(units) < _MOST_STEPS:
            if not waiting <= self.free:
                break
            node = min(waiting, key=self.order.__getitem__)
            unit = translate(node, self.facts, self.state.opset, allow_contrib=True)
            if unit is None or unit.operator.kind is not Kind.POINTWISE or unit.sizes or len(unit.nodes) > 1:
                break
            if self.facts.guess(unit.outputs[0]) != self.facts.guess(self.sums):
                break
            units.append(unit)
            waiting = (waiting - {node}) | set(unit.outputs[0].consumers())
        return self._private(units)

    def _private(self, units: list[Unit]) -> list[Unit]:
        """As many of the first as leave no other value that must be written."""
        while units and (not self._is_closed(units) or self._widens_for_regions(units[-1])):
            units = units[:-1]
        return units

    def _widens_for_regions(self, unit: Unit) -> bool:
        """Whether it is a Cast, as before a norm, that its readers can do. The narrow tensor is then the one stored."""
        (result,) = unit.outputs
        if unit.form.op_type != "Cast" or result.is_graph_output():
            return False
        readers = {entry(reader).kind for reader in result.consumers() if not reads_sizes(reader)}
        widens = cost.item_bytes(self.facts, result) > cost.item_bytes(self.facts, unit.nodes[0].inputs[0])
        return widens and readers <= {Kind.POINTWISE, Kind.REDUCTION}

    def _is_closed(self, units: list[Unit]) -> bool:
        members, inner = {unit.nodes[0] for unit in units}, [self.sums, *(unit.outputs[0] for unit in units[:-1])]
        makers = {value.producer() for unit in units for _, value in unit.tensors if value not in inner}
        latest = max((self.order.get(each, -1) for each in makers if each and not self._is_fixed(each)), default=-1)

        def can_wait(reader: ir.Node, value: ir.Value) -> bool:
            """For the sizes of the result. No input of the stage may depend on them."""
            dims = self.facts[value].dims
            is_alike = dims is not None and dims == self.facts[units[-1].outputs[0]].dims
            return reads_sizes(reader) and is_alike and self.order.get(reader, -1) > latest

        return not any(value.is_graph_output() for value in inner) and all(
            reader in members or can_wait(reader, value) for value in inner for reader in value.consumers()
        )

    def _is_fixed(self, node: ir.Node) -> bool:
        return all(self.facts[value].fixed for value in node.outputs)
