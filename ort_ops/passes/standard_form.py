"""Writes our nodes out in standard ONNX, for providers that must see none of them."""

import onnx_ir as ir

from ort_ops import ops, shapes
from ort_ops.errors import InvalidModel
from ort_ops.graph import editing, inlining, standard_bodies
from ort_ops.graph.bodies import ORIGIN_KEY, Bodies


def write_out_in_standard_nodes(model: ir.Model) -> None:
    """A node's own body will not do if it is the original, which was taken because stock cannot run it."""
    facts, bodies = shapes.infer(model), Bodies(model)
    for node in editing.all_nodes(model.graph):
        if node.domain != ops.DOMAIN or node.op_type == "Fused":
            continue
        types = {value: facts.dtype(value) for value in node.inputs if value}
        if all(types.values()):
            stand_ins = [
                value and ir.Value(type=ir.TensorType(ir.DataType(types[value] or 0))) for value in node.inputs
            ]
            node.metadata_props.pop(ORIGIN_KEY, None)
            standard_bodies.attach(bodies, node, stand_ins)
    inlining.inline_bodies(model, lambda node: True)
    for node in editing.all_nodes(model.graph):
        if node.domain == ops.DOMAIN:
            raise InvalidModel(f"Node {editing.label(node)!r} has no standard body, which these providers need.")
