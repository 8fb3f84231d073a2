"""Moves a model's nodes to a domain of the folder's own, each with a body of standard nodes."""

from collections.abc import Mapping

import onnx_ir as ir

from ort_ops import ops
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import Bodies


def move(model: ir.Model, names: Mapping[ir.Node, str], domain: str) -> None:
    """Each node becomes the operator of its name, with no attributes.

    The library registers just these names, so no body needs an overload or a detour.
    """
    bodies, own = Bodies(model), []
    for node, name in names.items():
        flat = _flattened(model, node) if node.op_identifier() in model.functions else None
        node.domain, node.op_type, node.overload = domain, name, ""
        node.attributes.clear()
        if flat:
            bodies.attach(node, list(flat[0]), flat[1], flat[0].outputs)
            own.append(model.functions.pop(node.op_identifier()))
            node.overload = own[-1].overload = ""
        node.metadata_props.clear()
    unused = [key for key, function in model.functions.items() if not inlining.is_users(function)]
    model.functions.update((function.identifier(), function) for function in own)
    inlining.drop_unused_functions(model, unused)
    if names:
        model.opset_imports[domain] = 1
    if not any(node.domain == ops.DOMAIN for node in editing.model_nodes(model)):
        model.opset_imports.pop(ops.DOMAIN, None)


def _flattened(model: ir.Model, node: ir.Node) -> tuple[ir.Graph, list[ir.Value | None]]:
    """What the node does, as a graph with no node of ours, and the values that stand for its inputs."""
    inputs = [value and ir.Value(name=f"x{position}") for position, value in enumerate(node.inputs)]
    outputs = [ir.Value(name=f"y{position}") for position in range(len(node.outputs))]
    call = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), overload=node.overload, outputs=outputs)
    graph = ir.Graph([each for each in inputs if each], outputs, nodes=[call], opset_imports=dict(model.opset_imports))
    inlining.inline_all_bodies(ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values())))
    return graph, inputs
