"""Softmaxes and norms. Their arithmetic is in float32 at least, and is rounded once."""

from typing import Literal

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape, checked_axis
from ort_ops.ops.standard.formula import Term, term
from ort_ops.ops.standard.reductions import as_rows, fold_spatial_axes, folded, from_rows, mean, norm, spatial_axes
from ort_ops.ops.table import REALS, Form, Kind, Trait, define, input_dtype, step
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


@step("Softmax", Kind.REDUCTION, 15, REALS, shapes=same_shape, translate=_softmax_node)
def softmax(t: Algebra, x: Tensor, *, axis: int = -1) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    rows = term(t, as_rows(t, x, [along]))
    weights = _exp(rows - folded(rows, "maximum"))
    return from_rows(t, (weights * (1 / folded(weights, "add"))).to(x.dtype), along)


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
define("GroupNormalization GroupNorm MeanVarianceNormalization LRN Hardmax BiasSoftmax", shapes=same_shape)
