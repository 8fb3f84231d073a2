"""The standard ONNX model of a workload, and its rewritten form."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import ort_ops
from ort_ops.runtime import native
from tools.benchmark.nodes.workloads import Workload

OPSET = 18
IR_VERSION = 9


def element_type(dtype: str) -> int:
    return onnx.TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.upper()))


def tensor_info(name: str, dtype: str, rank: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), [None] * rank)


def assemble(
    nodes: list[onnx.NodeProto],
    source: onnx.ValueInfoProto,
    outputs: list[onnx.ValueInfoProto],
    constants: dict[str, np.ndarray],
) -> onnx.ModelProto:
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "benchmark", [source], outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def standard(workload: Workload) -> onnx.ModelProto:
    """From input `x` to outputs `y0`, `y1`..., with every extent left open."""
    shapes = workload.output_shapes()
    names = [f"y{number}" for number in range(len(shapes))]
    constants: dict[str, np.ndarray] = {}
    match workload.op:
        case "cast":
            nodes = [helper.make_node("Cast", ["x"], names, to=element_type(workload.to))]
        case "tile":
            constants = {"repeats": np.array(workload.repeats, np.int64)}
            nodes = [helper.make_node("Tile", ["x", *constants], names)]
        case "split":
            constants = {"sections": np.array(workload.sections, np.int64)}
            nodes = [helper.make_node("Split", ["x", *constants], names, axis=workload.axis)]
        case "one_hot":
            constants = {"depth": np.array(workload.depth, workload.dtype), "values": np.array([0, 1], workload.to)}
            nodes = [helper.make_node("OneHot", ["x", *constants], names, axis=workload.axis)]
        case _ if workload.transposed:
            nodes = [helper.make_node("NonZero", ["x"], names)]
        case _:
            nodes = [
                helper.make_node("NonZero", ["x"], ["columns"]),
                helper.make_node("Transpose", ["columns"], names, perm=[1, 0]),
            ]
    outputs = [tensor_info(name, workload.output_dtype, len(shapes[0])) for name in names]
    return assemble(nodes, tensor_info("x", workload.dtype, len(workload.shape)), outputs, constants)


def side_by_side(model: onnx.ModelProto, copies: int) -> onnx.ModelProto:
    """Copies of a model without constants on its one input. The first keeps its output's name."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for number in range(1, copies):
        graph = onnx.compose.add_prefix_graph(model.graph, f"copy{number}_", rename_inputs=False)
        result.graph.node.extend(graph.node)
        result.graph.output.extend(graph.output)
    return result


def register(options: ort.SessionOptions) -> None:
    """Raises without the C bridge: our nodes would run as their bodies, and stock ORT's time would pass for ours."""
    if reason := native.why_unavailable():
        raise RuntimeError(f"the native route is unavailable: {reason}")
    ort_ops.register(options)


def rewritten(model: onnx.ModelProto, target: str = "native") -> onnx.ModelProto:
    """Raises if nothing was replaced."""
    result = ort_ops.rewrite(model, target=target, select="all")
    if not any(node.domain.startswith("ort_ops") for node in result.model.graph.node):
        raise RuntimeError(f"the rewriter replaced no node: {result.report}")
    return result.model
