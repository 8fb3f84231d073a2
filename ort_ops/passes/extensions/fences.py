"""Keeps nodes that run on the CPU away from the edges of subgraphs, where a CUDA session would race with them.

ONNX Runtime copies a subgraph's inputs and outputs on the stream of the node that reads or writes them. A CPU node
has none, so that copy does not wait for the GPU, and a Scan, say, reads its state before it has been computed. A
Reshape that changes nothing stays on the GPU and is not optimised away, and the copies beside it are ordered.

The optimiser drops an Identity, among others, so a standard node in between does not count as a fence.
"""

from collections.abc import Callable

import onnx_ir as ir

from ort_ops import dtypes, shapes
from ort_ops.graph import editing

_MARK = "ort_ops.fence"
# At these, ONNX Runtime has a Cast for float8, but neither a Shape nor a Reshape.
_OPSETS_WITHOUT_FLOAT8_RESHAPE = (19, 20)


def are_impossible(node: ir.Node, model: ir.Model, facts: shapes.Facts) -> bool:
    """Whether the node would need a fence that ONNX Runtime cannot run."""
    if node.graph is model.graph or model.opset_imports[""] not in _OPSETS_WITHOUT_FLOAT8_RESHAPE:
        return False
    codes = (facts.dtype(value) or 0 for value in (*node.inputs, *node.outputs) if value is not None)
    return any(dtypes.BY_ONNX_CODE.get(code) in dtypes.FLOAT8S for code in codes)


def add(model: ir.Model, runs_on_cpu: Callable[[ir.Node], bool], names: editing.Names) -> None:
    for graph in editing.all_graphs(model.graph)[1:]:
        fenced: dict[ir.Value, ir.Value] = {}
        for node in filter(runs_on_cpu, list(graph)):
            for position, value in enumerate(node.inputs):
                if value is not None and _may_enter(graph, value, runs_on_cpu):
                    if value not in fenced:
                        graph.insert_before(node, nodes := _fence(value, names))
                        fenced[value] = nodes[-1].outputs[0]
                    editing.set_input(node, position, fenced[value])
            for value in node.outputs:
                uses = [use for use in value.uses() if not runs_on_cpu(use.node)]
                if uses or value.is_graph_output():
                    graph.insert_after(node, nodes := _fence(value, names))
                    for reader, position in uses:
                        editing.set_input(reader, position, nodes[-1].outputs[0])
                    editing.replace_output(value, nodes[-1].outputs[0])


def remove(model: ir.Model) -> None:
    for graph in editing.all_graphs(model.graph)[1:]:
        for node in graph:
            if _MARK not in node.metadata_props or node.op_type != "Reshape":
                continue
            source, sizes = node.inputs
            assert source is not None and sizes is not None
            editing.replace_uses(node.outputs[0], source)
            editing.remove(node)
            if (shape := sizes.producer()) and not editing.is_read(sizes):
                editing.remove(shape)


def _may_enter(graph: ir.Graph, value: ir.Value, runs_on_cpu: Callable[[ir.Node], bool]) -> bool:
    """Whether ONNX Runtime may feed it to each run of `graph`, once that is optimised."""
    producer = value.producer()
    if producer is None:
        return value.is_graph_input()
    is_neighbour = producer.graph is graph and runs_on_cpu(producer)
    return not is_neighbour and producer.op_identifier() != ("", "Constant", "")


def _fence(value: ir.Value, names: editing.Names) -> list[ir.Node]:
    stem = f"{value.name}/fence"
    sizes = ir.Value(name=names.value(f"{stem}_shape"))
    same = ir.Value(name=names.value(stem), type=value.type, shape=value.shape)
    return [
        ir.Node("", "Shape", [value], outputs=[sizes], name=names.node(f"{stem}_shape")),
        ir.Node("", "Reshape", [value, sizes], outputs=[same], name=names.node(stem), metadata_props={_MARK: ""}),
    ]
