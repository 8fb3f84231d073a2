"""Operators that never fuse."""

import numpy as np

from ort_ops import dtypes
from ort_ops.ops.table import Trait, always, define
from ort_ops.symbolic.dims import Dims, guess, product, replaced
from ort_ops.symbolic.site import Site, Unknown, broadcasting, operator, or_same_rank, same_rank, same_shape

_FLOAT, _UINT8 = dtypes.ONNX_CODE[dtypes.FLOAT32], dtypes.ONNX_CODE[dtypes.resolve("uint8")]


def _shape_part(site: Site) -> Dims:
    """The sizes that a Shape node gives."""
    return site.dims()[site.attribute("start", 0) : site.attribute("end")]


def _shape_shapes(site: Site) -> list[Dims]:
    fact = site.inputs[0]
    return [(site.some_size(len(fact.guess or ())) if fact.dims is None else len(_shape_part(site)),)]


@or_same_rank
def _top_k_shapes(site: Site) -> list[Dims]:
    (k,) = site.required(1) if site.has(1) else [site.attribute("k")]
    return [replaced(site.dims(), site.axis(-1), site.size(k))] * 2


def _compress_shapes(site: Site) -> list[Dims]:
    kept = site.some_size(*(site.inputs[1].guess or ())[:1])
    return [(kept,) if site.attribute("axis") is None else replaced(site.dims(), site.axis(), kept)]


def _spectrogram_shapes(site: Site) -> list[Dims]:
    stride = site.inputs[1].constant
    samples = (*(site.inputs[0].guess or ()), 1, 1)[1]
    frames = site.some_size(samples // max(1 if stride is None else stride.item(), 1))
    return [(site.dims()[0], frames, site.some_size(*site.inputs[2].guess or () if site.has(2) else ()), 2)]


def _sequence_split(site: Site) -> Site:
    """The SplitToSequence node whose parts a SequenceAt picks from."""
    maker = site.node.inputs[0].producer() if site.node.inputs[0] else None
    if maker is None or operator(maker) != "SplitToSequence":
        raise Unknown
    return Site(maker, site.facts, site.opset)


def _sequence_at_shapes(site: Site) -> list[Dims]:
    split = _sequence_split(site)
    dims, axis = split.dims(), split.axis()
    if not split.has(1):
        return [replaced(dims, axis, *[1] * bool(split.attribute("keepdims", 1)))]
    if not split.attribute("keepdims", 1):  # The specification ignores it beside lengths, and ORT may not.
        raise Unknown
    lengths, position = split.inputs[1].typical_contents, site.inputs[1].typical_contents
    typical = guess(dims[axis])
    if lengths is not None and position is not None:
        typical = min(typical, int(lengths[position.item()] if lengths.ndim else lengths))
    return [replaced(dims, axis, site.some_size(typical))]


def _chosen_types(site: Site) -> list[int | None]:
    return [site.attribute("dtype") or site.inputs[0].dtype]


def _quantised_types(site: Site) -> list[int | None]:
    return [site.inputs[2].dtype if site.has(2) else site.attribute("output_dtype") or _UINT8]


define(
    "Shape",
    shapes=_shape_shapes,
    contents=lambda site, shapes: [np.array(_shape_part(site), object)],
    traits=Trait.READS_SIZES,
)
define(
    "Size",
    shapes=lambda site: [()],
    contents=lambda site, shapes: [np.array(product(site.dims()), object)],
    traits=Trait.READS_SIZES,
)
define("MemcpyFromHost MemcpyToHost", shapes=same_shape, traits=Trait.MEMCPY)
define("CastLike", shapes=same_shape, idle_if_alike=always)
define("Dropout", shapes=lambda site: [site.dims()] * 2, host_inputs=(1, 2), traits=Trait.NEVER_FOLDED)
define("If", host_inputs=(0,))
define("Loop", host_inputs=(0, 1))
define("NonMaxSuppression", shapes=lambda site: [(site.some_size(), 3)], host_inputs=(2, 3, 4))
define("TopK", shapes=_top_k_shapes, host_inputs=(1,))
define("Compress", shapes=_compress_shapes)
define("DFT", shapes=same_rank)
define("STFT", shapes=_spectrogram_shapes)
define("SequenceAt", shapes=_sequence_at_shapes, types=lambda site: [_sequence_split(site).inputs[0].dtype])
define("Mean BitShift", shapes=broadcasting)
define("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Celu Shrink", shapes=same_shape)
define("ReverseSequence", shapes=same_shape)
define("EyeLike", shapes=same_shape, types=_chosen_types)
define(
    "RandomNormalLike RandomUniformLike Bernoulli", shapes=same_shape, types=_chosen_types, traits=Trait.NEVER_FOLDED
)
define(
    "RandomNormal RandomUniform",
    shapes=lambda site: [tuple(map(site.size, site.attribute("shape")))],
    types=lambda site: [site.attribute("dtype", _FLOAT)],
    traits=Trait.NEVER_FOLDED,
)
define("Multinomial", traits=Trait.NEVER_FOLDED)
define("QuantizeLinear", shapes=same_shape, types=_quantised_types)
define(
    "DequantizeLinear",
    shapes=same_shape,
    types=lambda site: [site.attribute("output_dtype") or site.inputs[1].dtype],
    traits=Trait.NEVER_FOLDED,
)
define("DynamicQuantizeLinear", shapes=lambda site: [site.dims(), (), ()])
define("QLinearAdd QLinearMul", shapes=lambda site: [site.broadcast(site.dims(), site.dims(3))])
define("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", shapes=same_shape)
