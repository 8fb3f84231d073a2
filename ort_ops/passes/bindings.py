"""Keeps a model right whose user binds one buffer as both an input and an output, as streaming models do with state.

That works in stock ONNX Runtime if the output depends on every node that reads the input. So whatever computes such a
node must still come before that output, or write it: within one node, the runtime sees to an overlap.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Kind, entry, reads_sizes
from ort_ops.shapes import Facts


class Bindings:
    """A set of a graph's outputs is an integer, with one bit for each."""

    def __init__(self, graph: ir.Graph, facts: Facts) -> None:
        self.graph, self._facts = graph, facts
        self.own: dict[ir.Value, int] = defaultdict(int)
        self._by_dtype: dict[ir.DataType | None, int] = defaultdict(int)
        for position, value in enumerate(graph.outputs):
            self.own[value] |= 1 << position
            self._by_dtype[facts.dtype(value)] |= 1 << position
        # The outputs that are, or are computed from, each value.
        self.dependents = self.own.copy()
        for node in reversed(graph):
            spread(self.dependents, union(self.dependents, node.outputs), editing.values_read(node))
        self._in_input: dict[ir.Value, bool] = {}

    def needs_copy(self, node: ir.Node) -> bool:
        """Whether a node that only copies is all that keeps an input from being overwritten before it is read."""
        awaiting = self.awaiting(node)
        values = list(node.outputs) if awaiting else []
        while values:
            for reader in values.pop().consumers():
                if entry(reader).kind is Kind.RESHAPE:
                    values += reader.outputs
                elif not reads_sizes(reader) and awaiting & ~union(self.dependents, reader.outputs):
                    return True
        return False

    def awaiting(self, node: ir.Node) -> int:
        """The outputs that depend on `node`, and that could overwrite what it reads."""
        found = 0
        for value in node.inputs[entry(node).kind is Kind.RESHAPE :]:
            if value is not None and self._lies_in_input(value):
                found |= self._by_dtype[self._facts.dtype(value)]
        return found and found & union(self.dependents, node.outputs)

    def _lies_in_input(self, value: ir.Value) -> bool:
        """A stock reshape gives the memory that it was given."""
        path = [value]
        while path[-1] not in self._in_input and (node := path[-1].producer()) and entry(node).kind is Kind.RESHAPE:
            if not node.inputs or node.inputs[0] is None:
                break
            path.append(node.inputs[0])
        found = self._in_input.get(path[-1], path[-1].is_graph_input())
        self._in_input.update(dict.fromkeys(path, found))
        return found


def union(outputs: dict[ir.Value, int], values: Iterable[ir.Value]) -> int:
    return functools.reduce(int.__or__, (outputs[value] for value in values), 0)


def spread(outputs: dict[ir.Value, int], more: int, values: Iterable[ir.Value]) -> None:
    for value in values:
        outputs[value] |= more
