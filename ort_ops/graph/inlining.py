"""Replaces calls of model-local functions by the functions' nodes.

onnx-ir's InlinePass cannot: it takes every call of a function or none, gives no node its old name back, and refuses a
function whose opsets differ from the model's, even where its nodes mean the same.
"""

import graphlib
import json
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import onnx
import onnx_ir as ir

from ort_ops import ops
from ort_ops.custom import definition
from ort_ops.errors import InvalidModel
from ort_ops.extensions import carriers
from ort_ops.graph import copying, editing
from ort_ops.graph.bodies import DOMAINS, ORIGIN_KEY
from ort_ops.graph.editing import MAX_NESTING

MAX_INLINED_NODES = 1_000_000
"""Functions that each call the next twice grow without bound, from a file of a few hundred bytes."""


class TooManyNodes(InvalidModel):
    """The functions expand past the limit. ONNX Runtime has none, and would use up the memory."""


def _inline_call(model: ir.Model, call: ir.Node, names: editing.Names) -> list[ir.Node]:
    """Puts the nodes of the called function in the place of `call`, and returns them."""
    function = model.functions[call.op_identifier()]
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise InvalidModel(f"Node {editing.label(call)!r} has more inputs or outputs than the function that it calls.")
    nodes, copied = copying.copy_call(function, call.inputs, call)
    results: dict[ir.Value, None] = {}
    for formal, result in zip(function.outputs[: len(call.outputs)], copied, strict=False):
        if result is None and formal not in function.inputs:
            raise InvalidModel(f"Nothing in function {function.name!r} defines its output {formal.name!r}.")
        if result is None or formal.producer() is None or result in results:
            nodes.append(ir.Node("", "Identity", [result], name="Identity", outputs=[ir.Value(name="copy")]))
            result = nodes[-1].outputs[0]
        results[result] = None

    _rename(nodes, call, set(results), names)
    for result, output in zip(results, call.outputs, strict=True):
        result.name = output.name or names.value(f"{editing.label(call)}/unused")
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    editing.splice([call], nodes, call.outputs, list(results))
    return nodes


def _rename(nodes: Sequence[ir.Node], call: ir.Node, results: set[ir.Value], names: editing.Names) -> None:
    """Gives the nodes their names from before the rewrite where the call records them, and fresh ones otherwise."""
    prefix = editing.label(call)
    origins = dict(zip(reversed(nodes), reversed(_origins(call)), strict=False))  # Embedded constants come first.

    def visit(node: ir.Node) -> None:
        origin = origins.get(node)
        if origin is None:
            node.name = names.node(f"{prefix}/{node.name or node.op_type}")
        else:
            name = origin.get("name", "")
            node.name = name if name in ("", call.name) else names.node(name)
            node.doc_string = origin.get("doc")
            node.metadata_props.update(origin.get("metadata", {}))
        wishes = dict(enumerate(origin.get("outputs", ()))) if origin else {}
        for index, value in enumerate(node.outputs):
            # What a function says of its values need not hold for every call.
            value.type = value.shape = None
            if value.name and value not in results:
                value.name = names.value(wishes.get(index) or f"{prefix}/{value.name}")
        for graph in editing.subgraphs(node):
            for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
                value.name = names.value(f"{prefix}/{value.name}")
            declared = [(value, value.type, value.shape) for value in graph.outputs]
            for inner in graph:
                visit(inner)
            for value, value_type, shape in declared:
                value.type, value.shape = value_type, shape

    for node in nodes:
        visit(node)


def _origins(call: ir.Node) -> list[dict[str, Any]]:
    """The call's record of its original nodes. It holds names alone, so a damaged one counts as none."""
    try:
        origins = json.loads(call.metadata_props.get(ORIGIN_KEY, "[]"))
        for origin in origins:
            metadata = origin.get("metadata", {})
            texts = [origin.get("name", ""), origin.get("doc", ""), *origin.get("outputs", ()), *metadata.values()]
            "".join(texts).encode()
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []
    return list(origins)


def is_users(function: ir.Function) -> bool:
    """Whether a function is the model's own, and not the body of a custom node."""
    return function.domain not in (*DOMAINS, carriers.DOMAIN) and not definition.find(function.domain, function.name)


def inline_functions(model: ir.Model, keys: Set[ir.OperatorIdentifier]) -> dict[ir.OperatorIdentifier, list[ir.Node]]:
    """Inlines those functions among `keys` that are the model's own, and mean the same under its opsets."""
    keys = {key for key in keys if is_users(model.functions[key]) and _fits_opsets(model, model.functions[key])}
    return _inline_where(model, lambda node: node.op_identifier() in keys)


def inline_bodies(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> dict[ir.OperatorIdentifier, list[ir.Node]]:
    """Replaces the `wanted` native nodes by their bodies. The domain's import goes with the last of them."""
    members = _inline_where(model, lambda node: node.domain == ops.DOMAIN and wanted(node))
    drop_unused_functions(model, [key for key in model.functions if key[0] == ops.DOMAIN])
    if not any(node.domain == ops.DOMAIN for node in editing.model_nodes(model)):
        model.opset_imports.pop(ops.DOMAIN, None)
    return members


def inline_rule_bodies(model: ir.Model, wanted: Callable[[ir.Node], bool] = lambda node: True) -> None:
    """Puts back the nodes that rules replaced by users' operators."""
    _inline_where(model, lambda n: n.domain not in DOMAINS and ORIGIN_KEY in n.metadata_props and wanted(n))


def inline_all_bodies(model: ir.Model) -> None:
    """Leaves only standard nodes, calls of the model's own functions, and custom nodes that have no body."""
    _inline_where(model, lambda node: not is_users(model.functions[node.op_identifier()]))


def _inline_where(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> dict[ir.OperatorIdentifier, list[ir.Node]]:
    """Inlines every `wanted` call that the main graph reaches, and drops the functions that this leaves unused.

    Returns the nodes that each function became, those in their subgraphs included.
    """
    sizes = _expanded_sizes(model)
    if sum(sizes.get(node.op_identifier(), 1) - 1 for node in editing.all_nodes(model.graph)) > MAX_INLINED_NODES:
        raise TooManyNodes(f"The model's functions expand to more than {MAX_INLINED_NODES:,} nodes. Use fewer calls.")
    names = editing.Names(model)
    members: dict[ir.OperatorIdentifier, list[ir.Node]] = {}

    def visit(nodes: Iterable[ir.Node], owner: list[ir.Node], depth: int) -> None:
        if depth > MAX_NESTING:
            raise InvalidModel(f"Subgraphs and function calls are nested more than {MAX_NESTING} deep. Flatten them.")
        for node in list(nodes):
            if node.op_identifier() in model.functions and wanted(node):
                visit(_inline_call(model, node, names), members.setdefault(node.op_identifier(), []), depth + 1)
            else:
                owner.append(node)
                for graph in editing.subgraphs(node):
                    visit(graph, owner, depth + 1)

    visit(model.graph, [], 0)
    drop_unused_functions(model, members)
    return members


def with_callers(model: ir.Model, keys: Set[ir.OperatorIdentifier]) -> set[ir.OperatorIdentifier]:
    """`keys`, and the functions that call one of them, directly or not."""
    found = set(keys)
    for function in _callees_first(model):
        if any(node.op_identifier() in found for node in editing.all_nodes(function.graph)):
            found.add(function.identifier())
    return found


def _callees_first(model: ir.Model) -> list[ir.Function]:
    calls = {
        key: [
            node.op_identifier()
            for node in editing.all_nodes(function.graph)
            if node.op_identifier() in model.functions
        ]
        for key, function in model.functions.items()
    }
    try:
        return [model.functions[key] for key in graphlib.TopologicalSorter(calls).static_order()]
    except graphlib.CycleError as error:
        raise InvalidModel(f"Function {error.args[1][0][1]!r} calls itself, which ONNX forbids.") from None


def _expanded_sizes(model: ir.Model) -> dict[ir.OperatorIdentifier, int]:
    sizes: dict[ir.OperatorIdentifier, int] = {}
    for function in _callees_first(model):
        sizes[function.identifier()] = sum(
            sizes.get(node.op_identifier(), 1) for node in editing.all_nodes(function.graph)
        )
    return sizes


def drop_unused_functions(model: ir.Model, candidates: Iterable[ir.OperatorIdentifier]) -> None:
    """Removes those of `candidates` that neither the main graph nor a function that stays calls."""
    unused = set(candidates)
    pending = [model.graph, *(function.graph for key, function in model.functions.items() if key not in unused)]
    while pending:
        for node in editing.all_nodes(pending.pop()):
            if node.op_identifier() in unused:
                unused.remove(node.op_identifier())
                pending.append(model.functions[node.op_identifier()].graph)
    for key in unused:
        del model.functions[key]


def _fits_opsets(model: ir.Model, function: ir.Function) -> bool:
    """Whether the function's nodes mean the same under the model's opsets."""
    for node in editing.all_nodes(function.graph):
        inner = function.opset_imports.get(node.domain)
        outer = model.opset_imports.get(node.domain, inner)
        if inner is None or outer is None or inner == outer or node.op_identifier() in model.functions:
            continue
        try:
            versions = {onnx.defs.get_schema(node.op_type, at, node.domain).since_version for at in (inner, outer)}
        except onnx.defs.SchemaError:
            return False
        if len(versions) > 1:
            return False
    return True
