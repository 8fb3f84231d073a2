"""Gives each body a name of its own in a file, since ONNX Runtime before 1.27 ignores a function's overload.

In memory, a node has its operator's name, and its overload picks the body. In a file, the bodies are numbered:
`Fused`, `Fused_1`, `Fused_2`. Kernels are registered before the model is known, so only the first names have one.
The nodes of the others take a detour.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ort_ops import ops
from ort_ops.extensions import carriers
from ort_ops.graph import editing
from ort_ops.graph.bodies import DOMAINS, ORIGIN_KEY
from ort_ops.ops import names
from ort_ops.storage import detours

_NO_BODY = "ort_ops.no_body"
_CARRIERS = (carriers.PACK, carriers.UNPACK)

Key = ir.OperatorIdentifier


def keep_name(cast: ir.Node) -> None:
    """Lets the node that replaces this standard Cast be named Cast. All such nodes get the one body, for any `to`."""
    cast.attributes["to"] = ir.RefAttr("to", "to", ir.AttributeType.INT)


def write(model: ir.Model, *, portable: bool = True) -> None:
    """Puts the model into its stored form. One that is not `portable` has one name an operator, and needs kernels."""
    _rename_operators(model, 0)
    for domain in DOMAINS:
        if domain in model.opset_imports:
            model.opset_imports[domain] = ops.DOMAIN_VERSION
    operators = _calls(model) if portable and model.functions else {}
    is_crowded = any(len(calls) > _registered_count(*operator) for operator, calls in operators.items())
    barred = detours.barred(model) if is_crowded else set()
    for (domain, op_type), calls in operators.items():
        ranked = [key for key in calls if key in model.functions]
        ranked.sort(key=lambda key: (barred.isdisjoint(calls[key]), -len(calls[key])))
        for number, key in enumerate(ranked[1:], 1):
            body = model.functions.pop(key)
            body.name = _alias(domain, op_type, number)
            if number < _registered_count(domain, op_type):
                for node in calls[key]:
                    node.op_type = body.name
            else:
                body.overload = ""
                _add(model, *detours.functions(model, calls[key], body, barred))
            _add(model, body)
        if ranked:
            _add(model, first := model.functions[ranked[0]])
            if len(ranked) < len(calls):  # Else an older ONNX Runtime would lend this body to the nodes that have none.
                _add(model, detours.caller(model, (domain, op_type, _NO_BODY), first, (domain, "HasNoBody", "")))


def read(model: ir.Model) -> None:
    """Undoes `write`, also where ONNX Runtime has inlined the detours and dropped the functions."""
    targets: dict[tuple[str, str], Key] = {}
    for key, function in list(model.functions.items()):
        if key[2].startswith((detours.OVERLOAD, _NO_BODY)):
            del model.functions[key]
        elif names.NODE_NAME in function.attributes:  # It stands in for a body, which its one node calls.
            body = model.functions.pop(function[0].op_identifier())
            targets[body.domain, body.name] = key
            body.domain, body.name, body.overload = key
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
    return (node for node in editing.model_nodes(model) if node.domain)


def _rename_operators(model: ir.Model, number: int | None) -> None:
    """Gives the built-in nodes and their functions the name of that number, or with None the operator's own."""

    def renamed(name: str) -> str:
        return names.operator_of(name) if number is None else names.numbered(names.operator_of(name), number)

    casts = {key: function for key, function in model.functions.items() if key[:2] == (ops.DOMAIN, "Cast")}
    kept = {key for key, body in casts.items() if any(a.is_ref() for node in body for a in node.attributes.values())}
    for node in _nodes(model):
        if _is_built_in(node.domain, node.op_type) and node.op_identifier() not in kept:
            node.op_type = renamed(node.op_type)
    for key in [key for key in model.functions if _is_built_in(*key[:2]) and key not in kept]:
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


def _registered_count(domain: str, op_type: str) -> int:
    return names.registered_count(names.operator_of(op_type)) if _is_built_in(domain, op_type) else 1


def _alias(domain: str, op_type: str, number: int) -> str:
    if _is_built_in(domain, op_type):
        return names.numbered(names.operator_of(op_type), number)
    return f"{op_type}_ort_ops_{number}"  # A user may well have a `Scale_1` beside `Scale`.


def _add(model: ir.Model, *functions: ir.Function) -> None:
    """Makes them the model's last functions."""
    for function in functions:
        model.functions.pop(function.identifier(), None)
        model.functions[function.identifier()] = function
