"""Gives a Dropout and a CastLike the plainer forms that regions know."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import operator


def make_plain(node: ir.Node, facts: Facts) -> None:
    """Edits the node in place, if it is one of them. Its first output keeps its facts."""
    op = operator(node)
    if op == "CastLike" and (dtype := facts[node.inputs[1]].dtype):
        node.op_type = "Cast"
        node.attributes.add(ir.AttrInt64("to", dtype))
        editing.set_inputs(node, node.inputs[:1])
    elif op == "Dropout" and not _may_train(node, facts) and not any(map(editing.is_read, node.outputs[1:])):
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_outputs(1)
        editing.set_inputs(node, node.inputs[:1])


def _may_train(dropout: ir.Node, facts: Facts) -> bool:
    mode = (*dropout.inputs, None, None)[2]
    return mode is not None and ((constant := facts.constant(mode)) is None or bool(constant.any()))
