"""Moves a constant factor into a float16 product where it could overflow apart, as ONNX Runtime's optimiser does."""

from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.passes.state import State
from ort_ops.symbolic.site import CONTRIB, attribute

_PRODUCTS = [("", "MatMul", ""), (CONTRIB, "FusedMatMul", "")]


def absorb(state: State, leave: Container[ir.Node]) -> bool:
    """Those that enlarge an operand, and those that shrink the result."""
    facts, changed = state.facts, False
    for node in [node for node in editing.all_nodes(state.model.graph) if node.op_identifier() in _PRODUCTS]:
        (result,) = node.outputs
        if node in leave or facts.dtype(result) != ir.DataType.FLOAT16 or facts[result].fixed:
            continue
        for position in range(len(node.inputs)):
            while (value := node.inputs[position]) and _only_reader(value) and not facts[value].fixed:
                found = _scaling(value.producer(), node, state, leave)
                if found is None or abs(found[1]) <= 1:
                    break
                editing.set_input(node, position, found[0])
                _scale(node, found[1], state)
                changed = True
        while (reader := _only_reader(result)) and (found := _scaling(reader, node, state, leave)):
            if abs(found[1]) >= 1:
                break
            editing.take_over(reader.outputs[0], result)
            editing.remove(reader)
            _scale(node, found[1], state)
            changed = True
    return changed


def _only_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if editing.use_count(value) == 1 and not value.is_graph_output() else None


def _scaling(
    node: ir.Node | None, product: ir.Node, state: State, leave: Container[ir.Node]
) -> tuple[ir.Value, float] | None:
    """The tensor that the node scales, and the factor."""
    if node is None or node in leave or node.graph is not product.graph or len(node.inputs) != 2:
        return None
    divides = node.op_identifier() == ("", "Div", "")
    if not divides and node.op_identifier() != ("", "Mul", ""):
        return None
    for tensor, other in [node.inputs] if divides else [node.inputs, node.inputs[::-1]]:
        constant = state.facts.constant(other) if tensor and other else None
        if tensor is None or constant is None or constant.size != 1 or constant.ndim > (state.facts.rank(tensor) or 0):
            continue
        if 0 < abs(number := float(constant.item())) < float("inf"):
            return tensor, 1 / number if divides else number
    return None


def _scale(product: ir.Node, factor: float, state: State) -> None:
    alpha = attribute(product, "alpha", 1.0) * factor
    product.domain, product.op_type = CONTRIB, "FusedMatMul"
    product.attributes.add(ir.AttrFloat32("alpha", alpha))
    state.model.opset_imports.setdefault(CONTRIB, 1)
