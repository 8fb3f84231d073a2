"""Copies of values, nodes and function calls, with their subgraphs."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

ValueMap = dict[ir.Value, ir.Value | None]


def copy_value(value: ir.Value) -> ir.Value:
    """A value of the same name and description, with no producer and no uses."""
    copy = ir.Value(
        name=value.name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        const_value=value.const_value,
        metadata_props=dict(value.metadata_props),
    )
    copy.meta.update(value.meta)  # Holds the quantization annotations.
    return copy


def copy_nodes(nodes: Iterable[ir.Node], values: ValueMap, attributes: Mapping[str, ir.Attr]) -> list[ir.Node]:
    """Copies that read through `values`, which gains their outputs. Attribute references take from `attributes`."""
    copies = []
    for node in nodes:
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else values.get(value, value) for value in node.inputs],
            [made for old in node.attributes.values() if (made := _copy_attribute(old, values, attributes))],
            overload=node.overload,
            outputs=[copy_value(value) for value in node.outputs],
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        values.update(zip(node.outputs, copy.outputs, strict=True))
        copies.append(copy)
    return copies


def copy_call(
    function: ir.Function, inputs: Sequence[ir.Value | None], call: ir.Node
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """Copies of the function's nodes that read `inputs` and the attributes of `call`, and the outputs among them."""
    values: ValueMap = dict.fromkeys(function.inputs)
    values.update(zip(function.inputs, inputs, strict=False))
    defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
    nodes = copy_nodes(function, values, {**defaults, **call.attributes})
    return nodes, [values.get(formal) for formal in function.outputs]


def _copy_attribute(attribute: ir.Attr, values: ValueMap, given: Mapping[str, ir.Attr]) -> ir.Attr | None:
    name = attribute.name
    if attribute.ref_attr_name:
        if attribute.ref_attr_name not in given:
            return None
        attribute = given[attribute.ref_attr_name]
    content = attribute.value
    if attribute.type == ir.AttributeType.GRAPH:
        content = _copy_graph(content, values, given)
    elif attribute.type == ir.AttributeType.GRAPHS:
        content = [_copy_graph(graph, values, given) for graph in content]
    return ir.Attr(name, attribute.type, content, doc_string=attribute.doc_string)


def _copy_graph(graph: ir.Graph, values: ValueMap, attributes: Mapping[str, ir.Attr]) -> ir.Graph:
    own = {value: copy_value(value) for value in (*graph.inputs, *graph.initializers.values())}
    values.update(own)
    nodes = copy_nodes(graph, values, attributes)
    return ir.Graph(
        [own[value] for value in graph.inputs],
        [values.get(value) or copy_value(value) for value in graph.outputs],
        nodes=nodes,
        initializers=[own[value] for value in graph.initializers.values()],
        name=graph.name,
        doc_string=graph.doc_string,
        metadata_props=dict(graph.metadata_props),
    )
