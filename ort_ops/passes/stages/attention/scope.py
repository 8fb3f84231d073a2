"""One graph, as the search for attention reads it."""

from collections.abc import Container

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.ops.table import Kind, reads_sizes
from ort_ops.passes.bindings import Bindings
from ort_ops.passes.fusion.units import Unit, translate
from ort_ops.passes.state import State
from ort_ops.schedule.flash import covers

_MOVES = frozenset(["Transpose", "Expand", "Tile", "Slice", "Split"])


class Unfit(Exception):
    """An attention that stays as it is. The message says why."""


class Scope:
    def __init__(self, graph: ir.Graph, state: State, leave: Container[ir.Node]) -> None:
        self.graph, self.state, self.facts, self._leave = graph, state, state.facts, leave
        self.order = {node: place for place, node in enumerate(graph)}
        self.bindings = Bindings(graph, state.facts)
        # The nodes of other stages, and those whose results must stay in memory for the sake of their sizes.
        self.barred: set[ir.Node] = set()
        self._units: dict[ir.Node, Unit | None] = {}

    def may_take(self, node: ir.Node | None) -> bool:
        if node is None or node not in self.order or node in self._leave or node in self.barred:
            return False
        return not any(self.facts[value].host for value in node.outputs)

    def unit(self, node: ir.Node | None) -> Unit | None:
        """The node as a step, if a stage may hold it."""
        if node is None or not self.may_take(node):
            return None
        if node not in self._units:
            self._units[node] = translate(node, self.facts, self.state.opset, allow_contrib=True)
        return self._units[node]

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """Without those of this graph that read only its sizes."""
        return [node for node in value.consumers() if not (reads_sizes(node) and node in self.order)]

    def only_reader(self, value: ir.Value) -> ir.Node | None:
        """The one node that needs the value's elements, if it has them as one input."""
        readers = self.readers(value)
        is_private = len(readers) == 1 and readers[0].inputs.count(value) == 1 and not value.is_graph_output()
        return readers[0] if is_private else None

    def picked(self, unit: Unit) -> int | None:
        """The one place that a Gather takes along its axis, if that is a constant within it."""
        if unit.form.op_type != "Gather" or (dims := unit.site.inputs[0].dims) is None:
            return None
        index, axis = unit.site.inputs[1].constant, unit.form.attributes.get("axis", 0)
        if index is None or index.ndim or not -len(dims) <= axis < len(dims) or not isinstance(size := dims[axis], int):
            return None
        return int(index) % size if -size <= int(index) < size else None

    def is_view(self, unit: Unit) -> bool:
        """Whether it only gives the elements of its first operand other places."""
        if not unit.tensors or unit.tensors[0][0] != 0:
            return False
        return unit.kind is Kind.RESHAPE or unit.form.op_type in _MOVES or self.picked(unit) is not None


def source(unit: Unit) -> ir.Value:
    """The first of its operands that are in device memory."""
    return unit.tensors[0][1]


def check_covered(state: State, dtype: ir.DataType | None, size: int, value_size: int) -> None:
    target, known = state.settings.engine, dtypes.BY_ONNX_CODE.get(dtype or 0)
    if target is None or known is None or not covers(target.architecture, target.tf32, known, size, value_size):
        raise Unfit(f"no kernel takes {known} heads of sizes {size} and {value_size} on this card, with these options")
