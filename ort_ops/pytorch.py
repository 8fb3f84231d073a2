"""Makes `torch.onnx.export` write our nodes, and a user's. Needs torch and onnxscript, which are optional."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import core as stock

from ort_ops import dtypes, ops
from ort_ops.custom import tracing
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.errors import InvalidInput
from ort_ops.graph import standard_bodies
from ort_ops.graph.bodies import make_attributes, version_of
from ort_ops.graph.schemas import TENSOR_TYPES
from ort_ops.storage import aliases

Size = int | ir.Value  # A size that varies is a scalar tensor.

_NUMBERS = {"int": ir.DataType.INT64, "float": ir.DataType.FLOAT, "bool": ir.DataType.BOOL}


def export(
    module: Any,
    args: tuple[Any, ...],
    path: str | os.PathLike[str] | None = None,
    *,
    operators: Mapping[Any, CustomOp] | None = None,
    **options: Any,
) -> Any:
    """`torch.onnx.export` with `translation_table(operators)`. Our nodes then get their standard bodies.

    `options` are those of `torch.onnx.export`, and the result is its `ONNXProgram`.
    """
    table = translation_table(operators) | (options.pop("custom_translation_table", None) or {})
    program = torch.onnx.export(module, args, dynamo=True, custom_translation_table=table, **options)
    standard_bodies.attach_missing(program.model)
    aliases.write(program.model)
    if path is not None:
        saving = {name: options[name] for name in ("external_data", "keep_initializers_as_inputs") if name in options}
        program.save(path, **saving)
    return program


def translation_table(operators: Mapping[Any, CustomOp] | None = None) -> dict[Any, Callable[..., Any]]:
    """A `custom_translation_table` for one_hot, nonzero, repeat, tile, split, chunk and casts.

    `operators` maps `torch.library` operators to functions that `custom_op` decorated. Tensor arguments become the
    node's inputs, in order. Any other becomes the attribute or the input of its name.
    """
    aten = torch.ops.aten
    table: dict[Any, Callable[..., Any]] = {
        aten.one_hot.default: _one_hot,
        aten.nonzero.default: _nonzero,
        aten.repeat.default: _tile,
        aten.tile.default: _tile,
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split_with_sizes,
        aten._to_copy.default: _to_copy,
        aten.type_as.default: _type_as,
    }
    for given, op in (operators or {}).items():
        # What torch.library.custom_op returns, a torch.ops.NAME.OP, or one of its overloads.
        overload = getattr(given, "_opoverload", None) or getattr(given, "default", given)
        if not hasattr(overload, "_schema") or not isinstance(op, CustomOp):
            raise InvalidInput(
                f"operators maps {given!r:.80} to {op!r:.80}. Map torch.library operators to custom_ops."
            )
        table[overload] = _translation(overload._schema, op)
    return table


def _node(domain: str, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int) -> Any:
    """The exporter learns a node's outputs and its attributes' types from a schema, so each node gets its own."""
    optional = OpSchema.FormalParameterOption.Optional
    names = [f"input {position}" for position in range(len(inputs))], [f"output {n}" for n in range(count)]
    typed = make_attributes(attributes)
    schema = OpSchema(
        op_type,
        domain,
        version_of(domain),
        inputs=[OpSchema.FormalParameter(name, name, param_option=optional) for name in names[0]],
        outputs=[OpSchema.FormalParameter(name, name) for name in names[1]],
        type_constraints=[(name, TENSOR_TYPES, "") for name in (*names[0], *names[1])],
        attributes=[OpSchema.Attribute(each.name, getattr(OpSchema.AttrType, each.type.name), "") for each in typed],
    )
    op = onnxscript.values.Op(onnxscript.values.Opset(domain, version_of(domain)), op_type, schema)
    return op(*inputs, **{each.name: each.value for each in typed})


def _ours(op: ops.Op, *inputs: Any) -> Any:
    return _node(
        ops.DOMAIN, op.op_type, [each for each in inputs if each is not None], op.attributes(), op.output_count
    )


def _sizes(sizes: Sequence[Size]) -> tuple[tuple[int, ...] | None, Any]:
    """As an attribute if they are all fixed, and else as a tensor."""
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if len(fixed) == len(sizes):
        return fixed, None
    parts = [opset18.Constant(value_ints=[n]) if isinstance(n, int) else opset18.Reshape(n, [1]) for n in sizes]
    return None, opset18.Concat(*parts, axis=0)


def _one_hot(x: Any, num_classes: int) -> Any:
    """torch.export fixes `num_classes`, and refuses a call without it."""
    return _ours(ops.OneHot(depth=num_classes, dtype=int(ir.DataType.INT64)), x)


def _nonzero(x: Any) -> Any:
    return _ours(ops.WhereIndex(), x)


def _tile(x: Any, repeats: Any) -> Any:
    if not repeats:
        return opset18.Identity(x)
    fixed, tensor = _sizes(repeats)
    return _ours(ops.Tile(fixed, allow_zero=True), x, tensor)


def _split(x: Any, split_size: Any, dim: int = 0) -> Any:
    length = x.shape[dim]
    if not (isinstance(length, int) and isinstance(split_size, int) and length):
        return stock.aten_split(x, split_size, dim)  # The number of parts is not known here.
    return _split_with_sizes(x, [min(split_size, length - start) for start in range(0, length, split_size)], dim)


def _split_with_sizes(x: Any, split_sizes: Any, dim: int = 0) -> Any:
    fixed, tensor = _sizes(split_sizes)
    parts = _ours(ops.Split(len(split_sizes), dim, fixed, allow_inferred=False), x, tensor)
    return [parts] if len(split_sizes) == 1 else parts


def _to_copy(x: Any, dtype: int = -1, **placement: Any) -> Any:
    if dtype in (-1, x.dtype):
        return opset18.Identity(x)
    # ONNX Runtime folds a standard Cast of a weight, and keeps that of a size on the host.
    if x.const_value is not None or not len(x.shape) or not {dtype, x.dtype} <= dtypes.BY_ONNX_CODE.keys():
        return opset18.Cast(x, to=dtype)
    return _ours(ops.Cast(int(dtype)), x)


def _type_as(x: Any, other: Any) -> Any:
    return _to_copy(x, other.dtype)


def _translation(schema: Any, op: CustomOp) -> Callable[..., Any]:
    tensors = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
    names = op.signature.input_names
    # Numbers, and lists of them, that the operator takes as inputs.
    numbers = {
        each.name: _NUMBERS[kind[0]]
        for each in schema.arguments
        if each.name in names and (kind := re.search("|".join(_NUMBERS), str(each.type)))
    }
    try:
        op.signature.check_attribute_names(
            [each.name for each in schema.arguments if each.name not in {*tensors, *numbers}]
        )
    except InvalidInput as error:
        raise InvalidInput(f"{schema.name} does not fit {op.name}: {error} Its inputs are {names}.") from None

    def translate(*positional: Any, **keywords: Any) -> Any:
        given = {each.name: each.default_value for each in schema.arguments if each.has_default_value()}
        given |= dict(zip((each.name for each in schema.arguments), positional, strict=False)) | keywords
        groups = [given.pop(name) for name in tensors]
        inputs = [value for group in groups for value in _listed(group)]
        specs: list[Any] = [_spec(value) for value in inputs]
        for position, name in enumerate(names):
            if name in numbers:
                tensor, spec = _from_numbers(given.pop(name), numbers[name], position in op.signature.host_inputs)
                absent = [None] * (position - len(inputs))
                inputs[position:position], specs[position:position] = [*absent, tensor], [*absent, spec]
        try:
            for name, value in given.items():
                if any(isinstance(each, ir.Value) for each in _listed(value)):
                    raise InvalidInput(f"{name!r} varies, so it cannot be an attribute. Make it one of host_inputs.")
            attributes = op.signature.attributes(given)
            count = len(tracing.static_outputs(op.signature, specs, attributes))
        except InvalidInput as error:
            raise InvalidInput(f"{op.name}: {error}") from None
        stored = {name: attributes[name] for name, value in given.items() if value is not None}
        outputs = _node(op.domain, op.op_type, inputs, stored, count)
        return [outputs] if count == 1 and str(schema.returns[0].type).startswith("List") else outputs

    return translate


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _from_numbers(value: Any, dtype: ir.DataType, on_host: bool) -> tuple[Any, Spec | np.ndarray | None]:
    """The tensor for a number or a list, in which ints may be computed, and what `outputs=` can know of it."""
    if value is None:
        return None, None
    spec = Spec((len(value),) if isinstance(value, list | tuple) else (), dtype.numpy())
    if not any(isinstance(each, ir.Value) for each in _listed(value)):
        array = np.array(value, spec.dtype)
        return opset18.Constant(value=ir.tensor(array)), array if on_host else spec
    _, joined = _sizes(_listed(value))
    return joined if spec.shape else opset18.Squeeze(joined), spec


def _spec(value: Any) -> Spec | None:
    if value is None:
        return None
    return Spec(tuple(size if isinstance(size, int) else None for size in value.shape), dtypes.from_onnx(value.dtype))
