"""Writes the norms of channels-first images in channels-last nodes. As steps do, they compute in float32."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import form_of
from ort_ops.passes.stages.convolutions.layers import is_inference_norm
from ort_ops.passes.stages.convolutions.writing import Writer
from ort_ops.symbolic.site import Site, Unknown, operator

OP_TYPES = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")
_FLOAT = ir.DataType.FLOAT


@dataclass
class Norm:
    """`site` is the norm among the `nodes`. With `groups`, so many share the channels of an image."""

    nodes: list[ir.Node]
    site: Site
    rank: int
    channels: int
    groups: int | None = None


def read_norm(site: Site) -> Norm:
    """Raises `Unknown` unless the node is a norm, or the first Reshape of a group norm as PyTorch exports it."""
    dims, nodes, groups = site.dims(), [site.node], site.attribute("num_groups")
    if site.op == "Reshape":
        for op_type in ("InstanceNormalization", "Reshape"):
            value = nodes[-1].outputs[0]
            if editing.use_count(value) != 1 or value.is_graph_output():
                raise Unknown
            nodes += value.consumers()
            if operator(nodes[-1]) != op_type or nodes[-1].inputs[0] is not value or nodes[-1].graph is not value.graph:
                raise Unknown
        site = Site(nodes[1], site.facts, site.opset)
        batch, groups = site.dims()[:2]
        if batch != dims[0] or site.facts[nodes[-1].outputs[0]].dims != dims or not isinstance(groups, int):
            raise Unknown
    if not isinstance(dims[1], int) or site.inputs[0].dtype == ir.DataType.DOUBLE or form_of(site) is None:
        raise Unknown
    if site.op == "BatchNormalization" and not is_inference_norm(site, dims[1]):
        raise Unknown
    if groups is not None and (not 0 < groups <= dims[1] or dims[1] % groups):
        raise Unknown
    if site.op == "GroupNormalization" and {fact.dims for fact in site.inputs[1:]} != {(dims[1],)}:
        raise Unknown
    return Norm(nodes, site, len(dims), dims[1], groups)


def write_norm(write: Writer, norm: Norm, image: ir.Value) -> ir.Value:
    site, groups = norm.site, norm.groups
    given = zip([image, *site.node.inputs[1:]], site.inputs, strict=True)
    x, scale, shift, *moments = (write.cast(value, fact.dtype, _FLOAT) for value, fact in given if value is not None)

    def mean(values: ir.Value) -> ir.Value:
        """Of each channel first, since neighbouring channels are then read together."""
        means = write.along("ReduceMean", values, range(1, norm.rank - 1))
        if groups is None:
            return means
        members = write.reshaped(means, 0, groups, norm.channels // groups)
        shared = write("Expand", write.along("ReduceMean", members, [2]), [norm.channels // groups])
        return write.reshaped(shared, 0, *[1] * (norm.rank - 2), norm.channels)

    if groups and site.op == "InstanceNormalization":
        scale, shift = (
            write("Gather", each, np.arange(groups).repeat(norm.channels // groups)) for each in (scale, shift)
        )
    centred = write("Sub", x, moments[0] if moments else mean(x))
    deviation = write.deviation(moments[1] if moments else mean(write("Mul", centred, centred)), site.node)
    result = write("Add", write("Mul", centred, write("Div", scale, deviation)), shift)
    if site.attribute("activation"):  # ORT's GroupNorm has a SiLU.
        result = write("Mul", result, write("Sigmoid", result))
    return write.cast(result, _FLOAT, site.inputs[0].dtype)
