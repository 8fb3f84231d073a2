"""The domain as ONNX's checker and shape inference see it."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from ort_ops import dtypes, ops
from ort_ops.custom import through_extensions
from ort_ops.custom.signature import Spec
from ort_ops.errors import InvalidInput
from ort_ops.extensions import python_ops
from ort_ops.indexmap.algebra import checked_axis
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.runtime import execute

Shape = tuple[int | str | None, ...]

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


def output_specs(op: Any, inputs: Sequence[Any]) -> list[Spec]:
    """The outputs of one of the five operators. A size may be a name or None, and a shape None.

    An input is a `Spec`, None, or an array if its value is known.
    Raises `InvalidInput` for operands that no run could accept.
    """
    x, rest = inputs[0], [*inputs[1:], None, None]
    if x is None:
        raise InvalidInput("its first input is missing.")
    hidden = [isinstance(each, Spec) for each in rest]
    if isinstance(op, ops.Split):
        return [Spec(shape, x.dtype) for shape in _split_shapes(op, x, rest, hidden)]
    if x.shape and not hidden[0]:
        # An empty input costs nothing, and meets the operator's own checks of dtypes and operands.
        execute.numpy_views(op, [np.zeros((0,) * len(x.shape), x.dtype), *inputs[1:2]])
    rank = None if x.shape is None else len(x.shape)
    if isinstance(op, ops.Cast):
        return [Spec(x.shape, dtypes.from_onnx(op.to))]
    if isinstance(op, ops.WhereIndex):
        coordinates = Spec((rank, op.size) if op.transposed else (op.size, rank), dtypes.INT64)
        return [coordinates, Spec((), dtypes.INT64)][: op.output_count]
    operand = _operand(rest[0], op.repeats if isinstance(op, ops.Tile) else (op.depth,))
    if isinstance(op, ops.Tile):
        return [Spec(None if rank is None or operand is None else _tiled(x.shape, operand), x.dtype)]
    shape: Any = None
    if rank is not None:
        axis = checked_axis(op.axis, rank + 1)
        shape = (*x.shape[:axis], operand[0] if operand else None, *x.shape[axis:])
    return [Spec(shape, dtypes.from_onnx(op.dtype))]


def _operand(given: Spec | np.ndarray | None, attribute: Any) -> Shape | None:
    """The entries of a list that is an input or else an attribute. None if even its length is not known."""
    if given is None:
        return attribute
    if isinstance(given, np.ndarray):
        return tuple(int(entry) for entry in given.ravel())
    known = given.shape is not None and all(isinstance(size, int) for size in given.shape)
    return (None,) * given.size if known and given.size <= ops.base.MAX_HOST_ELEMENTS else None


def _tiled(shape: Shape, repeats: Shape) -> Shape:
    rank = max(len(shape), len(repeats))
    pairs = zip(((1,) * rank + shape)[len(shape) :], ((1,) * rank + repeats)[len(repeats) :], strict=True)
    return tuple(
        size * count if isinstance(size, int) and isinstance(count, int) else size if count == 1 else None
        for size, count in pairs
    )


def _split_shapes(op: ops.Split, x: Any, rest: Sequence[Any], hidden: Sequence[bool]) -> list[Any]:
    if x.shape is None or hidden[1]:
        return [x.shape and (None,) * len(x.shape)] * op.count
    axis = checked_axis(op.axis if rest[1] is None else int(rest[1].item()), len(x.shape))
    if isinstance(x.shape[axis], int) and not hidden[0]:
        empty = np.zeros([size if n == axis else 0 for n, size in enumerate((*x.shape, 0))], x.dtype)
        parts = execute.numpy_views(dataclasses.replace(op, axis=axis), [empty, rest[0]])
        sizes: Sequence[Any] = [part.shape[axis] for part in parts]
    else:
        sizes = [None if size == -1 else size for size in _operand(rest[0], op.sections) or [None] * op.count]
        if len(sizes) != op.count:
            raise InvalidInput(f"there are {len(sizes)} sections, but {op.count} outputs.")
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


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
    tensors = [f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for code in dtypes.BY_ONNX_CODE]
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
        type_constraints=[(name, tensors, "") for name in (*names, "y")],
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
