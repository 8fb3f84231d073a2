"""Makes Product stages of MatMul, Gemm, Einsum and ORT's fused forms of them."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.graph.bodies import make_node
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.ops.product import Product
from ort_ops.passes import constants
from ort_ops.passes.fusion.regions import hand_over
from ort_ops.passes.report import FusedRegion, counted
from ort_ops.passes.stages.products.gathering import Gatherer, Stage
from ort_ops.passes.stages.products.multiplications import Multiplication, Unfit, multiplication
from ort_ops.passes.stages.products.programs import programs
from ort_ops.passes.state import State
from ort_ops.shapes import Facts


def multiply_outer_products(state: State, leave: Container[ir.Node]) -> bool:
    """A sum of one term is a Mul, which fuses with its neighbours, and never rounds a position to TensorFloat-32."""
    changed = False
    for node in editing.all_nodes(state.model.graph):
        if node.op_identifier() == ("", "MatMul", "") and len(node.inputs) == 2 and node not in leave:
            left, right = (state.facts[value].dims or () for value in node.inputs)
            if min(len(left), len(right)) >= 2 and left[-1] == right[-2] == 1:
                node.op_type, changed = "Mul", True
    return changed


def make_stages(state: State, leave: Container[ir.Node]) -> bool:
    facts = state.facts
    reasons: Counter[tuple[str, str]] = Counter()
    outputs: list[tuple[ir.Value, ir.Value]] = []
    folded = constants.folded(state.model, facts)
    for graph in editing.all_graphs(state.model.graph):
        products = list(_products((node for node in graph if node not in folded), state, leave, reasons))
        for stage in Gatherer(graph, facts, state.opset, leave).stages(products) if products else ():
            outputs += zip(stage.outputs, _add_node(graph, stage, state).outputs, strict=True)
    # Only now, since each body is copied from nodes that still read the original values.
    for old, new in outputs:
        hand_over(old, new, facts, name_sizes=False)
    for (op_type, reason), count in reasons.items():
        state.report.notes.append(f"Left to ONNX Runtime: {counted(count, f'{op_type} node')}, as {reason}.")
    return bool(outputs)


def _products(
    nodes: Iterable[ir.Node], state: State, leave: Container[ir.Node], reasons: Counter[tuple[str, str]]
) -> Iterator[Multiplication]:
    for node in nodes:
        on_host = any(state.facts[value].host for value in node.outputs)
        if node in leave or on_host or not any(map(editing.is_read, node.outputs)):
            continue
        try:
            if found := multiplication(state.site(node)):
                _check_broadcast(found, state.facts)
                yield found
        except Unfit as reason:
            reasons[node.op_type, str(reason)] += 1


def _check_broadcast(found: Multiplication, facts: Facts) -> None:
    """The library takes one stride for the whole batch, so a factor that repeats along a part of it is written out."""
    shapes = []
    for value, links in zip((found.left, found.right), found.before, strict=True):
        shape = facts.guess(value) or ()
        for link in links if shape else ():
            if link.op_type == "Transpose":
                shape = tuple(shape[axis] for axis in link.attributes["perm"])
            elif link.op_type == "Reshape":
                shape = tuple(int(size) or shape[axis] for axis, size in enumerate(link.others[0]))
            else:
                shape = (*shape[:-2], *[1] * len(link.others[0]), *shape[-2:])
        shapes.append(shape)
    rank = max(map(len, shapes))
    batches = [((1,) * rank + shape)[-rank:][:-2] for shape in shapes]
    batch = math.prod(map(max, *batches))
    traffic = sum(map(facts.count, (found.left, found.right, found.result)))
    for shape, own in zip(shapes, batches, strict=True):
        if 1 < math.prod(own) < batch and batch * math.prod(shape[-2:]) > 2 * traffic:
            raise Unfit("a large factor repeats along a part of the batch")


def _add_node(graph: ir.Graph, stage: Stage, state: State) -> ir.Node:
    facts, names, target, first = state.facts, state.bodies.names, state.settings.engine, stage.products[0]
    assert target is not None
    dtype = dtypes.from_onnx(facts.dtype(first.left) or 0)
    prologue, epilogue, sizes, tensors = programs(stage, dtype)
    members, inputs = stage.nodes, [*sizes, *[None] * (HOST_SLOTS - len(sizes)), *tensors]
    op = Product(
        prologue.encode(),
        epilogue.encode(),
        len(stage.products),
        first.scale,
        target.tf32 and dtype == dtypes.FLOAT32,
        target.timed,
    )
    node = make_node(op, inputs, len(stage.outputs), names.node(f"{editing.label(first.node)}/product"))
    state.bodies.attach(node, members, inputs, stage.outputs, constant=facts.constant)
    for old, new in zip(stage.outputs, node.outputs, strict=True):
        new.name = names.value(f"{old.name}/unfused")
    graph.insert_after(first.node, node)
    labels, op_types = zip(*((editing.label(member), member.op_type) for member in members), strict=True)
    state.report.regions.append(FusedRegion(str(node.name), labels, op_types, 0))
    return node
