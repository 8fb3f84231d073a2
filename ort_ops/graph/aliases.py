"""Gives each body a name of its own in a file, since ONNX Runtime before 1.27 ignores a function's overload.

In memory, a node has its operator's name, and its overload picks the body. In a file, the bodies are numbered:
`Fused`, `Fused_1`, `Fused_2`. Kernels are registered before the model is known, so only the first few names have one.
The nodes of any later name take a detour, through three functions:

    Fused_40:ort_ops.detour...   calls Fused:DIGEST
    Fused:DIGEST                 calls Fused_40, unless the kernel hides it
    Fused_40                     is the body

An older ONNX Runtime takes the last function of each name, which is always the body.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ort_ops import ops
from ort_ops.extensions import carriers
from ort_ops.graph import editing
from ort_ops.graph.bodies import ORIGIN_KEY
from ort_ops.ops import names

DOMAINS = (ops.DOMAIN, f"{ops.DOMAIN}.ext")

_DETOUR = "ort_ops.detour"
_NO_BODY = "ort_ops.no_body"
_CARRIERS = (carriers.PACK, carriers.UNPACK)
_FIRST_OPSET_WITH_BFLOAT16_IF = 16

Key = ir.OperatorIdentifier


def write(model: ir.Model, *, portable: bool = True) -> None:
    """Puts the model into its stored form. One that is not `portable` has one name an operator, and needs kernels."""
    _rename_operators(model, 0)
    for domain in DOMAINS:
        if domain in model.opset_imports:
            model.opset_imports[domain] = ops.DOMAIN_VERSION
    for (domain, op_type), calls in _calls(model).items() if portable else ():
        ranked = sorted((key for key in calls if key in model.functions), key=lambda key: -len(calls[key]))
        for number, key in enumerate(ranked[1:], 1):
            if not _is_built_in(domain, op_type):  # Its author may well have a `Scale_1` beside `Scale`.
                _add_detour(model, calls[key], f"{op_type}_ort_ops_{number}")
                continue
            kind = names.operator_of(op_type)
            add = _add_alias if number < names.registered_count(kind) else _add_detour
            add(model, calls[key], names.numbered(kind, number))
        if ranked:
            _add(model, first := model.functions[ranked[0]])
            if len(ranked) < len(calls):  # Else an older ONNX Runtime would lend this body to the nodes that have none.
                _add(model, _caller(model, (domain, op_type, _NO_BODY), first, (domain, "HasNoBody", "")))


def read(model: ir.Model) -> None:
    """Undoes `write`, also where ONNX Runtime has inlined the detours and dropped the functions."""
    targets: dict[tuple[str, str], Key] = {}
    for key in [key for key in model.functions if key[2].startswith((_DETOUR, _NO_BODY))]:
        calls = [node for node in model.functions.pop(key).all_nodes() if node.domain]
        if key[2] != _NO_BODY:
            targets[key[:2]] = calls[0].op_identifier()
    for alias, target in targets.items():
        body = model.functions.pop((*alias, ""))
        body.domain, body.name, body.overload = target
        _add(model, body)
    for node in _nodes(model):
        if (node.domain, node.op_type) in targets:
            node.domain, node.op_type, node.overload = targets[node.domain, node.op_type]
        if (name := node.attributes.pop(names.NODE_NAME, None)) is not None:
            node.name = name.as_string()
    _rename_operators(model, None)


def _is_built_in(domain: str, name: str) -> bool:
    return domain in DOMAINS or (domain == carriers.DOMAIN and names.operator_of(name) in _CARRIERS)


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Those outside the standard domain."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from (node for node in editing.all_nodes(graph) if node.domain)


def _rename_operators(model: ir.Model, number: int | None) -> None:
    """Gives the built-in nodes and their functions the name of that number, or with None the operator's own."""

    def renamed(name: str) -> str:
        return names.operator_of(name) if number is None else names.numbered(names.operator_of(name), number)

    for node in _nodes(model):
        if _is_built_in(node.domain, node.op_type):
            node.op_type = renamed(node.op_type)
    for key in [key for key in model.functions if _is_built_in(*key[:2])]:
        function = model.functions.pop(key)
        function.name = renamed(function.name)
        _add(model, function)


def _calls(model: ir.Model) -> dict[tuple[str, str], dict[Key, list[ir.Node]]]:
    """The nodes of each operator whose bodies we write, by body."""
    nodes = list(_nodes(model))
    from_rules = {(node.domain, node.op_type) for node in nodes if ORIGIN_KEY in node.metadata_props}
    calls: dict[tuple[str, str], dict[Key, list[ir.Node]]] = {}
    for node in nodes:
        if (operator := (node.domain, node.op_type)) in from_rules or _is_built_in(*operator):
            calls.setdefault(operator, {}).setdefault(node.op_identifier(), []).append(node)
    return calls


def _add_alias(model: ir.Model, nodes: Sequence[ir.Node], alias: str) -> None:
    body = model.functions.pop(nodes[0].op_identifier())
    body.name = alias
    _add(model, body)
    for node in nodes:
        node.op_type = alias


def _add_detour(model: ir.Model, nodes: Sequence[ir.Node], alias: str) -> None:
    key = nodes[0].op_identifier()
    body = model.functions.pop(key)
    body.name, body.overload = alias, ""
    given = {name: attribute.type for node in nodes for name, attribute in node.attributes.items()}
    given[names.NODE_NAME] = ir.AttributeType.STRING
    for node in nodes:
        # A kernel's outputs need declared types, and one body may serve several.
        types = [value.dtype for value in node.outputs]
        node.op_type, node.overload = alias, ".".join([_DETOUR, *(str(int(each or 0)) for each in types)])
        node.attributes[names.NODE_NAME] = ir.AttrString(names.NODE_NAME, node.name or "")
        if node.op_identifier() not in model.functions:
            _add(model, _detour(model, node.op_identifier(), body, key, given, types))
    _add(model, _caller(model, key, body, body.identifier(), given))
    _add(model, body)


def _detour(
    model: ir.Model,
    key: Key,
    body: ir.Function,
    callee: Key,
    attributes: Mapping[str, ir.AttributeType],
    types: Sequence[ir.DataType | None],
) -> ir.Function:
    """ONNX Runtime drops the overloads of the nodes that it inlines, but not in their subgraphs.

    So the call stands in an If of a constant, which the optimiser then removes.
    """
    inputs = _values("x", [None] * len(body.inputs))
    # An If has bfloat16 only from opset 16, and float32 holds it exactly.
    widens = model.opset_imports[""] < _FIRST_OPSET_WITH_BFLOAT16_IF
    carried = [ir.DataType.FLOAT if widens and dtype == ir.DataType.BFLOAT16 else dtype for dtype in types]
    references = [ir.RefAttr(name, name, kind) for name, kind in attributes.items()]

    def branch(name: str) -> ir.Attr:
        nodes = [ir.Node(*callee[:2], inputs, references, overload=callee[2], outputs=_values(name, types), name=name)]
        outputs = _cast(nodes, f"{name}_wide", carried)
        return ir.AttrGraph(f"{name}_branch", ir.Graph([], outputs, nodes=nodes, name=name))

    always = ir.node("Constant", [], {"value": ir.tensor(np.array(True))}, outputs=[ir.Value(name="always")])
    nodes = [always, ir.Node("", "If", always.outputs, [branch("then"), branch("else")], outputs=_values("y", carried))]
    return _function(model, key, inputs, nodes, _cast(nodes, "narrow", types), attributes)


def _values(stem: str, types: Sequence[ir.DataType | None]) -> list[ir.Value]:
    return [ir.Value(name=f"{stem}{n}", type=ir.TensorType(dtype) if dtype else None) for n, dtype in enumerate(types)]


def _cast(nodes: list[ir.Node], stem: str, types: Sequence[ir.DataType | None]) -> list[ir.Value]:
    """The outputs of the last of `nodes`, as `types`. The Casts that this takes join `nodes`."""
    results = list(nodes[-1].outputs)
    for position, wanted in enumerate(_values(stem, types)):
        if wanted.dtype and wanted.dtype != results[position].dtype:
            nodes.append(ir.node("Cast", [results[position]], {"to": int(wanted.dtype)}, outputs=[wanted]))
            results[position] = wanted
    return results


def _caller(model: ir.Model, key: Key, like: ir.Function, callee: Key, ignored: Iterable[str] = ()) -> ir.Function:
    """The function `key`, with the inputs and outputs of `like`, which only calls `callee`."""
    inputs, outputs = _values("x", [None] * len(like.inputs)), _values("y", [None] * len(like.outputs))
    return _function(model, key, inputs, [ir.Node(*callee[:2], inputs, outputs=outputs)], outputs, ignored)


def _function(
    model: ir.Model,
    key: Key,
    inputs: list[ir.Value],
    nodes: list[ir.Node],
    outputs: list[ir.Value],
    attributes: Iterable[str],
) -> ir.Function:
    imports = {domain: model.opset_imports[domain] for domain in ("", key[0])}
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=imports)
    return ir.Function(*key, graph=graph, attributes=[ir.Attr(n, ir.AttributeType.UNDEFINED, None) for n in attributes])


def _add(model: ir.Model, function: ir.Function) -> None:
    """Makes it the model's last function."""
    model.functions.pop(function.identifier(), None)
    model.functions[function.identifier()] = function
