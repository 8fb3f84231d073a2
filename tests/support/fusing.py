"""Runs the fusion passes alone on a model, and describes the outcome."""

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import shapes
from ort_ops.graph.bodies import Bodies
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.passes import fusion
from tests.support.models import nodes


def fused(model, *, portable=False, example_inputs=None):
    """The model after fusion, as for a file or else for a session with no stages, and its regions."""
    edited = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    facts = shapes.infer(edited, example_inputs)
    leave = fusion.left_to_ort(edited, facts) if portable else {}
    make_stages = None if portable else lambda: None
    regions = fusion.fuse(edited, facts, leave=leave, bodies=Bodies(edited), make_stages=make_stages)
    return ir.to_proto(edited), regions


def stock_nodes(model):
    """The types of the nodes that are neither Fused nor Constant, in subgraphs too."""
    return [node.op_type for node in nodes(model.graph) if node.op_type not in ("Fused", "Constant")]


def random_feeds(model, **sizes):
    """Small numbers for every input. `sizes` gives the named axes."""
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[value.name] = np.asarray(
            rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape), dtype
        )
    return feeds


def read_on_host(model):
    """The names of the values in the host slots of the model's Fused nodes."""
    return [name for node in nodes(model.graph) if node.op_type == "Fused" for name in node.input[:HOST_SLOTS] if name]
