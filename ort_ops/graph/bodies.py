"""Gives each custom node a model-local function in standard ONNX, which runs where the library is absent."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import ops
from ort_ops.graph import copying, editing
from ort_ops.symbolic.site import attributes_of

DOMAINS = (ops.DOMAIN, f"{ops.DOMAIN}.ext")
ORIGIN_KEY = "ort_ops.origin"
"""Node metadata: the names and notes of the nodes in the body. Bodies are shared, so they cannot hold these."""

_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT)

ConstantLookup = Callable[[ir.Value], np.ndarray | None]


class Bodies:
    """The bodies of one model. Equal bodies are one function, whose overload is a digest of its content."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = editing.Names(model)
        self._overloads: dict[str | None, str] = {}

    def attach(
        self,
        node: ir.Node,
        body: Sequence[ir.Node],
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value],
        *,
        constant: ConstantLookup | None = None,
    ) -> list[ir.Value]:
        """Makes a copy of `body` the function of `node`, and imports the node's domain. The graph is not edited.

        `body` reads `inputs` and gives `outputs`, which stand for the node's own, position by position. Anything else
        that it reads must be an initializer, a Constant's output or known to `constant`. Such values are copied into
        the function, and returned.
        """
        numbers: dict[ir.Value | None, int] = {None: -1}
        for position, value in enumerate([*inputs, *(value for member in body for value in member.outputs)]):
            numbers.setdefault(value, position)
        embedded = list(dict.fromkeys(v for member in body for v in member.inputs if v and v not in numbers))
        # Large models repeat a few bodies thousands of times, and making one costs far more than recognising it.
        outline = None if embedded else _outline(node, body, outputs, numbers)
        if outline is None or outline not in self._overloads:
            constants = {value: _constant_node(value, constant) for value in embedded}
            function = self._function(node, body, inputs, outputs, constants)
            self.model.functions.setdefault(function.identifier(), function)
            self._overloads[outline] = function.overload
        node.overload = self._overloads[outline]
        self.model.opset_imports.setdefault(node.domain, version_of(node.domain))
        if any(member.graph is not None for member in body):
            node.metadata_props[ORIGIN_KEY] = json.dumps([_origin(member) for member in body], separators=(",", ":"))
        return embedded

    def _function(
        self,
        node: ir.Node,
        body: Sequence[ir.Node],
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value],
        constants: Mapping[ir.Value, ir.Node],
    ) -> ir.Function:
        formals = [ir.Value(name=f"x{position}") for position in range(len(inputs))]
        values: copying.ValueMap = {value: made.outputs[0] for value, made in constants.items()}
        for actual, formal in zip(inputs, formals, strict=True):
            if actual is not None:
                values.setdefault(actual, formal)
        copies = copying.copy_nodes(body, values, {})
        for member, copy in zip(body, copies, strict=True):
            copy.attributes.update((name, each) for name, each in member.attributes.items() if each.is_ref())
            _state_defaults(copy, self.model.opset_imports.get("", 0))
        nodes = [*constants.values(), *copies]
        _make_anonymous(nodes)

        domains = sorted({member.domain for member in nodes})
        imports = {domain: self.model.opset_imports.setdefault(domain, 1) for domain in domains}
        results = [made for value in outputs if (made := values[value]) is not None]
        function = ir.Function(
            node.domain,
            node.op_type,
            graph=ir.Graph(formals, results, nodes=nodes, opset_imports=imports),
            attributes=[ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in node.attributes],
        )
        content = ir.serde.serialize_function(function).SerializeToString(deterministic=True)
        function.overload = hashlib.sha256(content).hexdigest()[:16]
        return function


def _state_defaults(node: ir.Node, opset: int) -> None:
    """ONNX Runtime crashes as it expands a body in which one of its own norms leaves out an attribute."""
    if not node.domain and node.op_type.endswith("LayerNormalization") and not onnx.defs.has(node.op_type, opset):
        for default in make_attributes({"axis": -1, "epsilon": 1e-5, "stash_type": 1}):
            node.attributes.setdefault(default.name, default)


def _outline(
    node: ir.Node, body: Sequence[ir.Node], outputs: Sequence[ir.Value], numbers: Mapping[ir.Value | None, int]
) -> str | None:
    """All that a body's function depends on, or None if an attribute is too rich to compare as text."""
    parts: list[Any] = [
        node.domain,
        node.op_type,
        len(node.inputs),
        list(node.attributes),
        [numbers[v] for v in outputs],
    ]
    for member in body:
        if any(attribute.type not in _PLAIN_ATTRIBUTES for attribute in member.attributes.values()):
            return None
        attributes = [(name, attribute.value) for name, attribute in member.attributes.items()]
        named = [value.name != "" for value in member.outputs]
        parts.append((member.op_identifier(), attributes, [numbers[value] for value in member.inputs], named))
    return repr(parts)


def version_of(domain: str) -> int:
    """The version at which a model imports our domain, or a user's."""
    return ops.DOMAIN_VERSION if domain == ops.DOMAIN else 1


def make_node(op: ops.Op, inputs: Sequence[ir.Value | None], output_count: int, name: str) -> ir.Node:
    """The native node for `op`, in no graph yet and without a body."""
    return ir.Node(
        ops.DOMAIN, op.op_type, inputs, make_attributes(op.attributes()), num_outputs=output_count, name=name
    )


def op_of(node: ir.Node) -> ops.Op:
    """What a native node means. Raises `InvalidInput` if it is malformed."""
    return ops.build(node.op_type, attributes_of(node), len(node.outputs))


def make_attributes(attributes: Mapping[str, Any]) -> list[ir.Attr]:
    made = []
    for name, value in attributes.items():
        if isinstance(value, float):
            made.append(ir.AttrFloat32(name, value))
        elif isinstance(value, tuple | list) and any(isinstance(item, float) for item in value):
            made.append(ir.AttrFloat32s(name, list(value)))
        elif isinstance(value, tuple | list):
            made.append(ir.AttrInt64s(name, [int(item) for item in value]))
        elif isinstance(value, str | bytes):
            made.append(ir.AttrString(name, value if isinstance(value, str) else value.decode()))
        else:
            made.append(ir.AttrInt64(name, int(value)))
    return made


def _constant_node(value: ir.Value, lookup: ConstantLookup | None) -> ir.Node:
    array = lookup(value) if lookup else None
    if array is None:
        tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
        if tensor is None:
            raise ValueError(f"The body reads {value.name!r}, which is neither an input of its node nor a constant.")
        array = tensor.numpy()
    return editing.constant_node(ir.Tensor(array), ir.Value(name="constant"))


def _make_anonymous(nodes: Sequence[ir.Node]) -> None:
    """Strips all that differs between two uses of one body."""
    for position, node in enumerate(nodes):
        node.name, node.doc_string = f"{node.op_type}{position}", None
        node.metadata_props.clear()
        for index, value in enumerate(node.outputs):
            value.name = f"v{position}_{index}" if value.name != "" else ""
            value.type = value.shape = value.doc_string = value.const_value = None
            value.metadata_props.clear()


def _origin(node: ir.Node) -> dict[str, Any]:
    fields = {
        "name": node.name,
        "outputs": [value.name or "" for value in node.outputs],
        "doc": node.doc_string,
        "metadata": node.metadata_props,
    }
    return {key: value for key, value in fields.items() if value}
