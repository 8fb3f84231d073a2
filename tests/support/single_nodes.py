"""Random single nodes of every operator that fuses, over opsets, attributes, types, sizes 0 and 1 and special values.

A node may be invalid: stock ONNX Runtime decides that.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ort_ops import dtypes

REALS = ["float32", "float32", "float64", "float16"]
INTEGERS = ["int32", "int64", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64"]
NUMBERS = REALS * 2 + INTEGERS
ANY = [*NUMBERS, "bool"]
SPECIAL_FLOATS = [0, -0.0, 1, -1, 2, -2, 3, 0.5, 2.5, -3.5, 0.01, 7, -20, 90, -1000, 60000, np.inf, -np.inf, np.nan]
_SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5]
_OPSETS = [9, 10, 11, 12, 13, 14, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28]
_CONTRIB = {"BiasGelu", "FastGelu", "QuickGelu", "GatedRMSNorm"}
_UNLISTED = {"LayerNormalization", "SimplifiedLayerNormalization"}


@dataclass
class Constant:
    array: np.ndarray


class Draw:
    def __init__(self, op_type, seed):
        self.random = np.random.default_rng([seed, *op_type.encode()])
        self.op_type, self.attributes, self.outputs = op_type, {}, 1
        self.defined = ...  # The part of the first output that stock writes.
        listed = [opset for opset in _OPSETS if onnx.defs.has(op_type, opset) or op_type in _CONTRIB | _UNLISTED]
        self.opset = 9 if op_type in ("Upsample", "Scatter") else self.pick(listed)
        self.inputs = MAKERS[op_type](self)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share=0.5):
        return self.random.random() < share

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def maybe(self, since=0, **choices):
        """Gives some of these attributes one of their choices."""
        self.attributes |= {n: self.pick(each) for n, each in choices.items() if self.opset >= since and self.chance()}

    def shape(self, low=0, high=4):
        return [self.pick(_SIZES) for _ in range(self.between(low, high))]

    def axis(self, rank):
        return self.between(-rank, max(rank - 1, 0))

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.between(0, rank)]
        return [int(axis) - rank * self.chance() for axis in chosen]

    def array(self, shape, types=ANY, special=0.4):
        dtype = np.dtype(self.pick(types) if isinstance(types, list) else types)
        if dtype.kind == "f":
            plain, pool = self.random.normal(size=shape) * 2, np.array(SPECIAL_FLOATS, dtype)
        elif dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            plain = self.random.integers(-7 * (low < 0), 8, shape)
            pool = np.array(
                [0, 1, 2, 3, low, low + 1, high, high - 1, high // 2, high // 300, min(high, 2**24 + 1)], dtype
            )
        return np.asarray(self.random.choice(pool, shape) if self.chance(special) else plain).astype(dtype)

    def tensor(self, types=ANY, low=0, high=4, special=0.4):
        return self.array(self.shape(low, high), types, special)

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return [1 if self.chance(0.3) else size for size in shape[self.between(0, len(shape)) :]]

    def fixed(self, array, share=0.5):
        return Constant(array) if self.chance(share) else array

    def ints(self, numbers, name="", since=0, share=0.7):
        """The inputs for a list: one, or none where it is still an attribute."""
        if self.opset >= since:
            return [self.fixed(np.array(numbers, np.int64), share)]
        self.attributes[name] = numbers
        return []

    def model(self):
        """The model, with free sizes, and its feeds."""
        names = ["" if each is None else f"x{n}" for n, each in enumerate(self.inputs)]
        feeds = {name: each for name, each in zip(names, self.inputs, strict=True) if isinstance(each, np.ndarray)}
        constants = {name: each for name, each in zip(names, self.inputs, strict=True) if isinstance(each, Constant)}
        outputs = [f"y{n}" for n in range(self.outputs)]
        node = helper.make_node(self.op_type, names, outputs, domain="com.microsoft" * (self.op_type in _CONTRIB))
        for name, value in self.attributes.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        typed = []
        for name, array in feeds.items():
            # A list's length gives a rank, so it is always declared.
            is_list = array.dtype == np.int64 and array.ndim == 1 and name != "x0"
            shape = [size if is_list or self.chance(0.4) else None for size in array.shape]
            typed.append(helper.make_tensor_value_info(name, dtypes.ONNX_CODE[array.dtype], shape))
        held = [numpy_helper.from_array(each.array, name) for name, each in constants.items()]
        graph = helper.make_graph([node], "g", typed, list(map(helper.make_empty_tensor_value_info, outputs)), held)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds

    def __repr__(self):
        return f"{self.op_type}-{self.opset} {self.attributes} of {self.inputs}"


MAKERS = {}


def _makes(names):
    return lambda maker: MAKERS.update(dict.fromkeys(names.split(), maker))


def _pointwise(names, types, count=(1, 1), **attributes):
    @_makes(names)
    def make(d):
        d.maybe(**attributes)
        shape, dtype = d.shape(), d.pick(types)
        others = [d.fixed(d.array(d.narrower(shape), dtype), 0.3) for _ in range(d.between(*count) - 1)]
        return [d.array(d.narrower(shape) if others and d.chance(0.2) else shape, dtype), *others]


_FACTORS = [0.5, -1.5, 2.0, 0.0]
_pointwise("Identity", ANY)
_pointwise("Neg Abs Sign Relu", NUMBERS)
_pointwise("Floor Ceil Round Sqrt Exp Log Sin Cos Tan Tanh Erf Reciprocal IsNaN", REALS)
_pointwise("Sigmoid Softplus Softsign Mish HardSwish", REALS)
_pointwise("LeakyRelu Elu QuickGelu Swish", REALS, alpha=_FACTORS)
_pointwise("ThresholdedRelu", REALS, alpha=_FACTORS)
_pointwise("Selu", REALS, alpha=_FACTORS, gamma=_FACTORS)
_pointwise("HardSigmoid", REALS, alpha=_FACTORS, beta=_FACTORS)
_pointwise("Gelu", REALS, approximate=["none", "tanh"])
_pointwise("IsInf", REALS, detect_negative=[0, 1], detect_positive=[0, 1])
_pointwise("Not", ["bool"])
_pointwise("BitwiseNot", INTEGERS)
_pointwise("Add Sub Mul Div Less LessOrEqual Greater GreaterOrEqual PRelu", NUMBERS, (2, 2))
_pointwise("Equal", ANY, (2, 2))
_pointwise("And Or Xor", ["bool"], (2, 2))
_pointwise("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, (2, 2))
_pointwise("Min Max Sum", NUMBERS, (1, 3))


@_makes("BiasGelu FastGelu")
def _biased(d):
    x = d.tensor(REALS, 1)
    return [x, d.array(x.shape[-1:], x.dtype)][: d.between(1, 3)]


@_makes("Pow")
def _pow(d):
    x = d.tensor(REALS, special=0.6)
    return [x, d.fixed(d.array(d.narrower(x.shape), [x.dtype, x.dtype, "int32", "int64", *REALS], 0.6))]


@_makes("Mod")
def _mod(d):
    x, d.opset = d.tensor(NUMBERS, special=0.7), d.pick([d.opset, 28])
    d.maybe(fmod=[0, 1, 1])
    return [x, d.fixed(d.array(d.narrower(x.shape), x.dtype, 0.7), 0.8)]


@_makes("Where")
def _where(d):
    shape, dtype = d.shape(), d.pick(ANY)
    return [d.array(d.narrower(shape), each) for each in ("bool", dtype, dtype)]


@_makes("Clip")
def _clip(d):
    x = d.tensor(NUMBERS)
    d.maybe(**dict.fromkeys(["min", "max"] * (d.opset < 11), _FACTORS))
    return [x, *(d.fixed(d.array([], x.dtype)) if d.chance(0.7) else None for _ in range(2 * (d.opset >= 11)))]


@_makes("Cast")
def _cast(d):
    x, to = d.tensor(), np.dtype(d.pick(ANY))
    d.attributes["to"] = dtypes.ONNX_CODE[to]
    # A float that an integer type cannot hold is undefined in stock.
    return [np.asarray(np.abs(np.nan_to_num(x)) % 100) if x.dtype.kind == "f" and to.kind in "iu" else x]


@_makes("Reshape")
def _reshape(d):
    x = d.tensor()
    d.maybe(14, allowzero=[0, 1, 1])
    target = [int(size) for size in d.random.permutation(x.shape)] if x.size or d.chance() else d.shape()
    return [x, *d.ints([d.pick([size, size, size, 0, -1]) for size in [*target, 1][: d.between(len(target), 5)]])]


@_makes("Flatten")
def _flatten(d):
    x = d.tensor()
    d.maybe(axis=range(-x.ndim, x.ndim + 1))
    return [x]


@_makes("Squeeze")
def _squeeze(d):
    x = d.tensor()
    ones = [axis for axis in d.axes(x.ndim) + d.axes(x.ndim)[:1] if x.shape[axis] == 1]
    return [x, *(d.ints(ones, "axes", 13) if d.chance(0.8) else [])]


@_makes("Unsqueeze")
def _unsqueeze(d):
    x, count = d.tensor(), d.between(0, 2)
    return [x, *d.ints([d.axis(x.ndim + count) for _ in range(count)], "axes", 13)]


@_makes("Transpose")
def _transpose(d):
    x = d.tensor()
    d.maybe(perm=[d.random.permutation(x.ndim).tolist()])
    return [x]


@_makes("Expand")
def _expand(d):
    shape = d.shape()
    return [d.array(d.narrower(shape)), *d.ints(d.narrower(shape) if d.chance(0.8) else d.shape())]


@_makes("Tile")
def _tile(d):
    x = d.tensor()
    return [x, *d.ints([d.between(0, 3) for _ in x.shape])]


@_makes("Slice")
def _slice(d):
    x = d.tensor(low=1)
    axes, bounds = d.axes(x.ndim), [*range(-6, 7), 2**31 - 1, 2**63 - 1, -(2**63), -(2**31)]
    inputs = [x, *(each for name in ("starts", "ends") for each in d.ints([d.pick(bounds) for _ in axes], name, 10))]
    inputs += d.ints(axes, "axes", 10) if d.chance(0.8) else [None] * (d.opset >= 10)
    strides = [d.pick([1, 1, -1, -1, 2, -2, 3, 2**63 - 1, -(2**63) + 1]) for _ in axes]
    return inputs + (d.ints(strides) if d.opset >= 10 and d.chance(0.7) else [])


@_makes("Split")
def _split(d):
    x = d.tensor(low=1)
    axis, d.outputs = d.attributes.setdefault("axis", d.axis(x.ndim)), d.between(1, 3)
    if d.chance():
        cuts = sorted(d.between(0, x.shape[axis]) for _ in range(d.outputs - 1))
        return [x, *d.ints(np.diff([0, *cuts, x.shape[axis]]).tolist(), "split", 13)]
    d.attributes |= {"num_outputs": d.outputs} if d.opset >= 18 else {}
    return [x]


@_makes("Concat")
def _concat(d):
    shape, dtype = d.shape(1), d.pick(ANY)
    axis, parts = d.attributes.setdefault("axis", d.axis(len(shape))), []
    for _ in range(d.between(1, 3)):
        sizes = [d.pick([0, size, d.pick(_SIZES)]) for size in shape] if d.chance(0.4) else list(shape)
        sizes[axis] = d.pick([0, *_SIZES])
        parts.append(d.array(sizes, dtype))
    d.defined = (*[slice(None)] * (axis % len(shape)), slice(sum(part.shape[axis] for part in parts if part.size)))
    return parts


@_makes("Pad")
def _pad(d):
    x = d.tensor(REALS if d.opset < 11 else ANY, 1, 3)
    d.maybe(mode=["constant", "edge", "reflect", "wrap"])
    axes = d.axes(x.ndim) if d.opset >= 18 and d.chance() else None
    amounts = d.pick([[0, 0, 1, 1, 2, 6], [0, 0, 0, 1, 2, 4, -1, -1, -2, -4]])
    inputs = [x, *d.ints([d.pick(amounts) for _ in range(2 * len(x.shape if axes is None else axes))], "pads", 11)]
    if d.opset < 11:
        d.maybe(value=_FACTORS)
        return inputs
    return [*inputs, d.fixed(d.array([], x.dtype)) if d.chance() else None, *([] if axes is None else d.ints(axes))]


@_makes("Trilu")
def _trilu(d):
    d.maybe(upper=[0, 1])
    return [d.tensor(low=2), d.fixed(np.array(d.pick([*range(-6, 7), 2**40]), np.int64))][: d.between(1, 2)]


@_makes("Range")
def _range(d):
    dtype = d.pick(["int16", "int32", "int64"])
    return [
        np.array(d.between(-9, 9), dtype),
        np.array(d.between(-9, 9), dtype),
        d.fixed(np.array(d.between(-3, 3), dtype)),
    ]


@_makes("ConstantOfShape")
def _constant_of_shape(d):
    d.maybe(value=[numpy_helper.from_array(d.array([1]))])
    return d.ints(d.shape(), share=0.3)


def _indices(d, shape, size, types=("int32", "int64")):
    return np.asarray(d.random.integers(-size, max(size, 1), shape), d.pick(types))


@_makes("Gather")
def _gather(d):
    x = d.tensor(low=1)
    return [x, d.fixed(_indices(d, d.shape(0, 2), x.shape[d.attributes.setdefault("axis", d.axis(x.ndim))]))]


@_makes("GatherElements")
def _gather_elements(d):
    x = d.tensor(low=1)
    axis, shape = d.attributes.setdefault("axis", d.axis(x.ndim)), [d.pick([size, size, 1, 0, 2]) for size in x.shape]
    shape[axis] = d.pick(_SIZES)
    return [x, _indices(d, shape, x.shape[axis])]


@_makes("GatherND")
def _gather_nd(d):
    x, outer = d.tensor(low=1), d.shape(0, 2)
    columns = [_indices(d, [*outer, 1], size, ["int64"]) for size in x.shape[: d.between(0, x.ndim)]]
    return [x, d.fixed(np.concatenate([np.zeros([*outer, 0], np.int64), *columns], -1), 0.7)]


@_makes("OneHot")
def _one_hot(d):
    shape, depth = d.shape(0, 3), d.between(0, 4)
    d.maybe(axis=range(-len(shape) - 1, len(shape) + 1))
    size = d.fixed(np.full([1] * d.chance(), depth, d.pick(["int64", "int64", "int32", "float32"])), 0.8)
    return [_indices(d, shape, depth + 2), size, d.fixed(d.array([2], ["float32", "int64", "int32"]))]


@_makes("NonZero")
def _non_zero(d):
    return [d.tensor(low=1)]


@_makes("DepthToSpace SpaceToDepth")
def _blocks(d):
    block = d.attributes.setdefault("blocksize", d.between(1, 3))
    d.maybe(11 if d.op_type == "DepthToSpace" else 28, mode=["DCR", "CRD"])
    factors = [1, block * block, 1, 1] if d.op_type == "DepthToSpace" else [1, 1, block, block]
    return [d.array(np.multiply(d.shape(4), factors), [*REALS, "uint8"])]


def _images(d, rank, types=REALS):
    return d.array([d.pick([0, 1, 1, 2, 2, 2]), 2, *(d.between(1, 9 - rank) for _ in range(rank))], types, 0)


def _interpolation(d):
    x = _images(d, d.pick([1, 2, 2, 3]))
    transforms = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    transforms += ["half_pixel_symmetric"] * (d.opset >= 19)
    d.attributes["mode"] = d.pick(["nearest", "linear", "cubic"][: 2 + (d.opset >= 11)])
    d.maybe(11, coordinate_transformation_mode=transforms, nearest_mode=["floor", "ceil", "round_prefer_ceil"])
    d.maybe(11, cubic_coeff_a=[-0.5], exclude_outside=[int(d.attributes["mode"] == "cubic")])
    nothing = Constant(np.zeros(0, np.float32))
    if d.opset >= 11 and d.chance():
        sizes = np.array([*x.shape[:2], *(d.between(1, 12) for _ in x.shape[2:])])
        return [x, *[nothing if d.opset < 13 else None] * 2, d.fixed(sizes)]
    scales = [1, 1, *(d.pick([1, 2, 0.5, 1.5, 0.7, 2.05, 3, 1 / 3]) for _ in x.shape[2:])]
    return [x, *[nothing] * (d.opset >= 11), Constant(np.array(scales, np.float32))]


@_makes("MaxPool AveragePool")
def _window_pool(d):
    x = _images(d, d.pick([1, 2, 2, 3]), [*REALS, "int8", "uint8"])
    kernel = d.attributes["kernel_shape"] = [d.between(1, 7 - x.ndim) + 1 for _ in x.shape[2:]]
    pads, is_max = [d.between(0, size - 1) for size in kernel * 2], d.op_type == "MaxPool"
    d.maybe(strides=[[d.between(1, 3) for _ in kernel]], **{"storage_order" if is_max else "count_include_pad": [1]})
    d.maybe(
        **d.pick(
            [{"pads": [pads, pads[: len(kernel)] * 2]}] * 2 + [{"auto_pad": ["VALID", "SAME_UPPER", "SAME_LOWER"]}]
        )
    )
    d.maybe(10, ceil_mode=[1])
    d.maybe(10 if is_max else 19, dilations=[[d.pick([1, 1, 2]) for _ in kernel]])
    if "count_include_pad" in d.attributes:  # Before opset 19, the CPU differs from CUDA on a small image.
        x = np.pad(x, [(0, 0), (0, 0), *((0, 2 * size) for size in kernel)], "reflect" if x.size else "constant")
    return [x]


@_makes("GridSample")
def _grid_sample(d):
    x = _images(d, d.pick([2, 2, 3]))
    d.maybe(mode=["nearest", "linear" if d.opset >= 20 else "bilinear"], align_corners=[1])
    d.maybe(padding_mode=["border", "reflection"])
    return [x, d.array([len(x), *d.shape(x.ndim - 2, x.ndim - 2), x.ndim - 2], x.dtype, 0)]


def _scattered_places(d, count, size):
    """Only updates that are combined may share a place."""
    repeats = d.attributes.get("reduction", "none") != "none" and size > 0
    return d.random.choice(size, count if repeats else min(count, size), repeats)


@_makes("ScatterElements Scatter")
def _scatter_elements(d):
    x = d.tensor(low=1, special=0)
    d.maybe(16, reduction=["add", "mul", *["min", "max"] * (d.opset >= 18)])
    axis, shape = d.attributes.setdefault("axis", d.axis(x.ndim)), [d.between(size > 0, size) for size in x.shape]
    along = _scattered_places(d, d.between(0, 4), x.shape[axis])
    shape[axis] = len(along)
    indices = d.random.permuted(np.broadcast_to(along.reshape(-1, *[1] * (~axis % x.ndim)), shape), axis=axis)
    indices = (indices - x.shape[axis] * d.random.integers(0, 2, shape)).astype(d.pick(["int32", "int64"]))
    return [x, indices, d.array(shape, x.dtype, 0)]


@_makes("ScatterND")
def _scatter_nd(d):
    x = d.tensor(low=1, special=0)
    d.maybe(16, reduction=["add", "mul", *["min", "max"] * (d.opset >= 18)])
    indexed = x.shape[: d.between(1, x.ndim)]
    rows = _scattered_places(d, d.between(0, 6), int(np.prod(indexed)))
    indices = np.stack(np.unravel_index(rows, indexed), -1)
    indices = (indices - d.random.integers(0, 2, indices.shape) * indexed).reshape(*[1] * d.chance(), *indices.shape)
    return [x, indices, d.array([*indices.shape[:-1], *x.shape[len(indexed) :]], x.dtype, 0)]


@_makes("GroupNormalization")
def _group_norm(d):
    d.attributes["num_groups"] = groups = d.between(1, 3)
    d.maybe(epsilon=[0.1])
    x = d.array([d.between(1, 2), groups * d.between(1, 3), d.between(2, 5), *[3] * d.between(0, 2)], REALS, 0)
    return [x, *(d.array(x.shape[1:2], x.dtype, 0) for _ in range(2))]


@_makes("GatedRMSNorm")
def _gated_norm(d):
    d.maybe(epsilon=[0.1], activation=["swish", "sigmoid"])
    scale = d.array([d.between(1, 5)], REALS, 0)
    shape = [*d.shape(0, 2), len(scale) * d.between(1, 3)]
    return [d.array(shape, scale.dtype, 0), scale, d.array(shape, scale.dtype, 0)]


@_makes("Resize Upsample")
def _resize(d):
    if d.chance():
        return _interpolation(d)
    x = d.tensor([*REALS, "int32", "uint8"], 1)
    modes = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    d.maybe(11, coordinate_transformation_mode=modes, nearest_mode=["floor", "round_prefer_ceil"])
    d.maybe(18, axes=[d.axes(x.ndim) or [0]], antialias=[0, 0, 1])
    d.maybe(11, exclude_outside=[0], extrapolation_value=[3.0])
    sizes = [x.shape[axis] for axis in d.attributes.get("axes", range(x.ndim))]
    factors, nothing = [d.pick([1, 1, 2, 2, 3, 7]) for _ in sizes], Constant(np.zeros(0, np.float32))
    if d.opset < 11 or d.chance(0.7):
        return [x, *[nothing] * (d.opset >= 11), Constant(np.array(factors, np.float32))]
    return [x, *[nothing if d.opset < 13 else None] * 2, Constant(np.multiply(sizes, factors))]


@_makes("ReduceSum ReduceProd ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare")
def _reduce(d):
    x = d.tensor([*REALS, "int32", "int32", "int64", "int64", "int8", "uint8", "bool"])
    since = 13 if d.op_type == "ReduceSum" else 18
    d.maybe(keepdims=[0, 1])
    d.maybe(since, noop_with_empty_axes=[0, 1])
    return [x, *(d.ints(d.axes(x.ndim), "axes", since) if d.chance(0.8) else [])]


@_makes("ArgMax ArgMin")
def _arg(d):
    x = d.tensor([*REALS, "int32", "int64", "int8", "uint8"], 1, special=0.7)
    d.maybe(axis=[d.axis(x.ndim)], keepdims=[0, 1])
    d.maybe(12, select_last_index=[0, 1, 1])
    return [x]


@_makes("CumSum")
def _cumulative_sum(d):
    x = d.tensor([*REALS, "int32", "int64"], 1)
    d.maybe(exclusive=[0, 1, 1], reverse=[0, 1, 1])
    return [x, d.fixed(np.full([1] * d.chance(0.2), d.axis(x.ndim), d.pick(["int32", "int64"])))]


@_makes("Softmax LogSoftmax LpNormalization")
def _along_an_axis(d):
    x = d.tensor(REALS, 1)
    d.maybe(axis=[d.axis(x.ndim)], **{"p": [1, 2]} if d.op_type == "LpNormalization" else {})
    return [x]


@_makes("GlobalAveragePool GlobalMaxPool")
def _pool(d):
    return [d.tensor(REALS, 3, special=0.4 * (d.op_type == "GlobalAveragePool"))]


@_makes("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(d):
    x = d.tensor(REALS, 1, special=0.1)
    d.maybe(axis=[-1, x.ndim - 1], epsilon=[0.1], stash_type=[1])
    dtype, count = d.pick([x.dtype, *REALS]), d.between(1, 1 + (d.op_type == "LayerNormalization"))
    return [x, *(d.array(d.narrower(x.shape) if d.chance(0.3) else x.shape[-1:], dtype, 0) for _ in range(count))]


@_makes("InstanceNormalization BatchNormalization")
def _channel_norm(d):
    count = 4 if d.op_type == "BatchNormalization" else 2
    # Stock's InstanceNormalization divides by the size of an image, and ends the process if that is 0.
    x = d.array([*d.shape(2, 2), *(size or int(count == 2) for size in d.shape(0, 2))], REALS, 0.1)
    d.maybe(epsilon=[0.1], **{"momentum": [0.5]} if count == 4 else {})
    return [x, *(Constant(np.abs(d.array(x.shape[1:2], x.dtype, 0))) for _ in range(count))]
