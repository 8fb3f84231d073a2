"""Removes the nodes and constants that an edit has left without readers."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.symbolic.site import operator


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def detach(node: ir.Node) -> None:
    """Removes `node`, and the uses that it and its subgraphs make of other values."""
    for graph in editing.subgraphs(node):
        for inner in graph.all_nodes():
            for position in range(len(inner.inputs)):
                inner.replace_input_with(position, None)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


class Sweeper:
    """Made before the edit. What the model already left unread stays, and so do nodes that may have effects."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._kept_nodes = {node for node in model.graph.all_nodes() if not any(map(is_read, node.outputs))}
        self._kept_constants = {
            value for graph in model.graphs() for value in graph.initializers.values() if not is_read(value)
        }

    def sweep(self) -> None:
        self._sweep(self._model.graph)

    def _sweep(self, graph: ir.Graph) -> None:
        for node in reversed(list(graph)):
            inner = list(editing.subgraphs(node))
            for each in inner:
                self._sweep(each)
            if not (inner or node in self._kept_nodes or "::" in operator(node) or any(map(is_read, node.outputs))):
                detach(node)
        for name, value in list(graph.initializers.items()):
            if not (is_read(value) or value.is_graph_input() or value in self._kept_constants):
                del graph.initializers[name]
