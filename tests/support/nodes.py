"""Models of built nodes, which have Paddle's meaning and a standard body."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.rewrite import extensions
from ort_ops.rewrite.bodies import Bodies, make_node
from ort_ops.rewrite.standard import standard_body
from tests.support import models


@dataclasses.dataclass
class Call:
    op: ops.Op
    inputs: list
    output_dtypes: list

    @property
    def feeds(self):
        return {f"in{position}": array for position, array in enumerate(self.inputs) if array is not None}


def _typed(name, dtype, rank=None):
    shape = None if rank is None else ir.Shape([None] * rank)
    return ir.Value(name=name, type=ir.TensorType(ir.DataType(dtypes.ONNX_CODE[np.dtype(dtype)])), shape=shape)


def model_of(call, route="native", opset=21, name="the/node"):
    """A model of one node, whose inputs are named as in `call.feeds`."""

    def inputs():
        return [None if x is None else _typed(f"in{at}", x.dtype, x.ndim) for at, x in enumerate(call.inputs)]

    node = make_node(call.op, inputs(), len(call.output_dtypes), name)
    for position, (value, dtype) in enumerate(zip(node.outputs, call.output_dtypes, strict=True)):
        value.name, value.type = f"out{position}", _typed("", dtype).type
    given = [value for value in node.inputs if value is not None]
    graph = ir.Graph(given, node.outputs, nodes=[node], name="one node", opset_imports={"": opset})
    model = ir.Model(graph, ir_version=10)
    stand_ins = inputs()
    body, results = standard_body(call.op, stand_ins, opset)
    Bodies(model).attach(node, body, stand_ins, results)
    if route == "extensions":
        extensions.to_extensions(model)
    return ir.to_proto(model)


def paddle_calls(vector):
    """The call of a Paddle vector with constant arguments and, where they can be tensors, with those."""
    x, given = models.tensor(vector["x"]), vector["args"]
    if vector["op"] == "cast":
        to = dtypes.resolve(given["to"])
        return [Call(ops.build("Cast", {"to": dtypes.ONNX_CODE[to]}, 1), [x], [to])]
    if vector["op"] == "where_index":
        return [Call(ops.build("WhereIndex", {}, 1), [x], [np.int64])]

    count, dtype = 1, x.dtype
    if vector["op"] == "one_hot":
        op_type, dtype = "OneHot", dtypes.resolve(given["dtype"])
        fixed = {"dtype": dtypes.ONNX_CODE[dtype], "allow_out_of_range": int(given["allow_out_of_range"])}
        operands = {"depth": given["depth"]}
    elif vector["op"] == "tile":
        op_type, fixed = "Tile", {"allow_zero": int(given.get("allow_zero", False))}
        operands = {"repeats": tuple(given["repeats"])}
    else:
        op_type, fixed = "Split", {}
        count = given["num"] if "num" in given else len(given["sections"])
        if count < 1:
            return []  # A node's count is that of its outputs.
        operands = {"sections": tuple(given["sections"]) if "sections" in given else None, "axis": given["axis"]}
    constants = {name: value for name, value in operands.items() if value is not None}
    tensors = [None if value is None else np.array(value, np.int64) for value in operands.values()]
    return [
        Call(ops.build(op_type, fixed | constants, count), [x], [dtype] * count),
        Call(ops.build(op_type, fixed, count), [x, *tensors], [dtype] * count),
    ]
