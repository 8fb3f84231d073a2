"""The facts of one node's outputs, from those of its inputs and its operator's rules."""

from __future__ import annotations

import contextlib
import copy
import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.ops.table import entry, reads_sizes
from ort_ops.shapes.element_types import output_types
from ort_ops.shapes.small_tensors import guessed_contents, output_contents
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.facts import Fact, tensor_dtype
from ort_ops.symbolic.site import NO_ANSWER, ShapeRule, Site

_MAX_RANK = 64
# Integer constants are read up to this size, which covers the sections of any Split. Others are weights.
_MAX_INTEGER_CONSTANT = 4096
_MAX_OTHER_CONSTANT = 64


def constant_fact(tensor: ir.TensorProtocol) -> Fact:
    dims = tuple(int(dim) for dim in tensor.shape.numpy())
    limit = _MAX_INTEGER_CONSTANT if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) else _MAX_OTHER_CONSTANT
    # Loading a file brings its small tensors in. One that is still external has no known folder.
    in_memory = not isinstance(tensor, ir.ExternalTensor)
    readable = in_memory and math.prod(dims) <= limit and tensor.dtype != ir.DataType.STRING
    return Fact(tensor.dtype, dims, np.array(tensor.numpy()) if readable else None, fixed=True)


def constant_node_fact(node: ir.Node) -> Fact:
    for name, found in node.attributes.items():
        if name == "value":
            return constant_fact(found.value)
        if name in ("value_int", "value_ints", "value_float", "value_floats"):
            return constant_fact(ir.tensor(np.array(found.value, np.int64 if "int" in name else np.float32)))
    return Fact(tensor_dtype(node.outputs[0]), fixed=True)


def _rule_dims(site: Site, own_rule: ShapeRule | None = None) -> list[Dims | None]:
    """What the operator's rule says of each output."""
    shapes: list[Dims | None] = [None] * len(site.node.outputs)
    if rule := own_rule or entry(site.node).shapes:
        with contextlib.suppress(*NO_ANSWER):
            for position, dims in enumerate(rule(site)[: len(shapes)]):
                # A chain of Gathers can double the rank at each step, and no file can hold a size of 2**63.
                if dims is not None and len(dims) <= _MAX_RANK and all(d < 2**63 for d in dims if isinstance(d, int)):
                    shapes[position] = tuple(map(site.symbols.axis_size, dims))
    return shapes


def _believed(site: Site) -> Site:
    """The node, if the guessed ranks of its inputs were right."""
    believed = copy.copy(site)
    believed.inputs = [
        replace(fact, dims=fact.likely_dims if fact.guessed_contents is None else fact.guessed_contents.shape)
        for fact in site.inputs
    ]
    return believed


def own_facts(op: ops.Op, site: Site) -> list[Fact]:
    dtype = ir.DataType(dtypes.ONNX_CODE[op.output_dtype(dtypes.from_onnx(site.inputs[0].dtype or 0))])
    return [Fact(dtype, dims) for dims in _rule_dims(site, op.output_shapes)]


def table_facts(site: Site, version: int) -> list[Fact]:
    outputs = [Fact(*each) for each in zip(output_types(site, version), _rule_dims(site), strict=True)]
    with contextlib.suppress(*NO_ANSWER):
        arrays = output_contents(site, outputs)
        return [Fact(fact.dtype, fact.dims, array) for fact, array in zip(outputs, arrays, strict=True)]
    if any(fact.dims is None for fact in outputs):
        likely = _rule_dims(_believed(site))
        outputs = [replace(fact, guessed_dims=dims) for fact, dims in zip(outputs, likely, strict=True)]
    if reads_sizes(site.node) or any(fact.host for fact in site.inputs):
        with contextlib.suppress(*NO_ANSWER):
            likely = _rule_dims(believed := _believed(site))
            arrays = guessed_contents(believed, [Fact(f.dtype, d) for f, d in zip(outputs, likely, strict=True)])
            return [replace(fact, guessed_contents=array) for fact, array in zip(outputs, arrays, strict=True)]
    return outputs
