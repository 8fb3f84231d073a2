"""Checks the nodes of users' operators, and writes down the types that ONNX Runtime needs to load them."""

import onnx_ir as ir

from ort_ops.custom import definition, tracing
from ort_ops.custom.definition import CustomOp
from ort_ops.errors import InvalidInput, InvalidModel, OrtOpsError
from ort_ops.graph import editing
from ort_ops.passes.state import State
from ort_ops.shapes import Facts, user_operators
from ort_ops.symbolic.site import attributes_of


class InvalidUserNode(InvalidModel):
    """A node does not fit the definition of a user's operator."""


def describe(state: State) -> None:
    """An output whose type cannot be found is left to ONNX Runtime, which may know more."""
    for node in editing.all_nodes(state.model.graph):
        if (op := definition.find(node.domain, node.op_type)) is None:
            continue
        try:
            _describe(op, node, state.facts)
        except OrtOpsError as error:
            raise InvalidUserNode(f"{op.name} node {editing.label(node)!r}: {error}") from None
        state.model.opset_imports.setdefault(node.domain, 1)
        state.user_nodes.append(node)
        state.report.user_nodes.append(editing.label(node))


def _describe(op: CustomOp, node: ir.Node, facts: Facts) -> None:
    op.signature.attributes(attributes_of(node))
    op.signature.padded(node.inputs)
    inputs = user_operators.described_inputs(op, node, facts)
    try:
        outputs = user_operators.output_facts(op, node, facts)
    except OrtOpsError as error:
        if inputs is not None and tracing.is_exact(op.signature, inputs):
            raise
        if not op.output_types and any(value.name and value.type is None for value in node.outputs):
            raise InvalidInput(f"on trial sizes, {error}. Give its outputs a value_info with their types.") from None
        return
    if outputs and len(node.outputs) > len(outputs):
        raise InvalidInput(f"it has {len(node.outputs)} outputs, but outputs= gives {len(outputs)}.")
    for position, (value, fact) in enumerate(zip(node.outputs, outputs, strict=False)):
        if not value.name or fact.dtype is None:
            continue
        if value.dtype and value.dtype != fact.dtype:
            given, declared = fact.dtype.name.lower(), value.dtype.name.lower()
            raise InvalidInput(f"output {position} is {given}, but the model says {declared}. Correct its value_info.")
        value.type = ir.TensorType(fact.dtype)
        if value.shape is None:
            value.shape = facts.shape(value)
