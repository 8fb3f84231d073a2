"""Activation functions, ONNX's and ORT's contrib ones. Each rounds once, at its end."""

import math
from typing import Literal

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.ops.standard.formula import Term, term, terms
from ort_ops.ops.table import ORT_ONLY, REALS, Kind, Trait, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, same_shape

_GELU = Trait.CONTRIB | Trait.SLOW_STOCK


def logistic(x: Term) -> Term:
    return x.call("rough_sigmoid") if x.rough else 1 / ((-x).call("exp") + 1)


def _softplus(x: Term) -> Term:
    return x.call("maximum", 0) + (-x.call("absolute")).call("exp").call("log1p")


def _gelu(x: Term) -> Term:
    return x * (x.call("rough_normal_cdf") if x.rough else ((x * math.sqrt(0.5)).call("erf") + 1) * 0.5)


def tanh_gelu(x: Term) -> Term:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its precision in the negative tail.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * logistic(x * (x * x * (0.044715 * scale) + scale))


def _biased(t: Algebra, x: Tensor, bias: Tensor) -> Term:
    if bias is None:
        return term(t, x)
    value, offset = terms(t, x, bias)
    return value + offset


@step("Sigmoid", Kind.POINTWISE, 18, REALS)
def sigmoid(t: Algebra, x: Tensor) -> Tensor:
    return logistic(term(t, x)).to(x.dtype)


@step("Softplus", Kind.POINTWISE, 40, REALS)
def softplus(t: Algebra, x: Tensor) -> Tensor:
    return _softplus(term(t, x)).to(x.dtype)


@step("Softsign", Kind.POINTWISE, 12, REALS)
def softsign(t: Algebra, x: Tensor) -> Tensor:
    value = term(t, x)
    return (value / (value.call("absolute") + 1)).to(x.dtype)


@step("Mish", Kind.POINTWISE, 60, REALS)
def mish(t: Algebra, x: Tensor) -> Tensor:
    value = term(t, x)
    return (value * _softplus(value).call("tanh")).to(x.dtype)


@step("LeakyRelu", Kind.POINTWISE, 3, REALS)
def leaky_relu(t: Algebra, x: Tensor, *, alpha: float = 0.009999999776482582) -> Tensor:
    value = term(t, x)
    return value.where(value > 0, value * alpha).to(x.dtype)


@step("PRelu", Kind.POINTWISE, 3, REALS)
def parametric_relu(t: Algebra, x: Tensor, slope: Tensor) -> Tensor:
    value, factor = terms(t, x, slope)
    return value.where(value > 0, value * factor).to(x.dtype)


@step("ThresholdedRelu", Kind.POINTWISE, 2, REALS)
def thresholded_relu(t: Algebra, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    value = term(t, x)
    return value.where(value > alpha, 0).to(x.dtype)


@step("Elu", Kind.POINTWISE, 14, REALS)
def elu(t: Algebra, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(t, x, alpha=alpha, gamma=1.0)


@step("Selu", Kind.POINTWISE, 14, REALS)
def selu(t: Algebra, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    value = term(t, x)
    return (value.where(value > 0, (value.call("exp") - 1) * alpha) * gamma).to(x.dtype)


@step("HardSigmoid", Kind.POINTWISE, 6, REALS)
def hard_sigmoid(t: Algebra, x: Tensor, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    return (term(t, x) * alpha + beta).clipped(0, 1).to(x.dtype)


@step("HardSwish", Kind.POINTWISE, 7, REALS)
def hard_swish(t: Algebra, x: Tensor) -> Tensor:
    value = term(t, x)
    return (value * (value * (1 / 6) + 0.5).clipped(0, 1)).to(x.dtype)


@step("Gelu", Kind.POINTWISE, 30, REALS, traits=_GELU)
def gelu(t: Algebra, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return (_gelu if approximate == "none" else tanh_gelu)(term(t, x)).to(x.dtype)


@step("BiasGelu", Kind.POINTWISE, 30, REALS, shapes=same_shape, traits=_GELU)
def bias_gelu(t: Algebra, x: Tensor, bias: Tensor) -> Tensor:
    return _gelu(_biased(t, x, bias)).to(x.dtype)


def _halved_shapes(site: Site) -> list[Dims]:
    return [(*site.dims()[:-1], site.symbols.divide(site.dims()[-1], 2))]


@step("BiasSplitGelu", Kind.WINDOW, 34, REALS, shapes=_halved_shapes, traits=ORT_ONLY | Trait.SLOW_STOCK)
def bias_split_gelu(t: Algebra, x: Tensor, bias: Tensor) -> Tensor:
    """The first half of the last axis, times the GELU of the second."""
    if not x.shape or tuple(bias.shape) != tuple(x.shape[-1:]) or x.shape[-1] % 2 != 0:
        raise InvalidInput(f"shapes {tuple(x.shape)} and {tuple(bias.shape)} need one even size of their last axes.")
    half, last = x.shape[-1] // 2, len(x.shape) - 1
    linear, gate = (_biased(t, t.slice(x, last, start, half), t.slice(bias, 0, start, half)) for start in (0, half))
    return (linear * _gelu(gate)).to(x.dtype)


@step("BiasAdd", Kind.POINTWISE, 2, REALS, shapes=same_shape, traits=ORT_ONLY | Trait.FAST_STOCK)
def bias_add(t: Algebra, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    if tuple(skip.shape) != tuple(x.shape) or tuple(bias.shape) != tuple(x.shape[-1:]):
        raise InvalidInput(f"a bias {tuple(bias.shape)} and a skip {tuple(skip.shape)} do not fit {tuple(x.shape)}.")
    value, offset, residual = terms(t, x, bias, skip)
    return (value + offset + residual).to(x.dtype)


@step("FastGelu", Kind.POINTWISE, 24, REALS, shapes=same_shape, traits=_GELU)
def fast_gelu(t: Algebra, x: Tensor, bias: Tensor = None) -> Tensor:
    return tanh_gelu(_biased(t, x, bias)).to(x.dtype)


@step("QuickGelu", Kind.POINTWISE, 20, REALS, traits=_GELU)
def quick_gelu(t: Algebra, x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    value = term(t, x)
    return (value * logistic(value * alpha)).to(x.dtype)


@step("Swish", Kind.POINTWISE, 20, REALS)
def swish(t: Algebra, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return quick_gelu(t, x, alpha=alpha)


def _swiglu_shapes(site: Site) -> list[Dims | None]:
    return [site.broadcast(site.dims(), site.dims(1)) if site.has(1) else None]


@step("SwiGLU", Kind.POINTWISE, 24, REALS, shapes=_swiglu_shapes, traits=Trait.CONTRIB)
def swiglu(
    t: Algebra,
    gate: Tensor,
    up: Tensor,
    *,
    alpha: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: bool = False,
) -> Tensor:
    """ONNX's operator, whose attribute is `alpha`, or the two-input form of ORT's."""
    if tuple(gate.shape) != tuple(up.shape):
        raise InvalidInput(f"the inputs of SwiGLU have different shapes, {gate.shape} and {up.shape}.")
    value, linear = terms(t, gate, up)
    if limit > 0:
        value, linear = value.clipped(None, limit), linear.clipped(-limit, limit)
    activated = value * logistic(value * (activation_alpha if alpha is None else alpha))
    if round_activation:
        activated = term(t, activated.to(gate.dtype))
    return (activated * (linear + activation_beta if activation_beta else linear)).to(gate.dtype)
