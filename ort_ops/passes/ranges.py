"""Keeps a Range loadable in a model whose shapes an edit has made plainer."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import operator


def give_ranges_scalars(model: ir.Model, facts: Facts, names: editing.Names) -> None:
    """ORT's Range takes vectors of one element too, unless it knows of them on loading. Our edits may tell it."""
    for node in [node for node in editing.all_nodes(model.graph) if operator(node) == "Range"]:
        write = editing.NodeWriter()
        for position, value in enumerate(node.inputs):
            if facts[value].dims == (1,):
                editing.set_input(node, position, write("Reshape", value, []))
        write.name_after(node, names)
        if node.graph is not None and write.nodes:
            node.graph.insert_before(node, write.nodes)
