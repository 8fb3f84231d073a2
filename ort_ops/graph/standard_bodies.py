"""The five operators written out in standard ONNX, for nodes that have no original to serve as their body.

The bodies work at any rank, and fail on the input that the operators refuse, with ONNX Runtime's own message.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.graph.bodies import Bodies, op_of
from ort_ops.graph.editing import NodeWriter, all_nodes

Inputs = Sequence[ir.Value | None]

_FLOAT8S = {ir.DataType(dtypes.ONNX_CODE[dtype]) for dtype in dtypes.FLOAT8S}
_FIRST_OPSET = {ir.DataType.BFLOAT16: 13} | dict.fromkeys(_FLOAT8S, 19)
_FIRST_OPSET_WITH_PLAIN_CONSTANTS = 12


def attach_missing(model: ir.Model) -> None:
    """Gives a standard body to each of the five operators' nodes that has none. Their inputs must be typed."""
    bodies = Bodies(model)
    for node in all_nodes(model.graph):
        if node.domain == ops.DOMAIN and node.op_identifier() not in model.functions:
            attach(bodies, node, [value and ir.Value(type=value.type, shape=value.shape) for value in node.inputs])


def attach(bodies: Bodies, node: ir.Node, stand_ins: Inputs) -> None:
    body, results = standard_body(op_of(node), stand_ins, bodies.model.opset_imports[""])
    bodies.attach(node, body, stand_ins, results)


def standard_body(op: ops.Op, inputs: Inputs, opset: int) -> tuple[list[ir.Node], list[ir.Value]]:
    """Nodes, in no graph, that compute `op` at `opset` (9 or later), and their results.

    The nodes read `inputs`, whose data values must be typed. They count as uses of them, so pass stand-ins.
    They may refer to the attributes of the node, and so belong in its function.
    """
    writer = _Writer(opset)
    results = _BODIES[op.op_type](writer, op, [*inputs, None, None])
    return writer.nodes, results


class _Writer(NodeWriter):
    """Writes nodes in the form that one opset wants."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def cast(self, x: ir.Value, to: ir.DataType, saturate: bool = False) -> ir.Value:
        if self.opset < _FIRST_OPSET.get(to, 0):
            raise InvalidInput(f"opset {self.opset} has no {to.name.lower()}. Use opset {_FIRST_OPSET[to]} or later.")
        return self("Cast", x, to=int(to), saturate=int(saturate) if to in _FLOAT8S else None)

    def widen(self, x: ir.Value) -> ir.Value:
        """Few standard operators take bfloat16 or float8, and float32 holds them exactly."""
        return self.cast(x, ir.DataType.FLOAT) if x.dtype in _FIRST_OPSET else x

    def narrow(self, x: ir.Value, to: ir.DataType | None) -> ir.Value:
        return self.cast(x, to) if to is not None and to in _FIRST_OPSET else x

    def int64(self, x: ir.Value) -> ir.Value:
        return self.cast(x, ir.DataType.INT64)

    def vector(self, given: ir.Value | None, default: Any) -> ir.Value:
        """An operand that is an input or else an attribute, as a 1-D int64 tensor."""
        return self.constant(np.ravel(default)) if given is None else self("Reshape", self.int64(given), [-1])

    def operand(self, given: ir.Value | None, op: ops.Op, name: str) -> ir.Value:
        """Like `vector`. The body refers to the attribute where it can, so that one body serves for all its values."""
        default = getattr(op, name)
        if given is not None or self.opset < _FIRST_OPSET_WITH_PLAIN_CONSTANTS or not np.size(default):
            return self.vector(given, default)
        kind = ir.AttributeType.INTS if np.ndim(default) else ir.AttributeType.INT
        self.nodes.append(ir.Node("", "Constant", [], [ir.RefAttr(f"value_{kind.name.lower()}", name, kind)]))
        return self.vector(self.nodes[-1].outputs[0], None)

    def rank(self, x: ir.Value) -> ir.Value:
        return self("Shape", self("Shape", x))

    def full(self, shape: Any, fill: int) -> ir.Value:
        return self("ConstantOfShape", shape, value=ir.tensor(np.array([fill], np.int64)))

    def iota(self, count: Any) -> ir.Value:
        """0 to count - 1, for a count of shape [1]. Range needs opset 11."""
        return self("Reshape", self("NonZero", self.full(count, 1)), [-1])

    def wrap(self, index: ir.Value, size: ir.Value) -> ir.Value:
        return self("Add", index, self("Mul", size, self.int64(self("Less", index, 0))))

    def unless(self, faults: Sequence[ir.Value], x: ir.Value) -> ir.Value:
        """`x`, an int64 tensor, behind a Gather that fails if any element of `faults` is true."""
        flags = self("Concat", [0], *(self("Reshape", self.int64(fault), [-1]) for fault in faults), axis=0)
        return self("Add", x, self("Gather", [0], self("ReduceSum", flags, keepdims=0)))


def _cast(write: _Writer, op: Any, inputs: Any) -> list[ir.Value]:
    return [write.cast(inputs[0], ir.DataType(op.to), op.saturate)]


def _tile(write: _Writer, op: Any, inputs: Any) -> list[ir.Value]:
    x = inputs[0]
    repeats = write.operand(inputs[1], op, "repeats")
    count = write("Shape", repeats)
    faults = [write("Less", repeats, 0 if op.allow_zero else 1)]
    if op.exact_rank:
        faults.append(write("Not", write("Equal", count, write.rank(x))))
    # An older ONNX Runtime cannot tile a scalar, which no repeats would leave it. So it gets an axis to spare.
    is_scalar = x.shape is not None and not len(x.shape)
    padded = write("Expand", write.widen(x), write.full(write("Add", count, 1) if is_scalar else count, 1))
    ones = write.full(write("Sub", write.rank(padded), count), 1)
    tiled = write("Tile", padded, write.unless(faults, write("Concat", ones, repeats, axis=0)))
    return [write.narrow(write("Gather", tiled, 0) if is_scalar else tiled, x.dtype)]


def _split(write: _Writer, op: Any, inputs: Any) -> list[ir.Value]:
    x, sections, given_axis = inputs[:3]
    axis = write.wrap(write.vector(given_axis, op.axis), write.rank(x))
    axis = write.unless([write("Less", axis, 0)], axis)
    sizes = _section_sizes(write, op, sections, write("Gather", write("Shape", x), axis))
    data = write.widen(x)
    if given_axis is None and write.opset >= 13:
        return [write.narrow(part, x.dtype) for part in write.many("Split", [data, sizes], op.count, axis=op.axis)]
    if given_axis is not None and write.opset < 10:
        raise InvalidInput("opset 9 cannot cut along an axis that is a tensor. Use opset 10 or later.")
    parts, start = [], write.constant([0])
    for position in range(op.count):
        size = write("Gather", sizes, [position])
        end = write("Add", start, size)
        if write.opset >= 10:
            parts.append(write("Slice", data, start, end, axis))
        else:
            parts.append(write("Gather", data, write("Add", write.iota(size), start), axis=op.axis))
        start = end
    return [write.narrow(part, x.dtype) for part in parts]


def _section_sizes(write: _Writer, op: Any, sections: ir.Value | None, length: ir.Value) -> ir.Value:
    faults = []
    if sections is None and op.sections is None:
        size = write("Div", write("Add", length, op.count - 1 if op.uneven else 0), op.count)
        last = write("Sub", length, write("Mul", size, op.count - 1)) if op.uneven else size
        sizes = write("Concat", write("Mul", write.full([op.count - 1], 1), size), last, axis=0)
    else:
        sizes = write.operand(sections, op, "sections")
        faults.append(write("Not", write("Equal", write("Shape", sizes), op.count)))
        if op.allow_inferred:
            inferred = write("Equal", sizes, -1)
            missing = write("Sub", length, write("ReduceSum", sizes))
            sizes = write("Add", sizes, write("Mul", write.int64(inferred), missing))
            faults.append(write("And", inferred, write("Less", sizes, 1)))
            faults.append(write("Greater", write("ReduceSum", write.int64(inferred)), 1))
    faults += [write("Less", sizes, 0), write("Not", write("Equal", write("ReduceSum", sizes), length))]
    return write.unless(faults, sizes)


def _one_hot(write: _Writer, op: Any, inputs: Any) -> list[ir.Value]:
    x, given_depth, values = inputs[:3]
    depth = write.operand(given_depth, op, "depth")
    limit = write("Gather", depth, 0)
    indices = write.wrap(write.int64(x), limit) if op.wrap_negative else write.int64(x)
    faults = [write("Less", depth, 0)]
    if not op.allow_out_of_range:
        faults += [write("Less", indices, 0), write("Not", write("Less", indices, limit))]

    axis = op.axis + len(x.shape) + 1 if op.axis < 0 and x.shape is not None else op.axis
    later_axes = [-1 - axis] if axis < 0 else write("Sub", write.rank(x), axis)
    classes = write.iota(write.unless(faults, depth))
    classes = write("Reshape", classes, write("Concat", [-1], write.full(later_axes, 1), axis=0))
    if write.opset >= 13:
        indices = write("Unsqueeze", indices, [axis])
    elif write.opset >= 11 or axis >= 0:
        indices = write("Unsqueeze", indices, axes=[axis])
    elif axis == -1:
        indices = write("Reshape", indices, write("Concat", write("Shape", x), [1], axis=0))
    else:
        raise InvalidInput(f"before opset 11, axis {axis} needs indices of known rank. Give their shape.")

    dtype = ir.DataType(op.dtype)
    plain = np.float32 if dtype in _FIRST_OPSET else dtype.numpy()
    table = write.constant([0, 1], plain) if values is None else write.widen(values)
    return [write.narrow(write("Gather", table, write.int64(write("Equal", indices, classes))), dtype)]


def _where_index(write: _Writer, op: Any, inputs: Any) -> list[ir.Value]:
    x = inputs[0]
    # ONNX Runtime gives a scalar one row of coordinates, where the specification gives it none.
    found = write("NonZero", write("Expand", write.cast(write.widen(x), ir.DataType.BOOL), [1]))
    coordinates = write("Gather", found, write.iota(write.rank(x)))
    count = []
    if op.size is not None:
        count = [write("Gather", write("Shape", found), 1)]
        filler = write.full(write("Concat", write.rank(x), [op.size], axis=0), op.fill)
        coordinates = write("Gather", write("Concat", coordinates, filler, axis=1), write.iota([op.size]), axis=1)
    return [coordinates if op.transposed else write("Transpose", coordinates, perm=[1, 0]), *count]


_BODIES: dict[str, Callable[[_Writer, Any, Any], list[ir.Value]]] = {
    "Cast": _cast,
    "Tile": _tile,
    "Split": _split,
    "OneHot": _one_hot,
    "WhereIndex": _where_index,
}
