"""The domain as ONNX's checker and shape inference see it."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ort_ops import dtypes, ops
from ort_ops.custom import through_extensions
from ort_ops.custom.signature import Spec
from ort_ops.errors import InvalidInput
from ort_ops.extensions import python_ops
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.runtime import execute
from ort_ops.symbolic.facts import Fact, Facts
from ort_ops.symbolic.site import NO_ANSWER, Site

TENSOR_TYPES = [f"tensor({ir.DataType(code).name.lower()})" for code in dtypes.BY_ONNX_CODE]
_INPUT_NAMES = {
    "Cast": ["x"],
    "Tile": ["x", "repeats"],
    "Split": ["x", "sections", "axis"],
    "OneHot": ["x", "depth", "values"],
    "WhereIndex": ["x"],
    "Fused": [*(f"host{slot}" for slot in range(HOST_SLOTS)), "inputs"],
}
_EXTENSIONS_OPS = (*python_ops.OP_TYPES, through_extensions.OP_TYPE)
_SINCE_VERSION = 1
_Option = OpSchema.FormalParameterOption
_lock = threading.Lock()


def output_specs(op: ops.Op, inputs: Sequence[Any]) -> list[Spec]:
    """The outputs of one of the five operators. A size may be a name or None, and a shape None.

    An input is a `Spec`, None, or an array if its value is known.
    Raises `InvalidInput` for operands that no run could accept.
    """
    x, *rest = inputs
    if x is None:
        raise InvalidInput("its first input is missing.")
    if x.shape and not isinstance(op, ops.Split) and not any(isinstance(each, Spec) for each in rest[:1]):
        # An empty input costs nothing, and meets the operator's own checks of dtypes and operands.
        execute.numpy_views(op, [np.zeros((0,) * len(x.shape), x.dtype), *rest[:1]])
    site, dtype = _site_of(op, inputs), op.output_dtype(x.dtype)
    names = dict(zip(site.inputs[0].dims or (), x.shape or (), strict=True))
    try:
        shapes = op.output_shapes(site)
    except InvalidInput:
        raise
    except NO_ANSWER:
        return [Spec(None, dtype)] * op.output_count
    return [Spec(tuple(dim if isinstance(dim, int) else names.get(dim) for dim in dims), dtype) for dims in shapes]


def _site_of(op: ops.Op, inputs: Sequence[Any]) -> Site:
    facts = Facts(ir.Graph([], [], nodes=[]), {})
    values = [None if each is None else ir.Value() for each in inputs]
    for value, each in zip(values, inputs, strict=True):
        if value is None:
            continue
        dims = each.shape and tuple(n if isinstance(n, int) else facts.symbols.fresh(1, key=n) for n in each.shape)
        # A rule follows the entries of int32 and int64 lists only, and the operators take any integers.
        code = dtypes.ONNX_CODE[dtypes.INT64 if each.dtype in dtypes.INTEGERS else each.dtype]
        facts[value] = Fact(ir.DataType(code), dims, each if isinstance(each, np.ndarray) else None)
    return Site(ir.Node(ops.DOMAIN, op.op_type, values, num_outputs=op.output_count), facts, ops.DOMAIN_VERSION)


def type_proto(spec: Spec) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(dtypes.ONNX_CODE[spec.dtype], spec.shape)


def spec_of(proto: onnx.TypeProto) -> Spec:
    tensor = proto.tensor_type
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return Spec(sizes if tensor.HasField("shape") else None, dtypes.from_onnx(tensor.elem_type))


def register_schemas() -> None:
    """Teaches `onnx.checker` and `onnx.shape_inference` the domains `ort_ops` and `ort_ops.ext`, for this process."""
    with _lock:
        for schema in (*map(_native_schema, ops.OPS.values()), *map(_extensions_schema, _EXTENSIONS_OPS)):
            if not onnx.defs.has(schema.name, schema.domain):
                onnx.defs.register_schema(schema)


def _native_schema(kind: type[ops.Op]) -> OpSchema:
    names, is_fused = _INPUT_NAMES[kind.__name__], kind is ops.Fused
    options = [_Option.Optional] * HOST_SLOTS + [_Option.Variadic] if is_fused else [_Option.Single]
    options += [_Option.Optional] * (len(names) - len(options))
    required = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
    schema = OpSchema(
        kind.__name__,
        ops.DOMAIN,
        _SINCE_VERSION,
        kind.__doc__ or "",
        inputs=[
            OpSchema.FormalParameter(name, name, param_option=option, is_homogeneous=False, min_arity=0)
            for name, option in zip(names, options, strict=True)
        ],
        outputs=[OpSchema.FormalParameter("y", "y", param_option=_Option.Variadic, is_homogeneous=False)],
        type_constraints=[(name, TENSOR_TYPES, "") for name in (*names, "y")],
        attributes=[
            OpSchema.Attribute(name, _attribute_type(annotation), "", required=name in required)
            for name, annotation in kind.attribute_types().items()
        ],
    )
    if not is_fused:  # A region's outputs always have a value_info.
        schema.set_type_and_shape_inference_function(functools.partial(_infer, kind))
    return schema


def _attribute_type(annotation: Any) -> OpSchema.AttrType:
    kinds = OpSchema.AttrType
    return kinds.STRING if annotation is str else kinds.INTS if annotation == ops.base.Ints | None else kinds.INT


def _extensions_schema(op_type: str) -> OpSchema:
    packed = [OpSchema.FormalParameter("data", "tensor(uint8)"), OpSchema.FormalParameter("layout", "tensor(int64)")]
    inputs = [*packed, OpSchema.FormalParameter("call", "tensor(uint8)")]
    return OpSchema(op_type, python_ops.DOMAIN, _SINCE_VERSION, inputs=inputs, outputs=packed)


def _infer(kind: type[ops.Op], context: Any) -> None:
    inputs: list[Any] = []
    for position in range(context.get_num_inputs()):
        if not context.has_input(position):
            inputs.append(None)
        elif (proto := context.get_input_type(position)) is None or not proto.tensor_type.elem_type:
            return
        else:
            inputs.append(spec_of(proto))
            if position in kind.host_inputs and (data := context.get_input_data(position)) is not None:
                inputs[-1] = onnx.numpy_helper.to_array(data) if not data.external_data else inputs[-1]
    given = {name: context.get_attribute(name) for name in kind.attribute_types()}
    attributes = {name: onnx.helper.get_attribute_value(found) for name, found in given.items() if found is not None}
    try:
        specs = output_specs(ops.build(kind.__name__, attributes, context.get_num_outputs()), inputs)
    except InvalidInput as error:
        raise onnx.shape_inference.InferenceError(f"{kind.__name__} node: {error}") from None
    for position, spec in enumerate(specs):
        context.set_output_type(position, type_proto(spec))
