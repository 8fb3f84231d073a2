"""The extensions form of a model, made from its native form and turned back into it.

A rewrite for this route makes native nodes, unfused, and calls `to_extensions` last. `restore` calls `to_native` first.

One native node `ort_ops::Op(inputs...) -> outputs...` becomes

    data, layout = ai.onnx.contrib::OrtOpsPack(inputs...)
    call         = Constant(the node's name, attributes and output count)
    data, layout = ort_ops.ext::Op(data, layout, call)
    outputs...   = ai.onnx.contrib::OrtOpsUnpack(data, layout, inputs...)

The last node inherits the native node's function body, and is given the inputs for that body's sake alone. The bodies
of the other two give empty tensors, so without the library only the standard nodes are left to run.

A user's operator takes the same form, around `ort_ops.ext::Custom`, whose call names it.
"""

import numpy as np
import onnx_ir as ir

from ort_ops import ops
from ort_ops.custom import definition, through_extensions
from ort_ops.errors import InvalidModel
from ort_ops.extensions import carriers, python_ops
from ort_ops.graph import editing
from ort_ops.ops.names import registered_count
from ort_ops.passes.extensions import fences
from ort_ops.symbolic.site import attributes_of

_PACKED = {"data": ir.DataType.UINT8, "layout": ir.DataType.INT64}
_FIRST_FLOAT8_OPSET = 19


def to_extensions(model: ir.Model) -> None:
    """Replace every native node of the main graph and its subgraphs. Each must have typed outputs and a body."""
    native = [node for node in editing.all_nodes(model.graph) if node.domain == ops.DOMAIN or _is_users(node)]
    if not native:
        return
    names = editing.Names(model)
    fences.add(model, set(native).__contains__, names)
    # Its bodies give empty tensors, so unlike the other nodes it cannot do without a registered name.
    if len({len(node.inputs) for node in native}) > (limit := registered_count(carriers.PACK)):
        raise InvalidModel(f"The nodes have more than {limit} different numbers of inputs. Use the native route.")
    moved = {node.op_identifier() for node in native}
    for node in native:
        _wrap(node, model, names)
    for identifier in sorted(moved & model.functions.keys()):
        body = model.functions.pop(identifier)
        taken = {
            value.name
            for value in (*body.inputs, *(out for node in editing.all_nodes(body.graph) for out in node.outputs))
        }
        for position, role in enumerate(_PACKED):
            name = f"packed_{role}"
            while name in taken:
                name += "_"
            body.inputs.insert(position, ir.Value(name=name))
        _rename(model, body, carriers.DOMAIN, carriers.UNPACK, _packed_identifier(identifier))
    model.opset_imports.pop(ops.DOMAIN, None)
    model.opset_imports.setdefault(python_ops.DOMAIN, ops.DOMAIN_VERSION)
    model.opset_imports.setdefault(carriers.DOMAIN, 1)


def to_native(model: ir.Model) -> None:
    """Undo `to_extensions`. A model with no extensions node is left as it is."""
    unpacks = [node for node in editing.all_nodes(model.graph) if _is(node, carriers.UNPACK)]
    if not unpacks:
        return
    for unpack in unpacks:
        _unwrap(unpack)
    fences.remove(model)
    for identifier in list(model.functions):
        domain, name, overload = identifier
        if domain == python_ops.DOMAIN or (domain, name) == (carriers.DOMAIN, carriers.PACK):
            del model.functions[identifier]
        elif (domain, name) == (carriers.DOMAIN, carriers.UNPACK):
            body = model.functions.pop(identifier)
            for _ in _PACKED:
                body.inputs.pop(0)
            _rename(model, body, *_unpacked_identifier(overload))
    model.opset_imports[ops.DOMAIN] = model.opset_imports.pop(python_ops.DOMAIN, ops.DOMAIN_VERSION)
    if not any(node.domain == carriers.DOMAIN for node in editing.model_nodes(model)):
        model.opset_imports.pop(carriers.DOMAIN, None)


def _is(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == (carriers.DOMAIN, op_type)


def _is_users(node: ir.Node) -> bool:
    return definition.find(node.domain, node.op_type) is not None


def _packed_identifier(identifier: ir.OperatorIdentifier) -> str:
    """The overload of the last node, which remembers the node that it was."""
    domain, op_type, overload = identifier
    return f"{op_type}.{overload}" if domain == ops.DOMAIN else f"{domain}/{op_type}.{overload}"


def _unpacked_identifier(overload: str) -> ir.OperatorIdentifier:
    domain, _, rest = overload.rpartition("/")
    op_type, _, overload = rest.partition(".")
    return domain or ops.DOMAIN, op_type, overload


def _vector(name: str, dtype: ir.DataType) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([None]))


def _wrap(node: ir.Node, model: ir.Model, names: editing.Names) -> None:
    """Put the first three nodes in front of `node`, which itself becomes the last, and so keeps its outputs."""
    assert node.graph is not None
    stem = node.name or node.outputs[0].name

    def packed(part: str) -> list[ir.Value]:
        return [_vector(names.value(f"{stem}/{part}_{role}"), dtype) for role, dtype in _PACKED.items()]

    op_type, attributes = node.op_type, attributes_of(node)
    if node.domain != ops.DOMAIN:
        op_type = through_extensions.OP_TYPE
        attributes = {"operator": f"{node.domain}::{node.op_type}", "attributes": attributes}
    absent = [position for position, value in enumerate(node.inputs) if value is None]
    call = editing.constant_node(
        ir.tensor(python_ops.encode_call(node.name or "", attributes, len(node.outputs), absent)),
        _vector(names.value(f"{stem}/call_json"), ir.DataType.UINT8),
        names.node(f"{stem}/call"),
    )
    # ONNX Runtime refuses a gap among variadic inputs, so `call` fills it.
    inputs = [call.outputs[0] if value is None else value for value in node.inputs]
    pack = ir.Node(
        carriers.DOMAIN,
        carriers.PACK,
        inputs,
        overload=str(len(inputs)),
        outputs=packed("input"),
        name=names.node(f"{stem}/pack"),
    )
    compute = ir.Node(
        python_ops.DOMAIN,
        op_type,
        [*pack.outputs, *call.outputs],
        outputs=packed("output"),
        name=node.name,
        doc_string=node.doc_string,
        metadata_props=dict(node.metadata_props),
    )
    node.graph.insert_before(node, [call, pack, compute])
    compute.name = node.name  # A graph names the unnamed nodes that it is given.
    _add_empty_body(model, pack)
    _add_empty_body(model, compute)

    node.overload = _packed_identifier(node.op_identifier())
    node.domain, node.op_type = carriers.DOMAIN, carriers.UNPACK
    node.name, node.doc_string = names.node(f"{stem}/unpack"), None
    node.metadata_props.clear()
    editing.set_inputs(node, [*compute.outputs, *inputs])


def _unwrap(unpack: ir.Node) -> None:
    compute = _producer(unpack, 0)
    pack, call = _producer(compute, 0), _producer(compute, 2)
    if compute is None or call is None or pack is None or not _is(pack, carriers.PACK):
        raise InvalidModel(f"node {unpack.name!r} has lost the nodes that feed it. Start from the original model.")
    editing.set_inputs(unpack, [None if value in call.outputs else value for value in unpack.inputs[len(_PACKED) :]])
    feeders = {compute, call, pack}
    for value in (value for node in feeders for value in node.outputs):
        if len(feeders) < 3 or value.is_graph_output() or not feeders.issuperset(value.consumers()):
            raise InvalidModel(f"node {unpack.name!r} shares the nodes that feed it. Start from the original model.")
    editing.remove(compute, call, pack)
    unpack.domain, unpack.op_type, unpack.overload = _unpacked_identifier(unpack.overload)
    unpack.name, unpack.doc_string = compute.name, compute.doc_string
    unpack.metadata_props.update(compute.metadata_props)


def _producer(node: ir.Node | None, position: int) -> ir.Node | None:
    value = node.inputs[position] if node is not None and position < len(node.inputs) else None
    return None if value is None else value.producer()


def _add_empty_body(model: ir.Model, node: ir.Node) -> None:
    if node.op_identifier() in model.functions:
        return
    nodes = [
        editing.constant_node(ir.tensor(np.empty(0, dtype.numpy())), ir.Value(name=role), role)
        for role, dtype in _PACKED.items()
    ]
    inputs = [ir.Value(name=f"input_{position}") for position in range(len(node.inputs))]
    # ONNX Runtime lets an input that a function never reads have any type but float8.
    readers = [
        ir.Node("", "Shape", [value], outputs=[ir.Value(name=f"{value.name}_shape")], name=value.name)
        for value in (inputs if model.opset_imports[""] >= _FIRST_FLOAT8_OPSET else ())
    ]
    graph = ir.Graph(
        inputs,
        [constant.outputs[0] for constant in nodes],
        nodes=[*nodes, *readers],
        opset_imports={"": model.opset_imports[""]},
    )
    model.functions[node.op_identifier()] = ir.Function(*node.op_identifier(), graph=graph, attributes=[])


def _rename(model: ir.Model, body: ir.Function, domain: str, name: str, overload: str) -> None:
    body.domain, body.name, body.overload = domain, name, overload
    model.functions[body.identifier()] = body
