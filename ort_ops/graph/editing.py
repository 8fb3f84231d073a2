"""Small edits of onnx-ir graphs that the passes share: walks, fresh names and splices.

An edit takes time in proportion to what it changes. onnx-ir's own go through all the outputs of the graph, all the
inputs of a reader or all the readers of a value, which makes a pass quadratic. So passes call `use_count`, `set_input`,
`replace_uses` and `remove`, and only those reach into onnx-ir's private fields.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

MAX_NESTING = 30
"""Of subgraphs and function calls. Protobuf itself gives up at about 32 subgraphs."""

MADE = "ort_ops.made"
"""In the `meta` of a node that a pass wrote, and that the user therefore does not know."""

# Up to this many, copying a node's inputs costs no more than the rest of an edit.
_FEW_INPUTS = 32
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_OUTPUT_POSITIONS = "ort_ops.output_positions"


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is millions of live objects, which Python's collector would visit again and again as they are made."""
    if not gc.isenabled():
        yield  # Another thread may end its own pause at any moment, and a `disable` after that would last for good.
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_TYPES and not attribute.is_ref():
            found += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return found


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """As `graph.all_nodes()`, in a fraction of its time."""
    for node in graph:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def model_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Those of the main graph and of every function, at any depth."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from all_nodes(graph)


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and its subgraphs at any depth, each before those inside it."""
    return [graph, *(each for node in graph for inner in subgraphs(node) for each in all_graphs(inner))]


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and those of the nodes in its subgraphs."""
    for each in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))):
        yield from (value for value in each.inputs if value is not None)


def label(node: ir.Node) -> str:
    """What to call a node in a message."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


class Names:
    """Hands out names that no node or value of the model has, in any scope."""

    def __init__(self, model: ir.Model) -> None:
        self._values: dict[str, int] = {}
        self._nodes: dict[str, int] = {}
        for graph in all_graphs(model.graph):
            for value in (*graph.inputs, *graph.initializers.values()):
                self._values[value.name or ""] = 0
            for node in graph:
                self._nodes[node.name or ""] = 0
                self._values.update((value.name or "", 0) for value in node.outputs)

    def value(self, wish: str) -> str:
        return _claim(self._values, wish)

    def node(self, wish: str) -> str:
        return _claim(self._nodes, wish)


def _claim(last_suffix: dict[str, int], wish: str) -> str:
    name = wish
    while name in last_suffix:
        last_suffix[wish] += 1
        name = f"{wish}_{last_suffix[wish]}"
    last_suffix[name] = 0
    return name


class NodeWriter:
    """Collects new nodes, in no graph. Lists and numbers among the inputs become int64 constants."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def many(self, op_type: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[ir.Value]:
        values = [item if isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        self.nodes.append(ir.node(op_type, values, attributes, num_outputs=count))
        return list(self.nodes[-1].outputs)

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.many(op_type, inputs, 1, **attributes)[0]

    def constant(self, content: Any, dtype: Any = np.int64) -> ir.Value:
        return self("Constant", value=ir.Tensor(np.array(content, dtype)))

    def name_after(self, node: ir.Node, names: Names) -> None:
        """Names the nodes, which have one output each, and those outputs."""
        for made in self.nodes:
            wish = f"{label(node)}/{made.op_type}"
            made.name, made.outputs[0].name = names.node(wish), names.value(wish)
            made.meta[MADE] = True


def constant_node(tensor: ir.TensorProtocol, output: ir.Value, name: str | None = None) -> ir.Node:
    return ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[output], name=name)


def use_count(value: ir.Value) -> int:
    """How many inputs of nodes are `value`."""
    return len(value._uses)


def is_read(value: ir.Value) -> bool:
    return use_count(value) > 0 or value.is_graph_output()


def set_input(node: ir.Node, position: int, value: ir.Value | None) -> None:
    if len(node.inputs) <= _FEW_INPUTS:
        return node.replace_input_with(position, value)
    inputs: Any = node.inputs if isinstance(node.inputs, list) else list(node.inputs)
    old, inputs[position], node._inputs = inputs[position], value, inputs
    if old is not None:
        old._remove_usage(node, position)
        node._drop_sharding_for_value(old)
    if value is not None:
        value._add_usage(node, position)


def set_inputs(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    """Gives `node` these inputs, however many it had."""
    values = tuple(values)
    for position in range(len(node.inputs)):
        set_input(node, position, None)
    node._inputs = (None,) * len(values)
    for position, value in enumerate(values):
        set_input(node, position, value)


def replace_uses(old: ir.Value, new: ir.Value) -> None:
    """Makes the readers of `old` read `new`, which also takes its places among the graph's outputs."""
    for node, position in old.uses():
        set_input(node, position, new)
    replace_output(old, new)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Puts `new` in each place that `old` has among its graph's outputs, if it has any."""
    while old is not new and old.is_graph_output() and (graph := old.graph) is not None:
        positions: dict[ir.Value, list[int]] = graph.meta.setdefault(_OUTPUT_POSITIONS, {})
        position = positions[old].pop() if positions.get(old) else len(graph.outputs)
        if position < len(graph.outputs) and graph.outputs[position] is old:
            graph.outputs[position] = new
            positions.setdefault(new, []).append(position)
        else:  # This is the first call, or the outputs were edited in another way.
            positions.clear()
            for position, value in enumerate(graph.outputs):
                positions.setdefault(value, []).append(position)


def remove(*nodes: ir.Node) -> None:
    """Takes out nodes that only each other read, and the uses that they and their subgraphs make of other values."""
    for node in nodes:
        for each in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))):
            set_inputs(each, ())
    for node in nodes:
        if node.graph is None or any(map(is_read, node.outputs)):
            raise ValueError(f"Node {label(node)!r} cannot be removed: it is still read, or in no graph.")
        node.graph._nodes.remove(node)
        node.graph = None


def splice(
    old: Sequence[ir.Node],
    new: Sequence[ir.Node],
    old_outputs: Sequence[ir.Value],
    new_outputs: Sequence[ir.Value],
    after: ir.Node | None = None,
) -> None:
    """Puts `new` where the last of `old` is, or behind `after`. `new_outputs` take over names, types and uses."""
    graph = old[0].graph
    assert graph is not None
    graph.insert_after(after or old[-1], new)
    for before, now in zip(old_outputs, new_outputs, strict=True):
        take_over(before, now)
    remove(*old)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the uses of `old`, and its name and description as far as it has them."""
    if old.name:
        new.name = old.name
    new.type = old.type or new.type
    new.shape = new.shape if old.shape is None else old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)
    replace_uses(old, new)


def remove_if_unused(values: Iterable[ir.Value]) -> None:
    """Removes the initializers and Constant nodes among `values` that nothing reads any more."""
    for value in values:
        graph, producer = value.graph, value.producer()
        if graph is None or is_read(value) or value.is_graph_input():
            continue
        if value.is_initializer():
            del graph.initializers[str(value.name)]
        elif producer is not None and producer.op_identifier() == ("", "Constant", ""):
            remove(producer)
