"""Output shapes of the operators that compute, ORT's contrib operators included."""

# ruff: noqa: SIM905 (one operator a line would bury the rules)

from __future__ import annotations

import math

import numpy as np

from ort_ops.shapes.movement import Rule, as_size, broadcast, replaced
from ort_ops.symbolic.dims import Dim, Dims, guess
from ort_ops.symbolic.site import MEMCPY, REDUCTIONS, Site, Unknown, normal_axis

PREDICATES = frozenset("Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not IsNaN IsInf".split())
BROADCASTING = (PREDICATES - {"Not", "IsNaN", "IsInf"}) | frozenset(
    "Add Sub Mul Div Mod Pow Min Max Sum Mean Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor".split()
)
UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu BiasGelu FastGelu QuickGelu""".split()
)
# The first output has the type and shape of the first input.
_SAME_SHAPE = frozenset(
    """Identity Dropout Softmax LogSoftmax Hardmax CumSum Trilu Scatter ScatterElements ScatterND LRN LpNormalization
    BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization
    SimplifiedLayerNormalization GroupNorm BiasSoftmax BiasAdd BiasDropout RotaryEmbedding""".split()
).union(UNARY, MEMCPY)


def _broadcasting(site: Site) -> list[Dims]:
    if site.attribute("broadcast"):
        return [site.dims()]
    return [broadcast(site.symbols, *(site.dims(i) for i in range(len(site.inputs))))]


def _reduce(site: Site) -> list[Dims]:
    dims = site.dims()
    axes = [site.attribute("axis", 0)] if site.op.startswith("Arg") else site.numbers(1, "axes")
    if not axes and site.attribute("noop_with_empty_axes", 0):
        return [dims]
    reduced = {normal_axis(axis, len(dims)) for axis in axes or range(len(dims))}
    if site.attribute("keepdims", 1):
        return [tuple(1 if axis in reduced else dim for axis, dim in enumerate(dims))]
    return [tuple(dim for axis, dim in enumerate(dims) if axis not in reduced)]


def _matrix_product(site: Site) -> list[Dims]:
    def operand(position: int, letter: str) -> Dims:
        dims = site.dims(position)
        if site.attribute(f"transBatch{letter}", 0):
            dims = (*dims[1:-1], dims[0], dims[-1])
        if site.attribute(f"trans{letter}", 0) and len(dims) > 1:
            dims = (*dims[:-2], dims[-1], dims[-2])
        return dims

    a, b = operand(0, "A"), operand(1, "B")
    return [(*broadcast(site.symbols, a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _window(site: Site) -> list[Dims]:
    """Convolutions and pools."""
    batch, channels, *sizes = site.dims()
    if site.attribute("ceil_mode", 0) or site.attribute("output_shape"):
        raise Unknown
    kernel = site.attribute("kernel_shape") or site.dims(1)[2:]
    rank, mode = len(sizes), site.attribute("auto_pad", "NOTSET")
    strides, dilations = (site.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and site.attribute("pads")) or [0] * 2 * rank
    extra = site.attribute("output_padding") or [0] * rank
    result: list[Dim] = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + rank]
        if site.op == "ConvTranspose":
            if mode.startswith("SAME"):
                raise Unknown
            result.append(as_size(site, (size - 1) * stride + reach + extra[axis]))
        elif mode.startswith("SAME"):
            result.append(site.symbols.divide(size + (stride - 1), stride))
        else:
            result.append(as_size(site, site.symbols.divide(size - reach, stride) + 1))
    if site.op == "ConvTranspose":
        channels = site.dims(1)[1] * site.attribute("group", 1)
    elif site.op.endswith("Conv"):
        channels = site.dims(1)[0]
    return [(batch, channels, *result)]


def _global_pool(site: Site) -> list[Dims]:
    batch, channels, *sizes = site.dims()
    return [(batch, channels, *[1] * len(sizes))]


def resize_scales(site: Site) -> list[float]:
    """The factor for each axis of a Resize or Upsample that is given constant scales."""
    given = site.inputs[1 if site.opset < 11 else 2].constant
    if given is None or not (given > 0).all() or (site.has(3) and site.inputs[3].dims != (0,)):
        raise Unknown
    scales = dict(zip(_resized_axes(site), given.ravel().tolist(), strict=True))
    return [scales.get(axis, 1.0) for axis in range(len(site.dims()))]


def _resized_axes(site: Site) -> list[int]:
    rank = len(site.dims())
    return [normal_axis(axis, rank) for axis in site.attribute("axes") or range(rank)]


def _resize(site: Site) -> list[Dims]:
    def scaled(size: Dim, scale: float) -> Dim:
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        if scale >= 1 and math.log2(scale).is_integer():  # ORT multiplies in float32, which other factors may round.
            return size * int(scale)
        return site.symbols.derived(f"Scaled by {scale}", (size,), int(guess(size) * scale))

    crops = site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    if site.has(3) and (given := site.required(3)):
        sizes = dict(zip(_resized_axes(site), given, strict=True))
        return [tuple(as_size(site, sizes.get(axis, size)) for axis, size in enumerate(site.dims()))]
    return [tuple(map(scaled, site.dims(), resize_scales(site)))]


def _einsum(site: Site) -> list[Dims]:
    operands, arrow, result = site.attribute("equation", "").replace(" ", "").partition("->")
    if not arrow or "." in operands:
        raise Unknown
    sizes: dict[str, Dim] = {}
    for position, letters in enumerate(operands.split(",")):
        for letter, size in zip(letters, site.dims(position), strict=True):
            sizes[letter] = site.symbols.broadcast(sizes.get(letter, 1), size)
    if not sizes.keys() >= set(result):
        raise Unknown
    return [tuple(sizes[letter] for letter in result)]


def _last_axis(site: Site, size: Dim) -> list[Dims]:
    return [replaced(site.dims(), len(site.dims()) - 1, size)]


def _attention(site: Site) -> list[Dims]:
    if not site.node.domain:
        query, value = site.dims(), site.dims(2)
        if len(query) == 4:
            return _last_axis(site, value[-1])
        head_size = site.symbols.divide(value[-1], site.attribute("kv_num_heads"))
        return _last_axis(site, head_size * site.attribute("q_num_heads"))
    sizes = site.attribute("qkv_hidden_sizes")
    return _last_axis(site, sizes[2] if sizes else site.symbols.divide(site.dims(1)[1], 3))


def _multi_head_attention(site: Site) -> list[Dims]:
    query = site.dims()
    if len(query) == 5:
        return [(query[0], query[1], query[2] * query[4])]
    if not site.has(2):
        return [query]
    value = site.dims(2)
    return _last_axis(site, value[2] if len(value) == 3 else value[1] * value[3])


def _group_query_attention(site: Site) -> list[Dims]:
    if site.has(1):
        return [site.dims()]
    heads = site.attribute("num_heads")
    return _last_axis(site, site.symbols.divide(site.dims()[-1], heads + 2 * site.attribute("kv_num_heads")) * heads)


def _skip_norm(site: Site) -> list[Dims]:
    statistics = _last_axis(site, 1)
    return [site.dims(), *statistics, *statistics, site.dims()]


def _embed_norm(site: Site) -> list[Dims]:
    embedded = (*site.dims(), site.dims(2)[1])
    return [embedded, site.dims()[:1], embedded]


def _swiglu(site: Site) -> list[Dims]:
    if not site.has(1):
        raise Unknown
    return _broadcasting(site)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_SHAPE, lambda site: [site.dims()]),
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin"], _reduce),
    **dict.fromkeys(["MatMul", "FusedMatMul", "Gemm", "FusedGemm", "GemmFastGelu"], _matrix_product),
    **dict.fromkeys(["Conv", "FusedConv", "ConvTranspose", "MaxPool", "AveragePool"], _window),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_norm),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], _global_pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "Attention": _attention,
    "BiasSplitGelu": lambda site: _last_axis(site, site.symbols.divide(site.dims()[-1], 2)),
    "Einsum": _einsum,
    "EmbedLayerNormalization": _embed_norm,
    "GroupQueryAttention": _group_query_attention,
    "MatMulNBits": lambda site: _last_axis(site, site.attribute("N")),
    "MultiHeadAttention": _multi_head_attention,
    "SwiGLU": _swiglu,
}
