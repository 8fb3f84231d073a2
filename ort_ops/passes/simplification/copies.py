"""Takes the copies between host and device out of a graph that ONNX Runtime has optimised."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Trait, has_trait


def strip_copies(model: ir.Model) -> None:
    """Removes the Memcpy nodes. The next session puts in those that the rewritten graph still needs."""
    for node in list(editing.all_nodes(model.graph)):
        if node.domain != "" or not has_trait(node, Trait.MEMCPY):
            continue
        graph, (source,), (copy,) = node.graph, node.inputs, node.outputs
        assert graph is not None and source is not None
        if copy.is_graph_output():
            if source.producer() is None or source.graph is not graph or source.is_graph_output():
                node.op_type = "Identity"
                continue
            source.name, source.type, source.shape = copy.name, copy.type, copy.shape
            source.doc_string = copy.doc_string
        editing.replace_uses(copy, source)
        editing.remove(node)
