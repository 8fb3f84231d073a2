"""Finds the norms and Gelus that exporters spell out, and puts one node in the place of each.

ONNX Runtime's optimiser does so too, and its kernels then compute in float32. Step by step, float16 would lose more,
and a norm's squares would overflow.
"""

import math
from collections.abc import Container, Iterator
from typing import Any

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.patterns import ANY, FIXED, Match, Pattern, op
from ort_ops.ops.table import form_of
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, Site

_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)

# The domain, the operator, its inputs and its attributes.
_Composite = tuple[str, str, list[ir.Value], dict[str, Any]]


def recognise(model: ir.Model, facts: Facts, leave: Container[ir.Node]) -> None:
    """The facts stay valid. The nodes that lose their readers are left for a sweep."""
    replaced: set[ir.Node] = set()
    for node in reversed(list(editing.all_nodes(model.graph))):
        if node in replaced or node.op_type not in ("Add", "Mul") or facts[node.outputs[0]].dtype not in _DTYPES:
            continue
        for match, (domain, op_type, inputs, attributes) in _candidates(node, facts, model.opset_imports[""]):
            if _can_replace(match, leave):
                new = ir.node(op_type, inputs, attributes, domain=domain, name=node.name)
                facts[new.outputs[0]] = facts[node.outputs[0]]
                editing.splice([node], [new], node.outputs, new.outputs)
                model.opset_imports.setdefault(domain, 1)
                replaced.update(match.nodes)
                break


def _can_replace(match: Match, leave: Container[ir.Node]) -> bool:
    """The result must have the type and rank of `x`, and nothing else may need a step on the way."""
    *inner, last = match.nodes
    x, result = match.facts[match.values["x"]], match.facts[last.outputs[0]]
    if x.dims is None or x.dims != result.dims or x.dtype != result.dtype or x.fixed or x.host:
        return False
    values = [node.outputs[0] for node in inner]
    is_closed = all(not v.is_graph_output() and all(each in match.nodes for each in v.consumers()) for v in values)
    return is_closed and not any(node in leave or node.graph is not last.graph for node in match.nodes)


def _candidates(node: ir.Node, facts: Facts, opset: int) -> Iterator[tuple[Match, _Composite]]:
    for op_type, pattern in (("Gelu", _GELU), ("FastGelu", _TANH_GELU)):
        for match in pattern.matches(node, facts):
            yield match, (CONTRIB, op_type, [match.values["x"]], {})
    for op_type, pattern in (("LayerNormalization", _LAYER_NORM), ("SimplifiedLayerNormalization", _RMS_NORM)):
        for match in pattern.matches(node, facts):
            if all(_averages_rows(Site(each, facts, opset)) for each in match.nodes if each.op_type == "ReduceMean"):
                inputs = [match.values[name] for name in ("x", "scale", "bias") if name in match.values]
                yield match, ("", op_type, inputs, {"axis": -1, "epsilon": _scalar(match.values["epsilon"], match)})


def _averages_rows(site: Site) -> bool:
    form, dims = form_of(site), site.inputs[0].dims
    return bool(form and dims and form.keeps_axes and list(form.folded_axes) in ([-1], [len(dims) - 1]))


def _scalar(value: ir.Value, match: Match) -> float:
    constant = match.facts.constant(value)
    return float(constant.item()) if constant is not None and constant.size == 1 else math.nan


def _number(wanted: float) -> Pattern:
    """As near to it as its type allows, or as six decimals do."""

    def is_near(value: ir.Value, match: Match) -> bool:
        constant = match.facts.constant(value)
        nearest = constant is not None and _scalar(value, match) == float(constant.dtype.type(wanted))
        return nearest or (not wanted.is_integer() and math.isclose(_scalar(value, match), wanted, rel_tol=1e-6))

    return FIXED.where(is_near)


def _is_one_row(value: ir.Value, match: Match) -> bool:
    x, dims = match.facts[match.values["x"]].dims, match.facts[value].dims
    return bool(x and dims == x[-1:] and isinstance(x[-1], int) and x[-1] > 1)


def _normalised(rows: Pattern) -> Pattern:
    epsilon = FIXED.where(lambda value, match: _scalar(value, match) >= 0).named("epsilon")
    spread = (op("Pow", rows, _number(2.0)) | op("Mul", rows, rows)) >> op("ReduceMean") >> op("Add", epsilon)
    root = spread >> op("Sqrt")
    divided = op("Div", rows, root) | op("Mul", rows, op("Reciprocal", root) | op("Div", _number(1.0), root))
    return op("Mul", divided, ANY.where(_is_one_row).named("scale"))


def _gated(gate: Pattern) -> Pattern:
    """x * (1 + gate) / 2, in any order."""
    total, half = op("Add", gate, _number(1.0)), _number(0.5)
    return (
        op("Mul", op("Mul", _X, total), half)
        | op("Mul", op("Mul", _X, half), total)
        | op("Mul", op("Mul", total, half), _X)
    )


_X = ANY.named("x")
_GELU = _gated(op("Erf", op("Div", _X, _number(2**0.5)) | op("Mul", _X, _number(0.5**0.5))))
_CUBE = op("Pow", _X, _number(3.0)) | op("Mul", _X, op("Mul", _X, _X))
_CUBIC = op("Add", _X, op("Mul", _CUBE, _number(0.044715)))
_TANH_GELU = _gated(op("Tanh", op("Mul", _CUBIC, _number((2 / math.pi) ** 0.5))))
_RMS_NORM = _normalised(_X)
_SCALED = _normalised(op("Sub", _X, op("ReduceMean", _X)).named("centred"))
_LAYER_NORM = op("Add", _SCALED, ANY.where(_is_one_row).named("bias")) | _SCALED
