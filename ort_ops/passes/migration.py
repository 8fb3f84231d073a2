"""Reopens a file of format version 1, so that a rewrite chooses its nodes by today's rules, and any file for engines.

That release gave some nodes another meaning than the nodes that they replaced, such as a OneHot before opset 11. Their
bodies are those original nodes. A built or repaired node has no original, and stays.
"""

import onnx
import onnx_ir as ir

from ort_ops import ops
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import DOMAINS, ORIGIN_KEY
from ort_ops.ops.fused import Program
from ort_ops.passes import extensions
from ort_ops.storage import files, protos

NOTE = f"The model was in format version 1, and is now in version {ops.DOMAIN_VERSION}."


def is_due(proto: onnx.ModelProto) -> bool:
    """Whether it is of version 1. A file that only rules changed states none, but may hold two bodies of one name."""
    if old := {opset.domain for opset in proto.opset_import if opset.domain in DOMAINS and opset.version == 1}:
        return bool(old & files.our_domains(proto))
    bodies = {
        (node.domain, node.op_type, node.overload)
        for node in (protos.nodes(proto) if proto.functions else ())
        if any(entry.key == ORIGIN_KEY for entry in node.metadata_props)
    }
    return len(bodies) > len({body[:2] for body in bodies})


def reopen(model: ir.Model, any_version: bool) -> set[ir.Node] | None:
    """Puts back the original nodes, and returns those that were taken one for one. None if the model is to stay."""
    versions = {model.opset_imports[domain] for domain in DOMAINS if domain in model.opset_imports}
    if not (1 in versions or (versions and any_version)):
        return None
    extensions.to_native(model)
    rewritten = {node for node in editing.all_nodes(model.graph) if ORIGIN_KEY in node.metadata_props}
    alone = {node.op_identifier() for node in rewritten if node.domain == ops.DOMAIN and not is_region(node)}
    restored = inlining.inline_bodies(model, rewritten.__contains__)
    return {node for key in alone for node in restored.get(key, ())}


def is_region(node: ir.Node) -> bool:
    """Version 1 also wrote a Cast as a `Fused` node, where ONNX Runtime would have merged it with its neighbour."""
    if node.op_type != "Fused":
        return False
    return [step.op_type for step in Program.decode(node.attributes.get_string("program", "")).steps] != ["Cast"]
