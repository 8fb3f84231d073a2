"""Walks a ModelProto, for questions that are not worth its conversion to onnx-ir."""

from collections.abc import Iterable, Iterator

import onnx

from ort_ops.errors import InvalidModel
from ort_ops.graph.editing import MAX_NESTING

Part = onnx.GraphProto | onnx.NodeProto


def graphs_and_nodes(model: onnx.ModelProto) -> Iterator[Part]:
    """In functions too, and each before those inside it. Raises `InvalidModel` past `MAX_NESTING`."""
    yield model.graph
    for holder in (model.graph, *model.functions):
        yield from _walk(holder.node, 0)


def graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    return (part for part in graphs_and_nodes(model) if isinstance(part, onnx.GraphProto))


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (part for part in graphs_and_nodes(model) if isinstance(part, onnx.NodeProto))


def with_inner_nodes(outer: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    return (part for part in _walk(outer, 0) if isinstance(part, onnx.NodeProto))


def _walk(outer: Iterable[onnx.NodeProto], depth: int) -> Iterator[Part]:
    if depth > MAX_NESTING:
        raise InvalidModel(f"Subgraphs are nested more than {MAX_NESTING} deep. Flatten them.")
    for node in outer:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield graph
                yield from _walk(graph.node, depth + 1)
