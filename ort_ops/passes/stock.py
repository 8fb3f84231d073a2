"""What stock ONNX Runtime can do with a standard Cast, Tile, Split, OneHot or NonZero node."""

import functools

import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from ort_ops import stock_ort
from ort_ops.passes.lowering import Lowered
from ort_ops.shapes import Facts

T = ir.DataType
Types = tuple[ir.DataType, ...]

# Kernels of the CUDA provider in ONNX Runtime 1.32. A table, since `rewrite` judges for CUDA on machines without it.
_CUDA_TILE = {T.FLOAT, T.DOUBLE, T.FLOAT16, T.BFLOAT16, T.INT32, T.INT64}
_CUDA_NON_ZERO = {T.FLOAT, T.FLOAT16, T.INT32, T.INT64, T.UINT8, T.BOOL}
_CUDA_ONE_HOT = {
    (T.INT32, T.INT32, T.FLOAT),
    (T.INT32, T.INT32, T.FLOAT16),
    (T.INT64, T.INT64, T.FLOAT),
    (T.INT64, T.INT64, T.FLOAT16),
    (T.INT64, T.INT64, T.INT64),
}
_CUDA_LACKS_CAST = {T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2FNUZ}


def why_unable(node: ir.Node, lowered: Lowered, facts: Facts, opset: int) -> str | None:
    """Why stock ONNX Runtime cannot give this node's result on every machine, or None if it can."""
    inputs = _input_types(lowered, facts)
    if lowered.invalid:
        return "stock ONNX Runtime refuses it"
    if node.op_type == "OneHot" and inputs[0].is_floating_point():
        return "stock ONNX Runtime does not truncate fractional indices"
    if node.op_type == "NonZero" and node.inputs[0] is not None and facts.rank(node.inputs[0]) == 0:
        return "stock ONNX Runtime gives a scalar the wrong shape"
    if not _loads_on_cpu(node.op_type, opset, inputs, lowered.output_dtype):
        return f"stock ONNX Runtime has no CPU kernel for {_describe(inputs)}"
    return None


def why_not_on_cuda(node: ir.Node, lowered: Lowered, facts: Facts, opset: int) -> str | None:
    """Why a CUDA session would move this node to the CPU, or None if it would not."""
    inputs = _input_types(lowered, facts)
    has_kernel = {
        "Cast": not _CUDA_LACKS_CAST & {inputs[0], lowered.output_dtype},
        "Tile": inputs[0] in _CUDA_TILE,
        "Split": True,
        "OneHot": opset >= 11 and inputs in _CUDA_ONE_HOT,
        "NonZero": inputs[0] in _CUDA_NON_ZERO,
    }[node.op_type]
    return None if has_kernel else f"stock ONNX Runtime would move it to the CPU for {_describe(inputs)}"


def _input_types(lowered: Lowered, facts: Facts) -> Types:
    return tuple(facts.dtype(value) or T.UNDEFINED for value in lowered.inputs if value is not None)


def _describe(types: Types) -> str:
    return f"inputs of type {', '.join(dtype.name.lower() for dtype in types)}"


@functools.lru_cache(maxsize=1024)
def _loads_on_cpu(op_type: str, opset: int, inputs: Types, output: ir.DataType) -> bool:
    """Asks the installed ONNX Runtime, with a model of one node."""
    attributes: dict[str, int] = {}
    if op_type == "Cast":
        attributes["to"] = int(output)
    if op_type == "Split" and opset >= 18 and len(inputs) == 1:
        attributes["num_outputs"] = 1
    described = [onnx.helper.make_tensor_value_info(f"x{index}", dtype, None) for index, dtype in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, [value.name for value in described], ["y"])
    node.attribute.extend(onnx.helper.make_attribute(name, value) for name, value in attributes.items())
    graph = onnx.helper.make_graph([node], "probe", described, [onnx.helper.make_tensor_value_info("y", output, None)])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])
    try:
        stock_ort.probe(model.SerializeToString())
    except ort_errors.NotImplemented:
        return False
    except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph):
        pass  # The opset is too new for it, and our node would not change that.
    return True
