"""Leads a node to its kernel when its name is not among those that are registered. It takes three functions:

    Fused_40:ort_ops.detour.1    calls Fused:DIGEST
    Fused:DIGEST                 calls Fused_40, unless the kernel hides it
    Fused_40                     is the body

ONNX Runtime before 1.27 takes the last function of each name, and so goes straight to the body. A later one drops the
overloads of the nodes that it inlines, but not in their subgraphs. So the first call stands in an If of a constant,
which the optimiser removes. That removal has faults, and `barred` finds the nodes that could meet them.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.names import NODE_NAME

OVERLOAD = "ort_ops.detour"

Key = ir.OperatorIdentifier

_FIRST_OPSET_WITH_BFLOAT16_IF = 16
_SMALL_BYTES = 127  # ONNX Runtime 1.27 frees any larger constant of an If that it removes, and goes on using it.


def barred(model: ir.Model) -> set[ir.Node]:
    """The nodes that can take no detour. Without a registered name, they run as their bodies."""
    found: set[ir.Node] = set()
    _folds_nothing(model, model.graph, set(), found)
    if model.opset_imports[""] < _FIRST_OPSET_WITH_BFLOAT16_IF:
        found.update(
            n for n in editing.all_nodes(model.graph) if any(v.dtype == ir.DataType.BFLOAT16 for v in n.outputs)
        )

    @functools.cache
    def may_hold_shape(key: Key) -> bool:
        if key in model.functions:
            return any(may_hold_shape(node.op_identifier()) for node in editing.all_nodes(model.functions[key].graph))
        if key[0] or not onnx.defs.has(key[1]):
            return False
        schema: Any = onnx.defs.get_schema(key[1])  # ONNX Runtime expands an operator that it has no kernel for.
        parts = [node.op_type for node in schema.function_body.node] if schema.has_function else []
        return "Shape" in (key[1], *parts) or schema.has_context_dependent_function

    # In a subgraph, ONNX Runtime remembers one reader of a removed If's output. If that is a Shape that it can fold,
    # it deletes what the other readers need.
    for graph in editing.all_graphs(model.graph)[1:]:
        if any(may_hold_shape(node.op_identifier()) for node in editing.all_nodes(graph)):
            found.update(graph)
    return found


def _folds_nothing(model: ir.Model, graph: ir.Graph, fixed: set[ir.Value | None], found: set[ir.Node]) -> bool:
    """Whether the optimiser can leave no large constant in `graph`. The calls in which it can join `found`.

    `fixed` holds the inputs that it may know, and gains the other values that it may.
    """
    fixed.update([None, *graph.initializers.values()])
    is_clear = True
    for node in graph:
        for inner in editing.subgraphs(node):
            _folds_nothing(model, inner, fixed, found)
        if (function := model.functions.get(node.op_identifier())) is not None:
            given = dict(zip(function.inputs, node.inputs, strict=False))
            known: set[ir.Value | None] = {formal for formal in function.inputs if given.get(formal) in fixed}
            if not _folds_nothing(model, function.graph, known, found):
                found.add(node)
            fixed.update(mine for mine, formal in zip(node.outputs, function.outputs, strict=False) if formal in known)
        elif node.op_type == "Shape" or fixed.issuperset(node.inputs[: 1 if node.op_type == "CastLike" else None]):
            fixed.update(node.outputs)
            tensor = node.attributes.get_tensor("value") if node.op_type == "Constant" else None
            is_clear &= tensor is not None and tensor.nbytes <= _SMALL_BYTES
    return is_clear


def functions(
    model: ir.Model, nodes: Sequence[ir.Node], body: ir.Function, barred: Container[ir.Node]
) -> list[ir.Function]:
    """Makes `nodes` call `body`, which has left the model and taken its own name. Returns what must stand before it."""
    key = nodes[0].op_identifier()
    given = {name: attribute.type for node in nodes for name, attribute in node.attributes.items()}
    given[NODE_NAME] = ir.AttributeType.STRING
    made: dict[str, ir.Function] = {}
    for node in nodes:
        node.op_type, node.overload = body.name, ""
        if node not in barred:
            types = [value.dtype for value in node.outputs]  # A kernel needs them, and one body may serve several.
            node.overload = ".".join([OVERLOAD, *(str(int(each or 0)) for each in types)])
            node.attributes[NODE_NAME] = ir.AttrString(NODE_NAME, node.name or "")
            if node.overload not in made:
                made[node.overload] = _detour(model, node.op_identifier(), body, key, given, types)
    return [*made.values(), caller(model, key, body, body.identifier(), given)]


def _detour(
    model: ir.Model,
    key: Key,
    body: ir.Function,
    callee: Key,
    attributes: Mapping[str, ir.AttributeType],
    types: Sequence[ir.DataType | None],
) -> ir.Function:
    inputs, outputs = _values("x", [None] * len(body.inputs)), _values("y", types)
    references = [ir.RefAttr(name, name, kind) for name, kind in attributes.items()]
    branches = {}
    for name in ("then_branch", "else_branch"):
        call = ir.Node(*callee[:2], inputs, references, overload=callee[2], outputs=_values(name, types), name=name)
        branches[name] = ir.Graph([], call.outputs, nodes=[call], name=name)
    write = editing.NodeWriter()
    write.nodes.append(ir.node("If", [write.constant(True, bool)], branches, outputs=outputs))
    _hold(write, [value for value, formal in zip(inputs, body.inputs, strict=True) if formal.uses()])
    return _function(model, key, inputs, write.nodes, outputs, attributes)


def _hold(write: editing.NodeWriter, values: Sequence[ir.Value]) -> None:
    """Reads `values` until the optimiser's second pass, and then leaves nothing behind.

    For the rest of the pass that removes an If, ONNX Runtime forgets what that read. If it then folds a Shape of such
    a value, it deletes the nodes that make it. The size of this Scan's output is known one pass later, and the Scan is
    deleted in the same way.
    """
    step, (element,) = editing.NodeWriter(), _values("element", [ir.DataType.FLOAT])
    for value in values:
        step("Shape", value)
    result = step("Expand", element, step("Abs", [1]))
    result.type = element.type
    for number, node in enumerate(step.nodes):
        node.outputs[0].name = f"step{number}"
    body = ir.Graph([element], [result], nodes=step.nodes, name="hold")
    write("Shape", write("Scan", write.constant([0], np.float32), body=body, num_scan_inputs=1))


def caller(model: ir.Model, key: Key, like: ir.Function, callee: Key, ignored: Iterable[str] = ()) -> ir.Function:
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
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={d: model.opset_imports[d] for d in ("", key[0])})
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    return ir.Function(*key, graph=graph, attributes=declared)


def _values(stem: str, types: Sequence[ir.DataType | None]) -> list[ir.Value]:
    return [ir.Value(name=f"{stem}{n}", type=ir.TensorType(dtype) if dtype else None) for n, dtype in enumerate(types)]
