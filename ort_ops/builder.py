"""`GraphBuilder`: makes a model from our operators, a user's and ONNX's, with types, shapes and bodies."""

import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.custom import tracing
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.graph import copying, editing, schemas, standard_bodies
from ort_ops.graph.bodies import make_attributes, version_of
from ort_ops.passes import extensions
from ort_ops.storage import aliases

_IR_VERSION = 10
_FIRST_OPSET = 13


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph that is being built. A size is a number, a name or None, and so may the shape be None."""

    name: str
    dtype: DType
    shape: Any
    _constant: np.ndarray | None = dataclasses.field(default=None, repr=False)


Integer = int | Value


class GraphBuilder:
    """Each method checks its operands at once, and adds nodes. The five operators mean what the array functions do.

    Where a `Value` is taken, so is an array, which becomes a constant.
    """

    def __init__(self, name: str = "main", opset: int = 21) -> None:
        if not _FIRST_OPSET <= opset <= onnx.defs.onnx_opset_version():
            raise InvalidInput(
                f"opset {opset} is not supported. Use {_FIRST_OPSET} to {onnx.defs.onnx_opset_version()}."
            )
        self._graph = onnx.GraphProto(name=name)
        self._opsets = {"": opset}
        self._values: dict[str, Value] = {}
        self._numbers = itertools.count()

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Value:
        if not isinstance(name, str) or not name or name in self._values:
            raise InvalidInput(f"the input name {name!r} is empty or taken. Choose another.")
        sizes = tuple(size if size is None or isinstance(size, str) else _integer("shape", size) for size in shape)
        if isinstance(shape, str) or any(isinstance(size, int) and size < 0 for size in sizes):
            raise InvalidInput(f"input {name!r} has shape {shape!r}. Give a list of sizes, names and None.")
        value = self._values[name] = Value(name, dtypes.resolve(dtype), sizes)
        self._graph.input.append(_info(value))
        return value

    def constant(self, array: Any, dtype: Any = None) -> Value:
        array = np.array(array, None if dtype is None else dtypes.resolve(dtype))
        value = Value(self._fresh("constant"), dtypes.resolve(array.dtype), array.shape, array)
        self._values[value.name] = value
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        return value

    def cast(self, x: Value, to: Any) -> Value:
        return self._ours("Cast", [x], to=dtypes.ONNX_CODE[dtypes.resolve(to)])[0]

    def tile(self, x: Value, repeats: Sequence[Integer] | Value, allow_zero: bool = False) -> Value:
        given, fixed = self._list("repeats", repeats)
        return self._ours("Tile", [x, given], repeats=fixed, allow_zero=allow_zero)[0]

    def split(self, x: Value, num_or_sections: int | Sequence[Integer] | Value, axis: Integer = 0) -> list[Value]:
        given, fixed = None, None
        if isinstance(num_or_sections, int | np.integer):
            count: Any = int(num_or_sections)
        else:
            given, fixed = self._list("sections", num_or_sections)
            count = given.shape and given.shape[0] if given else len(fixed or ())
        if not isinstance(count, int):
            raise InvalidInput("Split: the number of sections is not known. Give a tensor whose length is fixed.")
        tensor = axis if isinstance(axis, Value) else None
        return self._ours("Split", [x, given, tensor], count, sections=fixed, axis=None if tensor else axis)

    def one_hot(self, x: Value, depth: Integer, dtype: Any = "float32", allow_out_of_range: bool = False) -> Value:
        tensor, code = depth if isinstance(depth, Value) else None, dtypes.ONNX_CODE[dtypes.resolve(dtype)]
        attributes = {"depth": None if tensor else depth, "dtype": code, "allow_out_of_range": allow_out_of_range}
        return self._ours("OneHot", [x, tensor], 1, **attributes)[0]

    def where_index(self, x: Value, *, size: int | None = None, fill: int = -1) -> Any:
        """The coordinates. With `size`, exactly that many, and also the true count."""
        outputs = self._ours("WhereIndex", [x], 1 if size is None else 2, size=size, fill=fill)
        return outputs[0] if size is None else tuple(outputs)

    def op(self, op: str | CustomOp, /, *inputs: Any, **attributes: Any) -> Any:
        """A node of a standard operator or a user's. Gives its output, or a tuple if it has several.

        A standard node has its required outputs, unless `outputs=N` asks for more.
        """
        values = [None if each is None else self._value(each) for each in inputs]
        try:
            add = self._users if isinstance(op, CustomOp) else self._standard
            outputs = add(op, values, attributes)  # type: ignore[arg-type]  # Each gets its own kind.
        except (OrtOpsError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InvalidInput(f"{getattr(op, 'name', op)}: {error}") from None
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def build(self, outputs: Mapping[str, Value], target: str = "native") -> onnx.ModelProto:
        """A model with these outputs, by name, for the route `target`. The builder can go on afterwards."""
        if target not in ("native", "extensions"):
            raise InvalidInput(f"target {target!r} is not known. Use 'native' or 'extensions'.")
        if not isinstance(outputs, Mapping) or not outputs:
            raise InvalidInput("build takes the outputs by name, as in build({'y': y}).")
        imports = [onnx.helper.make_opsetid(*entry) for entry in self._opsets.items()]
        proto = onnx.helper.make_model(self._graph, ir_version=_IR_VERSION, opset_imports=imports)
        proto.producer_name = "ort_ops"
        model = ir.serde.deserialize_model(proto)
        values = ir.convenience.create_value_mapping(model.graph)
        for name, given in outputs.items():
            if not name or name in values:
                raise InvalidInput(f"the output name {name!r} is empty or taken. Choose another.")
            value = values[self._value(given).name]
            if value.producer() is None or value.is_graph_output():
                model.graph.append(ir.Node("", "Identity", [value], outputs=[copying.copy_value(value)]))
                value = model.graph[-1].outputs[0]
                value.const_value = None
            value.name = name
            model.graph.outputs.append(value)
        _remove_unused(model.graph)
        standard_bodies.attach_missing(model)
        if target == "extensions":
            extensions.to_extensions(model)
        aliases.write(model)
        return ir.serde.serialize_model(model)

    def _ours(self, op_type: str, inputs: list[Any], count: int = 1, **attributes: Any) -> list[Value]:
        values = [self._value(inputs[0]), *(each and self._value(each) for each in inputs[1:])]
        while values[-1] is None:
            values.pop()
        try:
            op = ops.build(op_type, {name: value for name, value in attributes.items() if value is not None}, count)
            specs = schemas.output_specs(op, [_described(v, n in op.host_inputs) for n, v in enumerate(values)])
        except InvalidInput as error:
            raise InvalidInput(f"{op_type}: {error}") from None
        return self._add(self._node(ops.DOMAIN, op_type, values, op.attributes()), specs)

    def _users(self, op: CustomOp, inputs: list[Value | None], given: dict[str, Any]) -> list[Value]:
        attributes = op.signature.attributes(given)
        described = [_described(value, n in op.signature.host_inputs) for n, value in enumerate(inputs)]
        specs = [Spec(*output) for output in tracing.static_outputs(op.signature, described, attributes)]
        stored = {name: attributes[name] for name in given if attributes[name] is not None}
        return self._add(self._node(op.domain, op.op_type, inputs, stored), specs)

    def _standard(self, op_type: str, inputs: list[Value | None], attributes: dict[str, Any]) -> list[Value]:
        if not isinstance(op_type, str) or not onnx.defs.has(op_type, self._opsets[""]):
            raise InvalidInput(f"opset {self._opsets['']} has no such operator, and it is not a custom_op.")
        schema = onnx.defs.get_schema(op_type, self._opsets[""])
        node = self._node("", op_type, inputs, {})
        node.output.extend(f"{node.name}/{n}" for n in range(attributes.pop("outputs", max(schema.min_output, 1))))
        for name, value in attributes.items():
            if name in schema.attributes and schema.attributes[name].type == schema.AttrType.FLOAT:
                value = float(value)
            content = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            node.attribute.append(onnx.helper.make_attribute(name, content))
        types = {value.name: _info(value).type for value in inputs if value}
        known = {value.name: value._constant for value in inputs if value and value._constant is not None}
        data = {name: onnx.numpy_helper.from_array(array) for name, array in known.items() if array.ndim < 2}
        imports = [onnx.helper.make_opsetid("", self._opsets[""])]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
        return self._add(node, [schemas.spec_of(found.get(name, onnx.TypeProto())) for name in node.output])

    def _node(self, domain: str, op_type: str, inputs: Sequence[Value | None], attributes: Any) -> onnx.NodeProto:
        names = [value.name if value else "" for value in inputs]
        node = onnx.helper.make_node(op_type, names, [], self._fresh(op_type), domain=domain)
        node.attribute.extend(ir.serde.serialize_attribute(each) for each in make_attributes(attributes))
        return node

    def _add(self, node: onnx.NodeProto, specs: Sequence[Spec]) -> list[Value]:
        values = [Value(self._fresh(node.op_type.lower()), spec.dtype, spec.shape) for spec in specs]
        node.output[:] = [value.name for value in values]
        self._opsets.setdefault(node.domain, version_of(node.domain))
        self._graph.node.append(node)
        self._graph.value_info.extend(map(_info, values))
        self._values.update((value.name, value) for value in values)
        return values

    def _list(self, name: str, entries: Any) -> tuple[Value | None, tuple[int, ...] | None]:
        """A list operand as a tensor, or else as an attribute."""
        if isinstance(entries, Value):
            return entries, None
        entries = list(entries) if np.iterable(entries) else [entries]
        if not any(isinstance(entry, Value) for entry in entries):
            return None, tuple(_integer(name, entry) for entry in entries)
        parts = [entry if isinstance(entry, Value) else self.constant(_integer(name, entry)) for entry in entries]
        if any(part.dtype not in dtypes.INTEGERS for part in parts):
            raise InvalidInput(f"{name} holds a tensor that is not of integers. Cast it first.")
        wide = [self.op("Cast", part, to=onnx.TensorProto.INT64) for part in parts]
        return self.op("Concat", *(self.op("Reshape", part, [1]) for part in wide), axis=0), None

    def _value(self, given: Any) -> Value:
        if not isinstance(given, Value):
            return self.constant(given, np.float32 if type(given) is float else None)
        if self._values.get(given.name) is not given:
            raise InvalidInput(f"value {given.name!r} belongs to another GraphBuilder.")
        return given

    def _fresh(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"/{stem}_{number}") not in self._values)


def _remove_unused(graph: ir.Graph) -> None:
    """ONNX Runtime would run a custom node that nothing reads. onnx-ir's pass would also edit those that stay."""
    for node in reversed(graph):
        if not any(map(editing.is_read, node.outputs)):
            editing.remove(node)
    editing.remove_if_unused(list(graph.initializers.values()))


def _info(value: Value) -> onnx.ValueInfoProto:
    return onnx.helper.make_value_info(value.name, schemas.type_proto(Spec(value.shape, value.dtype)))


def _described(value: Value | None, on_host: bool) -> Any:
    if value is not None and on_host and value._constant is not None:
        return value._constant
    return value and Spec(value.shape, value.dtype)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidInput(f"{name} holds {value!r:.80}, which is not an integer.") from None
