"""Reads a convolution node, and the neighbours that fold into its pads and its weights."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.ops.base import Ints
from ort_ops.ops.convolution import AUTO_PADS, IMAGE_TYPES, MAX_AXES
from ort_ops.ops.table import reads_sizes
from ort_ops.passes.state import State
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import NO_ANSWER, Site, attribute, operator

OP_TYPES = ("Conv", "FusedConv", "ConvTranspose")
_FEWEST_IN_A_GROUP = 4  # Channels, and filters.
_MOST_UNROLLED_TAPS = 32  # Along the last axis of a depthwise convolution.
_FIRST_WITH_BFLOAT16 = 13  # In Transpose and the other nodes that are put around it.
# FusedConv's activations, with the attributes that `activation_params` stand for.
_ACTIVATIONS = {"Relu": (), "Tanh": (), "Sigmoid": (), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


class Unfit(Exception):
    """The node stays stock, for the reason given."""


@dataclass(frozen=True)
class Sliding:
    """The attributes of `Convolution` that say how its windows slide."""

    strides: Ints
    dilations: Ints
    pads: Ints
    auto_pad: str = "NOTSET"
    group: int = 1
    transposed: bool = False
    depthwise: bool = False

    @classmethod
    def plain(cls, pads: Ints) -> "Sliding":
        return cls((1,) * (len(pads) // 2), (1,) * (len(pads) // 2), pads)

    def in_onnx(self) -> dict[str, Any]:
        axes = len(self.strides)
        found: dict[str, Any] = {"strides": self.strides, "dilations": self.dilations, "group": self.group}
        if self.auto_pad != "NOTSET":
            return {**found, "auto_pad": self.auto_pad}
        found["pads"] = tuple(max(pad, 0) for pad in self.pads)
        if self.transposed:
            found["output_padding"] = tuple(max(-pad, 0) for pad in self.pads[axes:])
        return found


@dataclass
class Layer:
    node: ir.Node
    image: ir.Value
    sizes: Dims  # Of the image's spatial axes.
    weight: ir.Value
    weight_shape: Ints
    bias: ir.Value | None
    dtype: dtypes.DType
    sliding: Sliding
    # The nodes after it that scale and shift each channel by constants, in order.
    affine: list[ir.Node] = field(default_factory=list)
    # Of a FusedConv.
    residual: ir.Value | None = None
    activation: tuple[str, dict[str, float]] | None = None

    @property
    def kernel(self) -> Ints:
        return self.weight_shape[2:]

    @property
    def filters(self) -> int:
        return self.weight_shape[1] * self.sliding.group if self.sliding.transposed else self.weight_shape[0]

    @property
    def result(self) -> ir.Value:
        return (self.affine or [self.node])[-1].outputs[0]


def read_layer(node: ir.Node, state: State, leave: Container[ir.Node]) -> Layer:
    """Raises `Unfit` for a node that no stage can stand for. An invalid one is left for ONNX Runtime to explain."""
    try:
        layer = _layer(site := state.site(node))
    except NO_ANSWER:
        raise Unfit("its attributes or inputs are not those of a valid convolution") from None
    _take_margins(layer, state, leave)
    if site.op == "Conv" and site.inputs[1].fixed and (layer.bias is None or site.inputs[2].fixed):
        while (reader := _only_reader(layer.result)) and reader not in leave and _is_affine(reader, layer, state):
            layer.affine.append(reader)
    return layer


def _layer(site: Site) -> Layer:
    image, weight, bias, residual = (*site.node.inputs, None, None)[:4]
    dtype = dtypes.BY_ONNX_CODE.get(site.inputs[0].dtype or 0)
    if image is None or weight is None or len(site.node.outputs) != 1 or site.node.overload:
        raise ValueError
    if dtype is None or dtype not in IMAGE_TYPES or (dtype.name == "bfloat16" and site.opset < _FIRST_WITH_BFLOAT16):
        raise Unfit("only float32, float16 and bfloat16 are covered")
    if any(fact.dtype != site.inputs[0].dtype for position, fact in enumerate(site.inputs) if site.has(position)):
        raise ValueError
    shape = tuple(size for size in site.inputs[1].dims or () if isinstance(size, int) and size > 0)
    if shape != site.inputs[1].dims:
        raise Unfit("the shape of its weight is not known, or is empty")
    if not 1 <= len(shape) - 2 <= MAX_AXES:
        raise Unfit(f"only 1 to {MAX_AXES} spatial axes are covered")
    sizes = site.dims(0, len(shape))[2:]
    layer = Layer(site.node, image, sizes, weight, shape, bias, dtype, _sliding(site, shape, sizes), residual=residual)
    if (group := layer.sliding.group) > 1 and min(shape[0] // group, shape[1]) < _FEWEST_IN_A_GROUP:
        if shape[:2] != (group, 1) or layer.sliding.transposed or shape[-1] > _MOST_UNROLLED_TAPS:
            raise Unfit("cuDNN is slow on such narrow groups when the channels are last")
        layer.sliding = dataclasses.replace(layer.sliding, depthwise=True)
    if bias is not None and site.inputs[2].dims != (layer.filters,):
        raise Unfit("its bias is not known to be one number for each filter")
    if site.op == "FusedConv":
        name = site.attribute("activation")
        if name not in _ACTIVATIONS:
            raise Unfit("its activation is not covered")
        layer.activation = name, dict(zip(_ACTIVATIONS[name], site.attribute("activation_params", ()), strict=True))
    if residual is not None and (site.op != "FusedConv" or site.inputs[3].dims is None):
        raise ValueError
    return layer


def _sliding(site: Site, shape: Ints, sizes: Dims) -> Sliding:
    kernel, axes, transposed = shape[2:], len(shape) - 2, site.op == "ConvTranspose"
    strides, dilations = (tuple(site.attribute(name) or [1] * axes) for name in ("strides", "dilations"))
    pads, group = tuple(site.attribute("pads") or [0] * 2 * axes), site.attribute("group", 1)
    extra, mode = tuple(site.attribute("output_padding") or [0] * axes), site.attribute("auto_pad") or "NOTSET"
    if (
        {len(strides), len(dilations), len(extra), len(pads) / 2} != {axes}
        or tuple(site.attribute("kernel_shape") or kernel) != kernel
        or min(*strides, *dilations, group) < 1
        or min(*pads, *extra) < 0
        or shape[0] % group
        or mode not in (*AUTO_PADS, "VALID")
        or (mode != "NOTSET" and "pads" in site.node.attributes)
    ):
        raise ValueError
    if any(map(int.__ge__, extra, strides)) or site.attribute("output_shape"):
        raise Unfit("an output_shape, or an output_padding beyond the stride, is not covered")
    if mode.startswith("SAME"):
        if set(dilations) != {1} or any(extra) or (transposed and any(map(int.__lt__, kernel, strides))):
            raise Unfit("releases of ONNX Runtime differ on such automatic padding")
        rests = [
            0 if transposed or stride == 1 else size % stride if isinstance(size, int) else None
            for size, stride in zip(sizes, strides, strict=True)
        ]
        if None in rests:
            return Sliding(strides, dilations, pads, mode, group)
        margins = [max(taps - (rest or stride), 0) for taps, rest, stride in zip(kernel, rests, strides, strict=True)]
        heads = [(margin + (mode == "SAME_LOWER")) // 2 for margin in margins]
        pads = (*heads, *map(int.__sub__, margins, heads))
    return Sliding(
        strides, dilations, (*pads[:axes], *map(int.__sub__, pads[axes:], extra)), "NOTSET", group, transposed
    )


def _take_margins(layer: Layer, state: State, leave: Container[ir.Node]) -> None:
    pad, sliding = layer.image.producer(), layer.sliding
    if pad is None or pad in leave or pad.graph is not layer.node.graph:
        return
    if len(margins := margins_for(layer.node, state.site(pad))) != len(sliding.pads):
        return
    sizes, pads = state.site(pad).dims()[2:], tuple(map(int.__add__, sliding.pads, margins))
    for axis, (size, taps) in enumerate(zip(sizes, layer.kernel, strict=True)):
        # Margins that hold a whole window make something of an empty axis, which a stage refuses.
        may_be_empty = size == 0 or not isinstance(size, int)
        if may_be_empty and sum(pads[axis :: len(sizes)]) > (taps - 1) * sliding.dilations[axis]:
            return
    layer.image, layer.sizes = pad.inputs[0] or layer.image, sizes
    layer.sliding = dataclasses.replace(sliding, pads=pads)


def margins_for(reader: ir.Node, site: Site) -> list[int]:
    """The pads that `reader` can take over from the node before it: that is a Pad of zeros around the spatial axes."""
    if (
        site.op != "Pad"
        or operator(reader) not in ("Conv", "FusedConv")
        or attribute(reader, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    ):
        return []
    try:
        amounts, rank = site.numbers(1, "pads") or [], len(site.dims())
        filler = site.constant(2).any() if site.has(2) else site.attribute("value", 0)
    except NO_ANSWER:
        return []
    if site.attribute("mode", "constant") != "constant" or filler or site.has(3) or len(amounts) != 2 * rank:
        return []
    if min(amounts, default=0) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return []
    return amounts[2:rank] + amounts[rank + 2 :]


def _only_reader(value: ir.Value) -> ir.Node | None:
    """Of its elements."""
    readers = [node for node, _ in value.uses() if not reads_sizes(node)]
    is_private = len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output()
    return readers[0] if is_private else None


def _is_affine(node: ir.Node, layer: Layer, state: State) -> bool:
    others = [state.facts[value] for value in node.inputs if value is not layer.result]
    if not all(fact.fixed and fact.dims is not None for fact in others) or any(map(editing.is_read, node.outputs[1:])):
        return False
    if operator(node) == "BatchNormalization":
        return node.inputs[0] is layer.result and is_inference_norm(state.site(node), layer.filters)
    if operator(node) not in ("Add", "Mul") or len(others) != 1:
        return False
    rank, dims = len(layer.weight_shape), others[0].dims or ()
    full = (1,) * (rank - len(dims)) + dims
    return len(full) == rank and full[1] in (1, layer.filters) and set(full[:1] + full[2:]) == {1}


def is_inference_norm(site: Site, channels: object) -> bool:
    """Whether a BatchNormalization only applies its four numbers for each of so many channels."""
    fits = [fact.dims for fact in site.inputs[1:]] == [(channels,)] * 4
    return fits and len(site.node.outputs) == 1 and not site.attribute("training_mode", 0)
