"""Output types from operator schemas, and ONNX's own inference for the operators that have no rule here."""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from ort_ops.graph.editing import subgraphs
from ort_ops.shapes import compute, movement
from ort_ops.symbolic.dims import Dim, guess
from ort_ops.symbolic.facts import Fact
from ort_ops.symbolic.site import CONTRIB, TYPICAL_SIZE, Site

_INDICES = frozenset(["Shape", "Size", "NonZero", "ArgMax", "ArgMin"])
# The input whose type the first output has, where that is not the first.
_LIKE_INPUT = {"Where": 1, "CastLike": 1, "OneHot": 2, "EmbedLayerNormalization": 2}
_SCALED_NORMS = frozenset(["SimplifiedLayerNormalization", "RMSNormalization"])


def output_dtype(site: Site, position: int) -> ir.DataType | None:
    """The element type of an output, for an operator that has a shape rule or is one of ORT's."""
    if site.op in _INDICES or (site.op == "TopK" and position == 1):
        return ir.DataType.INT64
    if site.op in compute.PREDICATES:
        return ir.DataType.BOOL
    if site.op == "Cast":
        return ir.DataType(site.attribute("to")) or None
    if site.op == "SequenceAt":
        return movement.sequence_split(site).inputs[0].dtype
    if site.op == "ConstantOfShape":
        value = site.attribute("value")
        return ir.DataType.FLOAT if value is None else value.dtype
    if (site.op in compute.RULES or site.op in movement.RULES) and (position == 0 or site.op == "Split"):
        return site.inputs[1 if site.op in _SCALED_NORMS else _LIKE_INPUT.get(site.op, 0)].dtype
    if site.node.domain == CONTRIB and site.op in _contrib_types():
        inputs, outputs = _contrib_types()[site.op]
        alike = (fact.dtype for fact, name in zip(site.inputs, inputs, strict=False) if name == outputs[position])
        return next((dtype for dtype in alike if dtype), None)
    return None


@functools.cache
def _contrib_types() -> dict[str, tuple[list[str], list[str]]]:
    """The names of the type constraints on the inputs and outputs of ORT's contrib operators."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {
        schema.name: ([each.typeStr for each in schema.inputs], [each.typeStr for each in schema.outputs])
        for schema in get_all_operator_schema()
        if schema.domain == CONTRIB
    }


def infer_with_onnx(site: Site) -> list[Fact]:
    """Facts for the leading outputs; none if ONNX does not know the operator or rejects the node."""
    node = site.node
    if node.domain or not onnx.defs.has(node.op_type, site.opset) or any(subgraphs(node)):
        return []
    types, data, named = {}, {}, {}
    for value, fact in zip(node.inputs, site.inputs, strict=True):
        if value is None:
            continue
        if fact.dtype is None or not value.name:
            return []
        named.update({site.facts.name(dim): dim for dim in fact.dims or ()})
        shape = None if fact.dims is None else [site.facts.name(dim) for dim in fact.dims]
        types[value.name] = onnx.helper.make_tensor_type_proto(fact.dtype, shape)
        if fact.constant is not None:
            data[value.name] = onnx.numpy_helper.from_array(fact.constant, value.name)
    schema = onnx.defs.get_schema(node.op_type, site.opset)
    opsets = [onnx.helper.make_opsetid("", site.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, None, opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []

    def size(dim: onnx.TensorShapeProto.Dimension, axis: int, rank: int) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return named.get(dim.dim_param) or unknown_size(site, axis, rank)

    facts = []
    for value in node.outputs:
        tensor = found.get(value.name or "", onnx.TypeProto()).tensor_type
        dims = tuple(size(dim, axis, len(tensor.shape.dim)) for axis, dim in enumerate(tensor.shape.dim))
        facts.append(Fact(ir.DataType(tensor.elem_type) or None, dims if tensor.HasField("shape") else None))
    return facts


def unknown_size(site: Site, axis: int, rank: int) -> Dim:
    """A new symbol for an axis of an output, guessed to be like that axis of the first input."""
    like = site.inputs[0].dims if site.inputs else None
    return site.symbols.fresh(guess(like[axis]) if like and len(like) == rank else TYPICAL_SIZE)
