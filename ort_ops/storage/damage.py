"""Tells a damaged model from a fault of ours. The passes trust a model, so one is examined only after they have failed.

ONNX's checker cannot tell: it refuses many models that ONNX Runtime runs, and all that its optimiser writes.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from ort_ops.errors import InvalidModel, OrtOpsError
from ort_ops.graph import editing
from ort_ops.symbolic.site import given_inputs

_ATTRIBUTE_TYPE: Any = onnx.defs.OpSchema.AttrType
_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single

schema_of = functools.lru_cache(maxsize=256)(onnx.defs.get_schema)


@contextlib.contextmanager
def refusing(proto: onnx.ModelProto) -> Iterator[None]:
    """Turns a failure into `InvalidModel` if `proto` is damaged. If it is sound, the exception goes on as it is."""
    try:
        yield
    except OrtOpsError:
        raise
    except Exception as error:
        if fault := next(_field_faults(proto), None) or next(_graph_faults(proto), None):
            raise InvalidModel(f"{fault}. Export the model again, or check it with onnx.checker.") from error
        raise


def _field_faults(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto) and message.data_location != message.EXTERNAL:
        try:
            onnx.numpy_helper.to_array(message)
        except (KeyError, TypeError, ValueError):
            yield f"The data of tensor {message.name!r} does not fit its type and shape"
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        for each in [value] if isinstance(value, Message | str | bytes) else value:
            if isinstance(each, Message):
                yield from _field_faults(each)
            elif isinstance(each, bytes):  # Protobuf hands out so what it cannot decode.
                yield f"The name {each[:80]!r} is not UTF-8"


def _graph_faults(proto: onnx.ModelProto) -> Iterator[str]:
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        yield f"The model cannot be read: {type(cause).__name__}: {str(cause)[:300]!r}"
        return
    sparse = {tensor.values.name for tensor in proto.graph.sparse_initializer}
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        opset = top.opset_imports.get("", top.opset_imports.get("ai.onnx"))
        for graph in editing.all_graphs(top):
            for value in (*graph.outputs, *(value for node in graph for value in node.inputs if value)):
                if not (value.producer() or value.is_graph_input() or value.is_initializer() or value.name in sparse):
                    yield f"Nothing defines the value {value.name!r}"
        for node in editing.all_nodes(top):
            if node.domain or any(attribute.is_ref() for attribute in node.attributes.values()):
                continue
            if opset is None:
                yield "The standard domain is used, but not imported"
            elif onnx.defs.has(node.op_type, opset) and (fault := schema_fault(node, opset)):
                yield f"{node.op_type} node {editing.label(node)!r} is invalid: {fault}"


def schema_fault(node: ir.Node, opset: int) -> str | None:
    """How the arity or the attributes of a standard node depart from its schema."""
    schema, inputs = schema_of(node.op_type, opset), given_inputs(node)
    if not (schema.min_input <= len(inputs) <= schema.max_input and 1 <= len(node.outputs) <= schema.max_output):
        return "it has the wrong number of inputs or outputs"
    if any(value is None and each.option == _REQUIRED for value, each in zip(inputs, schema.inputs, strict=False)):
        return "an input is missing"
    declared = schema.attributes
    for name, attribute in node.attributes.items():
        if name not in declared or attribute.is_ref() or declared[name].type != _ATTRIBUTE_TYPE(attribute.type):
            return f"attribute {name!r} does not fit opset {opset}"
    for name, wanted in declared.items():
        if wanted.required and name not in node.attributes:
            return f"attribute {name!r} is missing"
    return None
