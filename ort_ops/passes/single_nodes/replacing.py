"""The passes that put one of the five operators in the place of a standard node."""

import onnx_ir as ir

from ort_ops import ops, shapes
from ort_ops.graph import editing, standard_bodies
from ort_ops.graph.bodies import make_node
from ort_ops.passes.extensions import fences
from ort_ops.passes.ranges import give_ranges_scalars
from ort_ops.passes.single_nodes import lowering
from ort_ops.passes.single_nodes.lowering import Declined, Lowered
from ort_ops.passes.single_nodes.selection import Verdict, judge
from ort_ops.passes.state import Goal, State
from ort_ops.storage import aliases


def candidates(model: ir.Model) -> list[ir.Node]:
    return [node for node in editing.all_nodes(model.graph) if lowering.is_candidate(node)]


def repair(state: State) -> None:
    """Mends what paddle2onnx gets wrong."""
    nodes = candidates(state.model) if state.settings.repair else []
    for node, lowered in [(node, lowering.lower(state.site(node), repair=True)) for node in nodes]:
        if not isinstance(lowered, Lowered) or not lowered.repaired or node in state.sealed:
            continue
        state.take(node, lowered.repaired, repaired=True)
        new = _successor(state, node, lowered.op, len(lowered.inputs))
        for value in new.outputs:
            value.type = ir.TensorType(lowered.output_dtype)
        stand_ins = [ir.Value(type=ir.TensorType(lowered.output_dtype)), *(ir.Value() for _ in new.inputs[1:])]
        standard_bodies.attach(state.bodies, new, stand_ins)
        editing.splice([node], [new], node.outputs, new.outputs)
    if state.taken:
        state.facts = shapes.infer(state.model, state.settings.example_inputs)


def replace_single_nodes(state: State) -> None:
    """Takes or declines each node that no region holds."""
    chosen = []
    for node in candidates(state.model):
        lowered = lowering.lower(state.site(node))
        verdict = _verdict(state, node, lowered)
        if verdict.take and isinstance(lowered, Lowered):
            state.take(node, verdict.reason)
            if state.settings.target == "native" and _borders_on_float16_work(node, state.facts):
                aliases.keep_name(node)
            chosen.append((node, lowered, lowering.transpose_after(node, state.facts)))
        elif not node.meta.get(editing.MADE):
            state.decline(node, verdict.reason)
    if chosen:
        give_ranges_scalars(state.model, state.facts, state.bodies.names)
    # Only now, since there are no facts of the values that a new node makes.
    for node, lowered, transpose in chosen:
        old, op = ([node, transpose], ops.WhereIndex()) if transpose else ([node], lowered.op)
        for value in old[-1].outputs:  # ONNX Runtime's inference stops at a custom node.
            if value.type is None and (dtype := state.facts.dtype(value)):
                value.type = ir.TensorType(dtype)
            value.shape = state.facts.shape(value) if value.shape is None else state.facts.declaration(value)
        new = _successor(state, node, op, len(lowered.inputs))
        embedded = state.bodies.attach(new, old, new.inputs, old[-1].outputs)
        editing.splice(old, [new], old[-1].outputs, new.outputs)
        editing.remove_if_unused(embedded)


def _successor(state: State, node: ir.Node, op: ops.Op, input_count: int) -> ir.Node:
    """A native node with the name, the notes and the first inputs of `node`, which may have changed since `lower`."""
    name = node.name or state.bodies.names.node(editing.label(node))
    new = make_node(op, node.inputs[:input_count], len(node.outputs), name)
    new.doc_string = node.doc_string
    new.metadata_props.update(node.metadata_props)
    return new


def _borders_on_float16_work(node: ir.Node, facts: shapes.Facts) -> bool:
    """The CPU provider computes float16 in float32, and skips the rounding beside a node only if it is named Cast."""
    if node.op_type != "Cast" or list(node.attributes) != ["to"] or (x := node.inputs[0]) is None:
        return False
    sides = [(x, [x.producer()]), (node.outputs[0], node.outputs[0].consumers())]
    neighbours = (each for value, nodes in sides if facts.dtype(value) == ir.DataType.FLOAT16 for each in nodes)
    return any(each is not None and not lowering.is_candidate(each) for each in neighbours)


def _verdict(state: State, node: ir.Node, lowered: Lowered | Declined) -> Verdict:
    if isinstance(lowered, Declined):
        return Verdict(False, lowered.reason)
    if node in state.sealed:
        return Verdict(False, state.sealed[node])
    if state.settings.target == "extensions" and fences.are_impossible(node, state.model, state.facts):
        return Verdict(False, "in a subgraph, the extensions route takes float8 only from opset 21")
    if lowered.invalid:
        subject = f"{node.op_type} node {editing.label(node)!r}"
        state.report.notes.append(f"{subject}: {lowered.invalid}, so it will fail. {lowering.REPAIR_HINT}.")
    goal = Goal.ALL if node in (state.reopened or ()) else state.goal
    return judge(state.site(node), lowered, goal, state.left_to_ort)
