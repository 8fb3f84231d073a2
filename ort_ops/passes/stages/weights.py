"""Has a model's arithmetic on its weights done once, and tells products which of their inputs are weights."""

import itertools
from collections.abc import Container

import onnx_ir as ir

from ort_ops import ops
from ort_ops.graph import editing
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.passes import constants, cost
from ort_ops.passes.state import State
from ort_ops.shapes import Facts
from ort_ops.shapes.inputs import UNKNOWN_WEIGHT
from ort_ops.symbolic.site import operator

# In float32 and rounded once, these give what stock's 16-bit kernels give, but for the last place.
_ARITHMETIC = (
    *("Abs", "Add", "Cos", "Div", "Exp", "Log", "Mul", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Sub"),
    *("Tanh", "ReduceL2", "ReduceMean", "ReduceSum"),
)
_PRODUCTS = ("Gemm", "MatMul")
# The CPU folds at every load and keeps its float32 copies, so all the steps together read and write this much at most.
_MOST_BYTES = 32 << 20
_MOST_MULTIPLICATIONS = 1 << 30


def fold_narrow_arithmetic(state: State, leave: Container[ir.Node]) -> bool:
    """Puts 16-bit steps on constants, such as a weight norm, between Casts, since ONNX Runtime folds only float32."""
    model, facts = state.model, state.facts
    if any(value.meta.get(UNKNOWN_WEIGHT) for value in model.graph.inputs):
        return False  # Steps on a supplied weight may run each time, and are then better off in an engine.

    def foldable(nodes: list[ir.Node]) -> list[ir.Node]:
        folded = constants.folded(model, facts, set(nodes)) if nodes else set()
        return [node for node in nodes if node in folded]

    nodes = [node for node in editing.all_nodes(model.graph) if node not in leave and _is_worth_folding(node, facts)]
    nodes = foldable(_affordable(foldable(nodes), facts))
    for node, dtype in [(node, facts.dtype(node.outputs[0])) for node in nodes]:
        write = editing.NodeWriter()
        wide = [write("Cast", value, to=ir.DataType.FLOAT) for value in _operands(node)]
        result = write(node.op_type, *wide, *filter(None, node.inputs[len(wide) :]))
        write.nodes[-1].attributes.update(node.attributes)
        result = write("Cast", result, to=dtype)
        write.name_after(node, state.bodies.names)
        editing.splice([node], write.nodes, node.outputs, [result])
    return bool(nodes)


def _affordable(nodes: list[ir.Node], facts: Facts) -> list[ir.Node]:
    """The smallest come first, since each saves a run as many launches as a large one."""
    sizes = {node: sum(cost.value_bytes(facts, value) for value in (*_operands(node), *node.outputs)) for node in nodes}
    rising = sorted(nodes, key=sizes.__getitem__)
    totals = dict(zip(rising, itertools.accumulate(sizes[node] for node in rising), strict=True))
    return [node for node in nodes if totals[node] <= _MOST_BYTES]


def _operands(node: ir.Node) -> list[ir.Value]:
    """Its inputs, but for a reduction's axes."""
    return list(filter(None, node.inputs[:1] if node.op_type.startswith("Reduce") else node.inputs))


def _is_worth_folding(node: ir.Node, facts: Facts) -> bool:
    if operator(node) not in (*_ARITHMETIC, *_PRODUCTS) or len(node.outputs) != 1 or not node.inputs:
        return False
    first, result, operands = node.inputs[0], node.outputs[0], _operands(node)
    dtype = facts.dtype(result)
    if first is None or dtype not in constants.NARROW or any(facts.dtype(value) != dtype for value in operands):
        return False
    if not facts[result].fixed or any(facts[value].dims is None for value in (*operands, result)):
        return False
    if node.op_type in _PRODUCTS:
        return facts.count(result) * max(facts.guess(first) or (1,)) <= _MOST_MULTIPLICATIONS
    # A region computes a broadcast for less than it would pay to load it.
    return facts.count(result) <= max(map(facts.count, operands))


def mark(state: State) -> None:
    """Runs last, when it is settled which constants our own kernels compute. A product may fetch the others early."""
    untouched: set[ir.Value] = set()
    for node in editing.all_nodes(state.model.graph) if state.settings.engine else ():
        given = {place: value for place, value in enumerate(node.inputs) if value is not None}
        weights = [place for place, value in given.items() if value.is_initializer() or value in untouched]
        if node.domain != ops.DOMAIN and len(weights) == len(given):
            untouched.update(node.outputs)
        elif node.op_identifier()[:2] == (ops.DOMAIN, "Product"):
            node.attributes.add(ir.AttrInt64s("weights", [place for place in weights if place >= HOST_SLOTS]))
