"""Replaces each attention that the kernels cover by one stage."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.bodies import make_node
from ort_ops.ops.attention import Attention
from ort_ops.passes import cost
from ort_ops.passes.fusion.regions import hand_over
from ort_ops.passes.report import FusedRegion, counted
from ort_ops.passes.stages.attention.cones import Cone, Cones
from ort_ops.passes.stages.attention.cores import Core, core_of, lacks_ranks, shared_widenings
from ort_ops.passes.stages.attention.pins import Pins
from ort_ops.passes.stages.attention.programs import stage_of
from ort_ops.passes.stages.attention.scope import Scope, Unfit, check_covered
from ort_ops.passes.state import State
from ort_ops.symbolic.dims import symbol_of

# Each product, the softmax and the steps between them read or write the scores.
_PASSES_OVER_SCORES = 4


class _Stage(NamedTuple):
    cone: Cone
    op: Attention
    inputs: list[ir.Value | None]
    pins: Pins


def fuse_attention(state: State, leave: Container[ir.Node]) -> bool:
    reasons: Counter[str] = Counter()
    found, parted = [], False
    for graph in editing.all_graphs(state.model.graph):
        softmaxes = [node for node in graph if node.op_identifier() == ("", "Softmax", "")]
        if softmaxes := [node for node in softmaxes if not state.facts[node.outputs[0]].fixed]:
            scope = Scope(graph, state, leave)
            if _part_widenings(softmaxes, scope):
                scope, parted = Scope(graph, state, leave), True
            found.append((scope, _stages(softmaxes, scope, reasons)))
    state.report.notes += [f"{counted(count, 'attention')} stayed unfused: {why}." for why, count in reasons.items()]
    # Every body is copied while the nodes still read the original values.
    outputs = [pair for scope, stages in found for stage in stages for pair in _add_node(stage, scope)]
    for stage in (stage for _, stages in found for stage in stages):
        stage.pins.release()
    for old, new in outputs:
        hand_over(old, new, state.facts, name_sizes=False)
    return parted or bool(outputs)


def _part_widenings(softmaxes: list[ir.Node], scope: Scope) -> bool:
    """Gives attentions that read the same keys a cast each, since a stage skips only a cast of its own."""
    units = [unit for unit in map(scope.unit, softmaxes) if unit and unit.tensors]
    shared = [each for unit in units for each in shared_widenings(unit, scope)]
    for product, position in shared:
        value = product.inputs[position]
        cast = value.producer() if value else None
        assert value is not None and cast is not None
        write = editing.NodeWriter()
        own = write("Cast", cast.inputs[0], to=ir.DataType.FLOAT)
        write.name_after(cast, scope.state.bodies.names)
        scope.graph.insert_after(cast, write.nodes)
        scope.facts[own] = scope.facts[value]
        editing.set_input(product, position, own)
    return bool(shared)


def _stages(softmaxes: list[ir.Node], scope: Scope, reasons: Counter[str]) -> list[_Stage]:
    stages, cones = [], Cones(scope)
    for node in softmaxes:
        try:
            stage = _stage(node, scope, cones)
        except Unfit as unfit:
            reasons[str(unfit)] += 1
            continue
        if stage:
            stages.append(stage)
            scope.barred |= stage.cone.dying
    return stages


def _stage(node: ir.Node, scope: Scope, cones: Cones) -> _Stage | None:
    if lacks_ranks(node, scope):
        raise Unfit("the rank of an operand or of a mask is not known")
    pinned = False
    while (softmax := scope.unit(node)) and softmax.tensors and (core := core_of(softmax, scope)):
        _check_covered(core, scope)
        cone = cones.of(core)
        op, inputs = stage_of(cone, scope)
        pins = Pins(cone, [value for value in inputs if value is not None], scope)
        if not pins.stuck:
            return _Stage(cone, op, inputs, pins)
        # The second product's result is in memory if the stage ends there.
        scope.barred |= {core.store[0].nodes[0] if each is core.second.node else each for each in pins.stuck}
        pinned = True
    if pinned:
        raise Unfit("the model reads a size of its scores that no other tensor has")
    return None


def _check_covered(core: Core, scope: Scope) -> None:
    queries, _, values = core.operands
    for each in (queries, values):
        dim = (scope.facts[each.value].dims or ())[each.order[-1]]
        # A plan finds the constant that a Reshape's -1 usually stands for.
        if not isinstance(dim, int) and getattr(symbol_of(dim), "function", None) != "Inferred":
            raise Unfit("the size of its heads is not fixed")
    size, value_size = ((scope.facts.guess(each.value) or ())[each.order[-1]] for each in (queries, values))
    check_covered(scope.state, core.dtype, size, value_size)


def _add_node(stage: _Stage, scope: Scope) -> list[tuple[ir.Value, ir.Value]]:
    """Gives the original values, each with the output that is to take its place."""
    cone, state, facts = stage.cone, scope.state, scope.facts
    members = sorted({*cone.units, *cone.dying}, key=scope.order.__getitem__)
    written = [cone.core.result, *cone.written]
    name = state.bodies.names.node(f"{editing.label(cone.core.softmax.nodes[0])}/attention")
    node = make_node(stage.op, stage.inputs, len(written), name)
    state.bodies.attach(node, members, stage.inputs, written, constant=facts.constant)
    for old, new in zip(written, node.outputs, strict=True):
        new.name = state.bodies.names.value(f"{old.name}/unfused")
    scope.graph.insert_after(members[-1], node)
    labels, op_types = zip(*((editing.label(member), member.op_type) for member in members), strict=True)
    saved = _PASSES_OVER_SCORES * cost.value_bytes(facts, cone.core.softmax.outputs[0])
    state.report.regions.append(FusedRegion(name, labels, op_types, saved))
    return list(zip(written, node.outputs, strict=True))
