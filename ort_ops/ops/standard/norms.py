"""Softmaxes and norms. Their arithmetic is in float32 at least, and is rounded once."""

from typing import Literal

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape, checked_axis
from ort_ops.indexmap.sizes import as_extent, indicator, prefer, product
from ort_ops.ops.standard.activations import logistic
from ort_ops.ops.standard.formula import Term, term, terms
from ort_ops.ops.standard.reductions import as_rows, fold_spatial_axes, folded, from_rows, mean, norm, spatial_axes
from ort_ops.ops.table import ORT_ONLY, REALS, Form, Kind, Trait, define, input_dtype, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown, same_shape

_EPSILON = float(np.float32(1e-5))


def _fold_axis(site: Site, form: Form) -> None:
    form.folded_axes = [-1 if site.is_last_axis(-1) else site.axis(-1)]


def _fold_last_axis(site: Site, form: Form) -> None:
    if not site.is_last_axis(-1):
        raise Unknown


def _softmax_node(site: Site, form: Form) -> None:
    if site.opset >= 13:
        _fold_axis(site, form)
    elif not site.is_last_axis(1):  # A row was all the axes from `axis` on.
        raise Unknown


def _exp(x: Term) -> Term:
    return x.call("rough_exp" if x.rough else "exp")


def _softmax(rows: Term) -> Term:
    weights = _exp(rows - folded(rows, "maximum"))
    return weights * (1 / folded(weights, "add"))


@step("Softmax", Kind.REDUCTION, 15, REALS, shapes=same_shape, translate=_softmax_node)
def softmax(t: Algebra, x: Tensor, *, axis: int = -1) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    return from_rows(t, _softmax(term(t, as_rows(t, x, [along]))).to(x.dtype), along)


def _bias_softmax_node(site: Site, form: Form) -> None:
    form.folded_axes = range(site.axis(1), len(site.dims()))


@step("BiasSoftmax", Kind.REDUCTION, 16, REALS, shapes=same_shape, traits=ORT_ONLY, translate=_bias_softmax_node)
def bias_softmax(t: Algebra, x: Tensor, bias: Tensor, *, axis: int = 1, is_inner_broadcast: bool) -> Tensor:
    """A row is all the axes from `axis` on. The bias has fewer rows, which are each repeated or else repeat as one."""
    along = checked_axis(axis, len(x.shape))
    rows, length = product(x.shape[:along]), product(x.shape[along:])
    if prefer(rows * length == 0):
        return x
    given = product(bias.shape) // length
    repeats = rows // as_extent(given)
    if indicator(rows * length != 0) * (product(bias.shape) * repeats - rows * length) != 0:
        raise InvalidInput(f"a bias of shape {tuple(bias.shape)} does not repeat to shape {tuple(x.shape)}.")
    outer = (given, repeats) if is_inner_broadcast else (repeats, given)
    offsets = t.reshape(bias, (given, 1, length) if is_inner_broadcast else (given, length))
    value, offset = terms(t, t.reshape(x, (*outer, length)), offsets)
    return t.reshape(_softmax(value + offset).to(x.dtype), x.shape)


@step("LogSoftmax", Kind.REDUCTION, 15, REALS, shapes=same_shape, translate=_softmax_node)
def log_softmax(t: Algebra, x: Tensor, *, axis: int = -1) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    rows = term(t, as_rows(t, x, [along]))
    shifted = rows - folded(rows, "maximum")
    return from_rows(t, (shifted - folded(_exp(shifted), "add").call("log")).to(x.dtype), along)


@step("LpNormalization", Kind.REDUCTION, 14, REALS, shapes=same_shape, translate=_fold_axis)
def lp_norm(t: Algebra, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    rows = term(t, as_rows(t, x, [along]))
    length = norm(rows, p)
    return from_rows(t, rows.like(0).where(length.call("equal", 0), rows / length).to(x.dtype), along)


def _last_axis_rows(t: Algebra, x: Tensor, axis: int) -> Term:
    if checked_axis(axis, len(x.shape)) != len(x.shape) - 1:
        raise InvalidInput(f"a region normalises the last axis only, not axis {axis} of rank {len(x.shape)}.")
    return term(t, x)


def _scaled(rows: Term, epsilon: float, scale: Tensor, bias: Tensor = None) -> Term:
    def factor(given: Tensor) -> Term:
        if broadcast_shape(rows.tensor.shape, given.shape) != tuple(rows.tensor.shape):
            raise InvalidInput(f"a norm's scale or bias has shape {given.shape}, larger than its input.")
        return Term(rows.t, rows.t.convert(given, rows.tensor.dtype))

    scaled = rows * (1 / (mean(rows * rows) + epsilon).call("sqrt")) * factor(scale)
    return scaled if bias is None else scaled + factor(bias)


@step(
    "LayerNormalization", Kind.REDUCTION, 10, REALS, shapes=same_shape, traits=Trait.UNLISTED, translate=_fold_last_axis
)
def layer_norm(
    t: Algebra,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: Literal[1, 11] = 1,
) -> Tensor:
    rows = _last_axis_rows(t, x, axis)
    return _scaled(rows - mean(rows), epsilon, scale, bias).to(scale.dtype)


@step("RMSNormalization", Kind.REDUCTION, 7, REALS, shapes=same_shape, translate=_fold_last_axis)
@step(
    "SimplifiedLayerNormalization",
    Kind.REDUCTION,
    7,
    REALS,
    shapes=same_shape,
    traits=Trait.UNLISTED,
    translate=_fold_last_axis,
)
def rms_norm(
    t: Algebra, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: Literal[1, 11] = 1
) -> Tensor:
    return _scaled(_last_axis_rows(t, x, axis), epsilon, scale).to(scale.dtype)


def _gated_norm_node(site: Site, form: Form) -> None:
    if not all(isinstance(site.dims(position)[-1], int) for position in (0, 1)):
        raise Unknown


@step("GatedRMSNorm", Kind.REDUCTION, 27, REALS, shapes=same_shape, traits=ORT_ONLY, translate=_gated_norm_node)
def gated_rms_norm(
    t: Algebra,
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    epsilon: float = _EPSILON,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
) -> Tensor:
    """The last axis holds one or more rows, each as long as `scale`."""
    if len(scale.shape) != 1 or not x.shape or scale.shape[0] == 0 or x.shape[-1] % scale.shape[0] != 0:
        raise InvalidInput(f"a scale of shape {tuple(scale.shape)} does not divide shape {tuple(x.shape)} into rows.")
    if tuple(gate.shape) != tuple(x.shape):
        raise InvalidInput(f"the gate has shape {tuple(gate.shape)}, and the input {tuple(x.shape)}.")
    shape = (*x.shape[:-1], x.shape[-1] // scale.shape[0], scale.shape[0])
    rows, gates = terms(t, t.reshape(x, shape), t.reshape(gate, shape))
    factor = logistic(gates) if activation == "sigmoid" else gates * logistic(gates)
    return t.reshape((_scaled(rows, epsilon, scale) * factor).to(x.dtype), x.shape)


def _per_channel(x: Term, given: Tensor) -> Term:
    """One number a channel, shaped to broadcast."""
    shape = x.tensor.shape
    if len(shape) < 2 or tuple(given.shape) != (shape[1],):
        raise InvalidInput(f"shape {tuple(given.shape)} is not one number for each channel of shape {tuple(shape)}.")
    return Term(x.t, x.t.reshape(x.t.convert(given, x.tensor.dtype), (shape[1], *[1] * (len(shape) - 2))))


def _standardised(x: Term, centre: Term, variance: Term, epsilon: float, scale: Tensor, bias: Tensor) -> Term:
    return (x - centre) * (1 / (variance + epsilon).call("sqrt") * _per_channel(x, scale)) + _per_channel(x, bias)


def _channel_node(site: Site, form: Form) -> None:
    others = range(1, len(form.operands))
    if any(site.dims(each) != (site.dims()[1],) or input_dtype(site, each) not in REALS for each in others):
        raise Unknown
    form.attributes.pop("momentum", None)


def _instance_norm_node(site: Site, form: Form) -> None:
    _channel_node(site, form)
    fold_spatial_axes(site, form)


@step("InstanceNormalization", Kind.REDUCTION, 10, REALS, shapes=same_shape, translate=_instance_norm_node)
def instance_norm(t: Algebra, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON) -> Tensor:
    axes = spatial_axes(x)
    rows = term(t, as_rows(t, x, axes))
    centre = mean(rows)
    centred = rows - centre
    shape = (*x.shape[:2], *[1] * len(axes))
    centre, variance = (Term(t, t.reshape(each.tensor, shape)) for each in (centre, mean(centred * centred)))
    return _standardised(term(t, x), centre, variance, epsilon, scale, bias).to(x.dtype)


def _group_norm_node(site: Site, form: Form) -> None:
    if site.opset < 21:  # It had a scale for each group, and was withdrawn.
        raise Unknown
    fold_spatial_axes(site, form)


@step(
    "GroupNormalization",
    Kind.REDUCTION,
    12,
    REALS,
    shapes=same_shape,
    traits=Trait.NEVER_STORED,
    translate=_group_norm_node,
)
def group_norm(
    t: Algebra,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: Literal[1] = 1,
) -> Tensor:
    if len(x.shape) < 3 or not 0 < num_groups < 2**31 or x.shape[1] % num_groups != 0:
        raise InvalidInput(f"shape {tuple(x.shape)} is not a batch of images whose channels make {num_groups} groups.")
    rows = term(t, t.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups * product(x.shape[2:]))))
    centred = rows - mean(rows)
    normal = centred * (1 / (mean(centred * centred) + epsilon).call("sqrt"))
    images = Term(t, t.reshape(normal.tensor, x.shape))
    return (images * _per_channel(images, scale) + _per_channel(images, bias)).to(x.dtype)


@step(
    "BatchNormalization",
    Kind.POINTWISE,
    10,
    REALS,
    shapes=same_shape,
    traits=Trait.FAST_STOCK,
    translate=_channel_node,
)
def batch_norm(
    t: Algebra,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = _EPSILON,
    training_mode: Literal[0] = 0,
) -> Tensor:
    value = term(t, x)
    moments = _per_channel(value, centre), _per_channel(value, variance)
    return _standardised(value, *moments, epsilon, scale, bias).to(x.dtype)


def _skip_norm_shapes(site: Site) -> list[Dims | None]:
    return [site.dims(), None, None, site.dims()]


def _embed_norm_shapes(site: Site) -> list[Dims | None]:
    embedded = (*site.dims(0, 2), site.dims(2, 2)[1])
    return [embedded, None, embedded]


define("SkipLayerNormalization SkipSimplifiedLayerNormalization", shapes=_skip_norm_shapes)
define("EmbedLayerNormalization", shapes=_embed_norm_shapes)
define("SkipGroupNorm", shapes=lambda site: [site.dims()] * 2)
define("GroupNorm MeanVarianceNormalization LRN Hardmax", shapes=same_shape)
