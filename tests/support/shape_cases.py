"""Random nodes of every operator that has a shape rule, over opsets and attributes, with sizes 0 and 1.

Each size is fixed or free, each list of integers is a constant, a feed or another tensor's shape, and now and then a
rank is hidden. A node may be invalid: stock ONNX Runtime decides that.
"""

import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ort_ops.symbolic.site import CONTRIB

MAKERS = {}
_OPSETS = range(9, 26)
_FAR = [2**63 - 1, -(2**63), 2**31 - 1]


def maker(names, contrib=""):
    """Registers `function(draw)`, which returns the inputs, for these operators of ONNX and of ORT's own domain."""

    def register(function):
        MAKERS.update({("", name): function for name in names.split()})
        MAKERS.update({(CONTRIB, name): function for name in contrib.split()})
        return function

    return register


class Draw(random.Random):
    """`model` ends in the node, whose first output is "y0"."""

    def __init__(self, key, seed, smallest=0):
        super().__init__(f"{key} {seed}")
        self.domain, self.op = key
        self.opset = self.choice([n for n in _OPSETS if self.domain or onnx.defs.has(self.op, n)] or [17])
        self.smallest, self.attributes, self.outputs = smallest, {}, 1
        self.nodes, self.inputs, self.constants, self.feeds = [], [], [], {}
        names = MAKERS[key](self)
        outputs = [f"y{n}" for n in range(self.outputs)] if isinstance(self.outputs, int) else self.outputs
        self.nodes.append(helper.make_node(self.op, names, outputs, domain=self.domain, **self.attributes))
        graph = helper.make_graph(self.nodes, "g", self.inputs, [onnx.ValueInfoProto(name="y0")], self.constants)
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid(CONTRIB, 1)]
        self.model = helper.make_model(graph, ir_version=10, opset_imports=imports)

    def __new__(cls, *arguments, **keywords):
        return super().__new__(cls)

    def chance(self, share=0.5):
        return self.random() < share

    def size(self):
        return max(self.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 6]), self.smallest)

    def shape(self, low=0, high=4):
        return [self.size() for _ in range(self.randint(low, high))]

    def axis(self, rank):
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, low=0):
        chosen = self.sample(range(rank), self.randint(low, rank))
        return [axis - rank * (self.opset >= 11 and self.chance()) for axis in chosen]

    def maybe(self, since=0, **choices):
        self.attributes |= {
            n: self.choice(all_) for n, all_ in choices.items() if self.opset >= since and self.chance()
        }

    def feed(self, array, hides=0.08):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        shape = None if self.chance(hides) else [size if self.chance() else None for size in array.shape]
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        return name

    def tensor(self, shape, dtype="f", fill=1):
        return self.feed(np.full(shape, fill, dtype))

    def constant(self, content, dtype="f"):
        self.constants.append(numpy_helper.from_array(np.array(content, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def size_of(self, name, axis):
        return self.node("Gather", self.node("Shape", name), self.constant([axis], "q"))

    def ints(self, numbers):
        """An int64 vector, or scalar."""
        array = np.array(numbers, "q")
        if self.chance(0.15):
            return self.feed(array)
        if self.chance(0.6) or not array.size:
            return self.constant(array, "q")
        parts = [self._int(number) for number in array.ravel().tolist()]
        return self.node("Reshape", self.node("Concat", *parts, axis=0), self.constant(array.shape, "q"))

    def _int(self, number):
        if self.chance(0.3) or abs(number) > 99:
            return self.constant([number], "q")
        known = [(name, n) for name, x in self.feeds.items() for n, size in enumerate(x.shape) if size == abs(number)]
        size = self.size_of(*self.choice(known) if known and self.chance(0.8) else (self.tensor([abs(number)]), 0))
        return self.node("Neg", size) if number < 0 else size

    def listed(self, since, **lists):
        """Lists that are inputs from opset `since`, and attributes before."""
        if self.opset >= since or self.domain:
            return [self.ints(numbers) for numbers in lists.values()]
        self.attributes |= {name: numbers for name, numbers in lists.items() if numbers}
        return []

    def broadcasting(self, shape):
        return [size if self.chance(0.7) else 1 for size in shape[self.randint(0, len(shape)) :]]

    def quantisation(self, dtype="B"):
        return [self.constant(0.5), self.constant(0, dtype)]


_TYPES = dict.fromkeys(["Not", "And", "Or", "Xor"], "?") | dict.fromkeys(["Equal", "Mod"], "q")


def _type(d):
    return "I" if d.op.startswith("Bit") else _TYPES.get(d.op, d.choice("fffe"))


@maker(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu Size NonZero DynamicQuantizeLinear MemcpyFromHost MemcpyToHost""",
    "Gelu QuickGelu",
)
def _unary(d):
    d.outputs = 3 if d.op == "DynamicQuantizeLinear" else 1
    return [d.tensor(d.shape(), _type(d))]


@maker(
    """Add Sub Mul Div Mod Pow And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor
    BitShift PRelu Min Max Sum Mean Where"""
)
def _broadcasting(d):
    shape, dtype = d.shape(), _type(d)
    if d.op == "BitShift":
        d.attributes["direction"] = "LEFT"
    count = d.randint(1, 3) if d.op in ("Min", "Max", "Sum", "Mean") else 2
    condition = [d.tensor(d.broadcasting(shape), "?")] if d.op == "Where" else []
    return [*condition, *(d.tensor(d.broadcasting(shape), dtype) for _ in range(count))]


@maker("SwiGLU", "SwiGLU")
def _swiglu(d):
    d.opset, shape = 28, d.shape(1)
    return [d.tensor(shape), d.tensor(shape)]


@maker("", "BiasGelu FastGelu BiasSplitGelu BiasAdd BiasSoftmax")
def _biased(d):
    shape = d.shape(1)
    if d.op in ("BiasSplitGelu", "BiasAdd"):
        shape = [d.size(), d.size(), 2560 if d.op == "BiasSplitGelu" else 320]
    if d.op == "BiasSoftmax":
        d.attributes |= {"axis": -1, "is_inner_broadcast": 0}
    return [d.tensor(shape), d.tensor(shape[-1:]), *[d.tensor(shape)] * (d.op == "BiasAdd")]


@maker("Clip")
def _clip(d):
    return [d.tensor(d.shape()), *(d.tensor(d.choice([[], [1]])) for _ in range(d.randint(0, 2 * (d.opset >= 11))))]


@maker("Cast CastLike RandomNormalLike RandomUniformLike EyeLike Bernoulli RandomNormal RandomUniform")
def _typed(d):
    if d.op == "Cast":
        d.attributes["to"] = d.choice([1, 6, 7, 9, 10])
    elif d.op != "CastLike":
        d.maybe(dtype=[1, 11])
    if d.op in ("RandomNormal", "RandomUniform"):
        d.attributes["shape"] = d.shape(1)
        return []
    x = d.tensor(d.shape(2, 2) if d.op == "EyeLike" else d.shape(), d.choice("fd"))
    return [x, *[d.tensor(d.shape(), d.choice("eiq"))] * (d.op == "CastLike")]


@maker("Dropout")
def _dropout(d):
    d.outputs = d.randint(1, 2)
    return [d.tensor(d.shape())]


@maker("Shape")
def _shape(d):
    d.maybe(15, start=range(-5, 6), end=range(-5, 6))
    return [d.tensor(d.shape())]


@maker("Reshape")
def _reshape(d):
    shape = d.shape()
    target = d.sample(shape, len(shape)) if d.chance(0.3) else list(shape)
    cut = d.randint(0, len(target))
    target[cut : cut + 2] = d.choice([[math.prod(target[cut : cut + 2])], [1, *target[cut : cut + 2]]])
    for number in (0, -1):
        if d.chance(0.3 - number * 0.4):
            target[d.randrange(len(target))] = number
    d.maybe(14, allowzero=[0, 1, 1, 1])
    return [d.tensor(shape), d.ints(target)]


@maker("Flatten")
def _flatten(d):
    shape = d.shape(1)
    d.maybe(axis=[d.axis(len(shape)), len(shape)])
    return [d.tensor(shape)]


@maker("Squeeze")
def _squeeze(d):
    shape = [d.choice([1, size]) for size in d.shape()]
    axes = [axis for axis in d.axes(len(shape)) if shape[axis] == 1]
    return [d.tensor(shape), *(d.listed(13, axes=axes) if d.chance(0.8) else [])]


@maker("Unsqueeze")
def _unsqueeze(d):
    rank = d.randint(1, 5)
    axes = d.axes(rank)
    return [d.tensor([d.size() for _ in range(rank - len(axes))]), *d.listed(13, axes=axes)]


@maker("Transpose")
def _transpose(d):
    shape = d.shape(1)
    rank = len(shape) + d.chance(0.1)
    d.maybe(perm=[d.sample(range(rank), rank)])
    return [d.tensor(shape)]


@maker("Expand")
def _expand(d):
    shape = d.shape()
    return [d.tensor(d.broadcasting(shape)), d.ints(d.broadcasting(shape))]


@maker("Tile")
def _tile(d):
    shape = d.shape()
    return [d.tensor(shape), d.ints([d.size() for _ in shape])]


@maker("ConstantOfShape")
def _constant_of_shape(d):
    d.maybe(value=[numpy_helper.from_array(np.ones(1, dtype)) for dtype in "q?e"])
    return [d.ints(d.shape())]


@maker("Range", "Range")
def _range(d):
    numbers = [d.randint(-4, 6), d.randint(-4, 6), d.choice([1, 1, 2, 3, -1, -2])]
    operands = [d.constant(number) for number in numbers] if d.chance(0.2) else list(map(d.ints, numbers))
    return operands[: d.randint(2, 3)] if d.domain else operands


@maker("Slice")
def _slice(d):
    shape = d.shape(1)
    x, axes = d.tensor(shape, "q"), d.axes(len(shape), 1)
    starts, ends = ([d.choice([*range(-7, 8), 0, 0, *_FAR]) for _ in axes] for _ in range(2))
    steps = [d.ints([d.choice([1, 1, 2, 3, -1, -2]) for _ in axes])] if d.opset >= 10 and d.chance() else []
    return [x, *d.listed(10, starts=starts, ends=ends, axes=axes), *steps]


@maker("Split")
def _split(d):
    shape, sections = d.shape(1), d.shape(1, 3)
    axis = d.attributes["axis"] = d.axis(len(shape))
    d.outputs = len(sections)
    if d.chance():
        shape[axis] = sum(sections)
        return [d.tensor(shape), *d.listed(13, split=sections)]
    shape[axis] = d.size() * d.outputs
    if d.opset >= 18:
        d.attributes["num_outputs"] = d.outputs
        shape[axis] = max(shape[axis] - d.randint(0, 1), 0)
    return [d.tensor(shape)]


@maker("Concat")
def _concat(d):
    shape = d.shape(1, 3)
    axis = d.attributes["axis"] = d.axis(len(shape))
    parts = [d.shape(len(shape), len(shape)) if d.chance(0.3) else list(shape) for _ in range(d.randint(1, 3))]
    for part in parts:
        part[axis] = d.size() if part == shape else 0
    return [d.tensor(part) for part in parts]


@maker("Pad", "Pad")
def _pad(d):
    shape = d.shape(1, 3)
    axes = d.axes(len(shape), 1) if d.opset >= 18 and not d.domain and d.chance() else None
    if 0 not in shape:
        d.maybe(mode=["edge"])
    pads = [d.randint(-("mode" not in d.attributes), 2) for _ in (axes or shape) * 2]
    return [d.tensor(shape), *d.listed(11, pads=pads), *(["", d.ints(axes)] if axes else [])]


@maker("Trilu", "Trilu")
def _trilu(d):
    return [d.tensor(d.shape(2)), d.ints(d.randint(-2, 2))]


@maker("Gather GatherElements Scatter ScatterElements")
def _along_axis(d):
    shape = d.shape(1)
    axis = d.attributes["axis"] = d.axis(len(shape))
    shape[axis] += 1
    picks = d.shape(0, 2) if d.op == "Gather" else [d.randint(d.smallest, size) for size in shape]
    if d.op == "Scatter":
        d.opset = d.randint(9, 10)
    return [d.tensor(shape), d.tensor(picks, "q", 0), *[d.tensor(picks)] * d.op.startswith("Scatter")]


@maker("GatherND ScatterND", "GatherND")
def _by_coordinates(d):
    batch = d.shape(0, 1) if d.op == "GatherND" and d.opset >= 12 and not d.domain else []
    indexed, inner, picks = [size + 1 for size in d.shape(1, 2)], d.shape(0, 2), d.shape(0, 2)
    if batch:
        batch, d.attributes["batch_dims"] = [batch[0] + 1], 1
    inputs = [d.tensor([*batch, *indexed, *inner]), d.tensor([*batch, *picks, len(indexed)], "q", 0)]
    return [*inputs, *[d.tensor([*picks, *inner])] * (d.op == "ScatterND")]


@maker("OneHot")
def _one_hot(d):
    shape, depth = d.shape(0, 3), d.size() + 1
    d.maybe(axis=range(-len(shape) - 1, len(shape) + 1))
    if d.chance(0.3):
        return [d.tensor(shape), d.choice([d.constant, d.feed])(np.array(depth + 0.5, "f")), d.constant([0, 1])]
    return [d.tensor(shape, "q"), d.ints(d.choice([depth, [depth]])), d.constant([0, 1], d.choice("fq"))]


@maker("TopK Compress CumSum Softmax LogSoftmax Hardmax LpNormalization ArgMax ArgMin")
def _with_axis(d):
    shape = d.shape(1)
    x, axis = d.tensor(shape), d.axis(len(shape))
    if d.op == "CumSum":
        return [x, d.ints(axis)]
    if d.op != "Compress" or d.chance():
        d.attributes["axis"] = axis
    if d.op.startswith("Arg"):
        d.maybe(keepdims=[0, 1])
    if d.op == "TopK":
        d.outputs, k = 2, d.randint(0, shape[axis])
        d.attributes |= {"k": k} if d.opset < 10 else {}
        return [x, *[d.ints([k])] * (d.opset >= 10)]
    return [x, *[d.tensor(d.shape(1, 1), "?")] * (d.op == "Compress")]


@maker("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp")
@maker("ReduceSumSquare")
def _reduce(d):
    shape, since = d.shape(), 13 if d.op == "ReduceSum" else 18
    d.maybe(keepdims=[0, 1])
    d.maybe(since, noop_with_empty_axes=[0, 1])
    return [d.tensor(shape), *(d.listed(since, axes=d.axes(len(shape))) if d.chance(0.8) else [])]


@maker("ReverseSequence")
def _reverse(d):
    shape = d.shape(2)
    return [d.tensor(shape), d.tensor(shape[1:2], "q", shape[0])]


@maker("SequenceAt")
def _sequence_at(d):
    shape, sections = d.shape(1), d.shape(1, 3)
    axis = d.axis(len(shape))
    shape[axis] = sum(sections)
    lengths = d.choice([[], [d.ints(sections)], [d.ints(d.size() + 1)]])
    parts = d.node("SplitToSequence", d.tensor(shape, d.choice("fq")), *lengths, axis=axis, keepdims=d.randint(0, 1))
    return [parts, d.ints(d.choice([0, -1]))]


@maker("NonMaxSuppression")
def _suppression(d):
    batch, boxes = d.size(), d.size()
    return [d.tensor([batch, boxes, 4]), d.tensor([batch, d.size(), boxes]), d.ints([d.size()])]


@maker("DFT STFT")
def _fourier(d):
    d.maybe(onesided=[0, 1])
    x = d.tensor([d.size(), d.size() + 4, 1])
    return [x] if d.op == "DFT" else [x, d.ints(d.randint(1, 3)), *d.choice([[d.tensor([4])], ["", d.ints(4)]])]


@maker("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _norm(d):
    if d.op != "RMSNormalization":
        d.opset = d.choice(_OPSETS)
    shape = d.shape(1)
    axis = d.attributes["axis"] = d.axis(len(shape))
    # Without a kernel for mixed types ORT runs the function of the schema, which misshapes an empty tensor.
    types = d.choice(["ff", "ee", *["fe", "ef"] * (0 not in shape)])
    return [d.tensor(shape, types[0]), d.tensor(shape[axis:], types[1])]


@maker("BatchNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization LRN", "GroupNorm")
def _channel_norm(d):
    shape = [d.size(), *(size + 1 for size in d.shape(3, 3))]
    if d.op == "GroupNorm":
        d.attributes, shape[-1] = {"activation": 0, "groups": 2}, 8
    d.attributes |= {"GroupNormalization": {"num_groups": shape[1]}, "LRN": {"size": 3}}.get(d.op, {})
    count = {"BatchNormalization": 4, "MeanVarianceNormalization": 0, "LRN": 0}.get(d.op, 2)
    return [d.tensor(shape), *(d.tensor([shape[-1 if d.domain else 1]]) for _ in range(count))]


@maker("", "SkipGroupNorm")
def _skip_group_norm(d):
    shape = [*(size + 1 for size in d.shape(3, 3)), 8]
    d.attributes, d.outputs = {"activation": 0, "groups": 2}, ["y0", "y1"]
    return [d.tensor(shape), d.tensor([8]), d.tensor([8]), d.tensor(d.choice([shape, [shape[0], 8]]))]


@maker("", "GatedRMSNorm")
def _gated_norm(d):
    shape = [*d.shape(1, 2), 6]
    return [d.tensor(shape), d.tensor([d.choice([2, 6])]), d.tensor(shape)]


@maker("", "SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(d):
    shape = [*d.shape(1, 2), d.size() + 1]
    d.outputs = d.choice([["y0"], ["y0", "", "", "y3"]])
    return [d.tensor(shape), d.tensor(d.choice([shape, shape[-2:]])), d.tensor(shape[-1:])]


@maker("", "EmbedLayerNormalization")
def _embed_norm(d):
    ids, width = d.shape(2, 2), d.size() + 1
    d.outputs = d.randint(2, 3)
    tables = [d.constant(np.ones((9, width))) for _ in range(2)]
    return [d.tensor(ids, "i", 0), "", *tables, "", d.constant([1] * width), d.constant([1] * width)]


@maker("GlobalAveragePool GlobalMaxPool GlobalLpPool", "QLinearGlobalAveragePool")
def _global_pool(d):
    if not d.domain:
        return [d.tensor(d.shape(3))]
    d.maybe(channels_last=[0, 1])
    return [d.tensor([size + 1 for size in d.shape(3)], "B"), *d.quantisation(), *d.quantisation()]


@maker("DepthToSpace SpaceToDepth")
def _blocks(d):
    block = d.attributes["blocksize"] = d.randint(1, 3)
    factors = (1, block**2, 1, 1) if d.op == "DepthToSpace" else (1, 1, block, block)
    return [d.tensor([d.size() * factor for factor in factors])]


@maker("Resize Upsample")
def _resize(d):
    d.opset = 9 if d.op == "Upsample" else d.opset
    shape = d.shape(1)
    x, axes = d.tensor(shape), shape
    if d.opset >= 18 and d.chance():
        axes = d.attributes["axes"] = d.axes(len(shape), 1)
    if d.opset >= 13 and d.chance():
        d.maybe(18, keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"])
        return [x, "", "", d.ints([d.size() for _ in axes])]
    scales = np.array([d.choice([1, 1, 2, 3, 1.5, 0.6, 1 / 3]) for _ in axes], "f")
    return [x, *[d.constant([])] * (d.opset >= 11), (d.constant if d.chance(0.8) else d.feed)(scales)]


def _window(d, dilates):
    """Sets the attributes. Returns the kernel, and the sides of an image."""
    rank = d.randint(1, 2)
    kernel = [d.randint(1, 3) for _ in range(rank)]
    d.maybe(strides=[[d.randint(1, 3) for _ in kernel]])
    if dilates:
        d.maybe(dilations=[[d.randint(1, 2) for _ in kernel]])
    if d.chance(0.4):
        d.attributes["auto_pad"] = d.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        d.maybe(pads=[[d.randrange(size) for size in kernel * 2]])
    return kernel, [d.size() + d.randint(1, 3) for _ in kernel]


@maker("MaxPool AveragePool LpPool", "QLinearAveragePool")
def _pool(d):
    kernel, sides = _window(d, d.opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}.get(d.op, math.inf))
    d.attributes["kernel_shape"], d.outputs = kernel, 1 + (d.op == "MaxPool" and d.chance())
    d.maybe(18 if d.op == "LpPool" else 10, ceil_mode=[0, 1, 1])
    x = d.tensor([d.size(), d.size() + 1, *sides], "B" if d.domain else "f")
    return [x, *d.quantisation(), *d.quantisation()] if d.domain else [x]


@maker("Conv ConvTranspose ConvInteger QLinearConv", "FusedConv QLinearConv")
def _convolution(d):
    kernel, sides = _window(d, True)
    group, depth, filters = d.randint(1, 2), d.randint(1, 2), d.randint(1, 2)
    d.attributes["group"], dtype = group, "B" if d.op in ("ConvInteger", "QLinearConv") else "f"
    x = d.tensor([d.size(), group * depth, *sides], dtype)
    if d.op == "ConvTranspose":
        d.maybe(output_padding=[[d.randrange(stride) for stride in d.attributes.get("strides", [1] * len(kernel))]])
        d.attributes |= {"output_shape": [side + 1 for side in sides]} if d.chance(0.2) else {}
        return [x, d.tensor([group * depth, filters, *kernel])]
    d.attributes |= {"activation": "Relu"} if d.op == "FusedConv" else {}
    weight = d.tensor([group * filters, depth, *kernel], dtype)
    return [x, *d.quantisation(), weight, *d.quantisation(), *d.quantisation()] if d.op[0] == "Q" else [x, weight]


@maker("GridSample", "GridSample")
def _grid_sample(d):
    batch, rank = d.size(), d.randint(2, 3)
    image = [size + 1 for size in d.shape(rank, rank)]
    return [d.tensor([batch, d.size(), *image]), d.tensor([batch, *d.shape(rank, rank), rank])]


@maker("RoiAlign")
def _roi_align(d):
    count = d.size()
    d.maybe(output_height=[1, 2], output_width=[2, 3])
    return [d.tensor([2, d.size(), 4, 4]), d.tensor([count, 4]), d.tensor([count], "q")]


@maker("MatMul MatMulInteger QLinearMatMul", "FusedMatMul MatMulIntegerToFloat DynamicQuantizeMatMul")
def _matrix_product(d):
    batch, (rows, inner, columns) = d.shape(0, 2), d.shape(3, 3)
    shapes = [[*d.broadcasting(batch), rows, inner], [*d.broadcasting(batch), inner, columns]]
    if d.op == "FusedMatMul":
        d.maybe(transA=[0, 1], transB=[0, 1], transBatchA=[0, 0, 1], transBatchB=[0, 0, 1])
        for shape, letter in zip(shapes, "AB", strict=True):
            shape[-2:] = shape[-2:][:: -1 if d.attributes.get(f"trans{letter}") else 1]
            shape[:-1] = [shape[-2], *shape[:-2]] if d.attributes.get(f"transBatch{letter}") else shape[:-1]
    types = {"MatMul": "ff", "FusedMatMul": "ff", "DynamicQuantizeMatMul": "fB"}.get(d.op, "BB")
    a, b = (d.tensor([inner] if d.chance(0.15) else shape, dtype) for shape, dtype in zip(shapes, types, strict=True))
    if d.op == "QLinearMatMul":
        return [a, *d.quantisation(), b, *d.quantisation(), *d.quantisation()]
    return [a, b, *[d.constant(0.5)] * {"MatMulIntegerToFloat": 2, "DynamicQuantizeMatMul": 1}.get(d.op, 0)]


@maker("Gemm", "FusedGemm QGemm")
def _gemm(d):
    rows, inner, columns = d.shape(3, 3)
    d.maybe(transA=[0, 1], transB=[0, 1])
    a = d.tensor([inner, rows] if d.attributes.get("transA") else [rows, inner], "B" if d.op == "QGemm" else "f")
    b = d.tensor([columns, inner] if d.attributes.get("transB") else [inner, columns], "B" if d.op == "QGemm" else "f")
    if d.op == "QGemm":
        return [a, *d.quantisation(), b, *d.quantisation(), "", *d.quantisation() * d.chance()]
    d.attributes |= {"activation": "Relu"} if d.domain else {}
    return [a, b, d.tensor(d.broadcasting([rows, columns]))]


@maker("", "MatMulNBits")
def _packed_product(d):
    columns = d.size() + 1
    d.attributes = {"K": 32, "N": columns, "bits": 4, "block_size": 32}
    return [d.tensor([*d.shape(0, 2), 32]), d.constant(np.ones((columns, 1, 16)), "B"), d.constant(np.ones(columns))]


@maker("Einsum")
def _einsum(d):
    equations = ["ij,jk->ik", "...ij,...jk->...ik", "bij,bjk", "...ij,jk", "i...j->j...", "ii->i", "ji", "aB,Bc", "Ba"]
    equation = d.attributes["equation"] = d.choice([*equations, "...i,...i->...", "i,j->ij", "ij,ij->j", "...i->i"])
    d.smallest = max(d.smallest, int("," not in equation))  # Stock crashes on a lone empty operand.
    sizes = {letter: [d.size()] for letter in "abcijkB"} | {"*": d.shape(0, 2)}
    terms = equation.partition("->")[0].replace("...", "*").split(",")
    shapes = ([size for letter in term for size in sizes[letter]] for term in terms)
    return [d.tensor([size if d.chance(0.85) or len(terms) == 1 else 1 for size in shape]) for shape in shapes]


@maker("Attention")
def _attention(d):
    batch, queries, keys = (size + 1 for size in d.shape(3, 3))
    shapes = [(batch, 4, queries, 4), (batch, 2, keys, 4), (batch, 2, keys, d.choice([4, 6]))]
    d.outputs = d.choice([["y0"], ["y0", "", "", "y3"]])
    if d.chance():
        d.attributes = {"q_num_heads": 4, "kv_num_heads": 2}
        shapes = [(batch, length, heads * size) for _, heads, length, size in shapes]
    return list(map(d.tensor, shapes))


@maker("", "Attention QAttention")
def _projecting_attention(d):
    d.attributes["num_heads"], sizes = 2, [4, 4, 4]
    if d.op == "Attention":
        d.maybe(qkv_hidden_sizes=[[4, 4, 6], [2, 2, 8]])
    width, dtype = sum(d.attributes.get("qkv_hidden_sizes", sizes)), "f" if d.op == "Attention" else "B"
    x = d.tensor([*(size + 1 for size in d.shape(2, 2)), 6], dtype)
    return [x, d.tensor([6, width], dtype), d.tensor([width]), *[d.constant(0.5)] * 2 * (dtype == "B")]


@maker("", "MultiHeadAttention")
def _multi_head_attention(d):
    batch, queries, keys = (size + 1 for size in d.shape(3, 3))
    d.attributes["num_heads"], width = 2, d.choice([8, 16])
    query = (batch, queries, 16)
    layouts = [
        [query, (batch, keys, 16), (batch, keys, 2 * width)],
        [query, (batch, 2, keys, 8), (batch, 2, keys, width)],
        [query, (batch, keys, 2, 2, 8)],
        [(batch, queries, 2, 3, 8)],
    ]
    return list(map(d.tensor, d.choice(layouts[: 4 if d.smallest else 2])))  # Only CUDA has the packed ones.


@maker("", "GroupQueryAttention")
def _group_query_attention(d):
    batch, length = d.size() + 1, d.size() + 1
    d.attributes, d.outputs = {"num_heads": 4, "kv_num_heads": 2}, 3
    parts = [d.tensor([batch, length, width], "e") for width in d.choice([[32, 16, 16], [64]])]
    return [*parts, *[""] * (5 - len(parts)), d.tensor([batch], "i", length - 1), d.constant(length, "i")]


@maker("RotaryEmbedding", "RotaryEmbedding")
def _rotary(d):
    batch, length = d.size() + 1, d.size() + 1
    d.attributes["num_heads"] = 2
    x = d.tensor(d.choice([[batch, 2, length, 4], [batch, length, 8]]))
    tables, positions = [d.tensor([9, 2]), d.tensor([9, 2])], d.tensor([batch, length], "q")
    return [x, positions, *tables] if d.domain else [x, *tables, positions]


@maker("LSTM GRU RNN", "DynamicQuantizeLSTM")
def _recurrent(d):
    width, hidden = d.size() + 1, d.size() + 1
    d.attributes["hidden_size"], d.outputs = hidden, 2 + d.op.endswith("LSTM")
    d.maybe(direction=["forward", "reverse", "bidirectional"])
    ways, gates = 1 + (d.attributes.get("direction") == "bidirectional"), {"GRU": 3, "RNN": 1}.get(d.op, 4) * hidden
    x = d.tensor([d.size() + 1, d.size() + 1, width])
    if not d.domain:
        return [x, d.tensor([ways, gates, width]), d.tensor([ways, gates, hidden])]
    weights = [d.tensor([ways, size, gates], "B") for size in (width, hidden)]
    return [x, *weights, *[""] * 5, *[d.constant([1] * ways), d.constant([0] * ways, "B")] * 2]


@maker("QuantizeLinear DequantizeLinear", "QuantizeLinear DequantizeLinear")
def _quantise(d):
    narrow, wide = d.choice("Bb"), d.choice("fe")
    zero_point = [d.constant(0, narrow)] * d.chance()
    if d.op == "DequantizeLinear":
        d.maybe(23, output_dtype=[1, 10])
        return [d.tensor(d.shape(), narrow), d.constant(0.5, wide), *zero_point]
    d.maybe(21, output_dtype=[2, 3])
    return [d.tensor(d.shape(), wide), d.constant(0.5, wide), *zero_point]


@maker("", "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax")
def _quantised(d):
    shape, dtype, count = d.shape(1), d.choice("Bb"), 1 + (d.op in ("QLinearAdd", "QLinearMul"))
    d.attributes |= {"opset": 13} if d.op == "QLinearSoftmax" else {}
    shapes = [d.broadcasting(shape) for _ in range(2)] if count == 2 else [shape]
    return [
        *(name for each in shapes for name in (d.tensor(each, dtype), *d.quantisation(dtype))),
        *d.quantisation(dtype),
    ]
