"""Models of built nodes, which have Paddle's meaning and a standard body."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.graph.bodies import Bodies, make_node
from ort_ops.graph.standard_bodies import standard_body
from ort_ops.passes import extensions
from ort_ops.storage import files
from tests.support import models


@dataclasses.dataclass
class Call:
    op: ops.Op
    inputs: list
    output_dtypes: list


def feeds_of(calls):
    return {f"in{n}_{at}": x for n, call in enumerate(calls) for at, x in enumerate(call.inputs) if x is not None}


def _type(dtype):
    return ir.TensorType(ir.DataType(dtypes.ONNX_CODE[np.dtype(dtype)]))


def _inputs(call, number):
    return [
        None if x is None else ir.Value(name=f"in{number}_{at}", type=_type(x.dtype), shape=ir.Shape([None] * x.ndim))
        for at, x in enumerate(call.inputs)
    ]


def model_of(calls, route="native", opset=21, with_bodies=True):
    """A model with a node "call/N" for each call, whose inputs are named as in `feeds_of`."""
    graph = ir.Graph([], [], nodes=[], name="calls", opset_imports={"": opset, ops.DOMAIN: ops.DOMAIN_VERSION})
    model = ir.Model(graph, ir_version=10)
    bodies = Bodies(model)
    for number, call in enumerate(calls):
        node = make_node(call.op, _inputs(call, number), len(call.output_dtypes), f"call/{number}")
        for at, (value, dtype) in enumerate(zip(node.outputs, call.output_dtypes, strict=True)):
            value.name, value.type = f"out{number}_{at}", _type(dtype)
        graph.inputs.extend(value for value in node.inputs if value is not None)
        graph.append(node)
        graph.outputs.extend(node.outputs)
        if with_bodies:
            stand_ins = _inputs(call, number)
            body, results = standard_body(call.op, stand_ins, opset)
            bodies.attach(node, body, stand_ins, results)
    if route == "extensions":
        extensions.to_extensions(model)
    return files.to_proto(model)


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
