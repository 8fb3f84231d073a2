"""Cuts the Shape nodes loose from the tensors that an attention stage no longer stores."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import reads_sizes
from ort_ops.passes.simplification.shape_tensors import ShapeTensors
from ort_ops.passes.stages.attention.cones import Cone
from ort_ops.passes.stages.attention.scope import Scope, source


class Pins:
    """`stuck` are the nodes whose sizes cannot be had from anywhere else."""

    def __init__(self, cone: Cone, inputs: list[ir.Value], scope: Scope) -> None:
        self._scope = scope
        self._builders: dict[ir.Node, ShapeTensors] = {}
        self.stuck: set[ir.Node] = set()
        members = sorted({*cone.units, *cone.dying}, key=scope.order.__getitem__)
        stored = dict.fromkeys(value for value in inputs if not scope.facts[value].host)
        for node in members:
            unit = cone.units.get(node)
            if unit and unit.is_alias and unit.tensors and source(unit) in stored:  # It can stay, for nothing.
                stored.update(dict.fromkeys(node.outputs))
        given = dict.fromkeys([*scope.state.model.graph.inputs, *scope.graph.inputs])
        last_input = max(map(self._place, inputs), default=-1)
        for node in members:
            values = [value for value in node.outputs if value not in stored and value is not cone.core.result]
            for reader in (each for value in values for each in value.consumers() if each in scope.order):
                if reads_sizes(reader):
                    # The stage's own result serves only a reader that its inputs cannot depend on.
                    earlier = [value for value in stored if self._place(value) < scope.order[reader]]
                    later = [cone.core.result] * (last_input < scope.order[reader])
                    if not self._plan(reader, [*given, *earlier, *later]) and node in cone.dying:
                        self.stuck.add(node)

    def release(self) -> None:
        for reader, builder in self._builders.items():
            if editing.is_read(old := reader.outputs[0]):
                editing.replace_uses(old, builder.build(self._scope.facts[old]))

    def _plan(self, reader: ir.Node, sources: list[ir.Value]) -> bool:
        scope = self._scope
        builder = ShapeTensors(scope.graph, None, scope.facts, scope.state.bodies.names, scope.state.opset)
        builder.cursor = reader
        for value in sources:
            builder.offer(value)
        if can_build := builder.can_build(scope.facts[reader.outputs[0]]) and not reader.outputs[0].is_graph_output():
            self._builders[reader] = builder
        return can_build

    def _place(self, value: ir.Value) -> int:
        node = value.producer()
        return self._scope.order.get(node, -1) if node else -1
