"""Removes the nodes and constants that an edit has left without readers.

onnx-ir's RemoveUnusedNodesPass would also remove what the model itself left unread, and optional outputs.
"""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.editing import is_read
from ort_ops.symbolic.site import operator


class Sweeper:
    """Made before the edit. What the model already left unread stays, and so do nodes that may have effects."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._kept_nodes = {node for node in editing.all_nodes(model.graph) if not any(map(is_read, node.outputs))}
        constants = (value for graph in editing.all_graphs(model.graph) for value in graph.initializers.values())
        self._kept_constants = {value for value in constants if not is_read(value)}

    def sweep(self) -> None:
        self._sweep(self._model.graph)

    def _sweep(self, graph: ir.Graph) -> None:
        for node in reversed(list(graph)):
            inner = editing.subgraphs(node)
            for each in inner:
                self._sweep(each)
            if not (inner or node in self._kept_nodes or "::" in operator(node) or any(map(is_read, node.outputs))):
                editing.remove(node)
        for name, value in list(graph.initializers.items()):
            if not (is_read(value) or value.is_graph_input() or value in self._kept_constants):
                del graph.initializers[name]
