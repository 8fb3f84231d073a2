"""Reductions over the last axis, and the softmaxes and norms that are made of them."""

from typing import Literal

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import FOLD_IDENTITIES, Algebra, Tensor, broadcast_shape, checked_axis
from ort_ops.indexmap.sizes import Size
from ort_ops.ops.base import HostValue
from ort_ops.ops.steps.formula import Term, term
from ort_ops.ops.steps.table import REALS, Kind, step


def _rows(t: Algebra, x: Tensor, axis: Size) -> Term:
    if checked_axis(axis, len(x.shape)) != len(x.shape) - 1:
        raise InvalidInput(f"a region reduces the last axis only, not axis {axis} of rank {len(x.shape)}.")
    return term(t, x)


def _folded(rows: Term, function: str) -> Term:
    *outer, length = rows.tensor.shape
    if length == 0:
        return Term(rows.t, rows.t.broadcast(rows.like(FOLD_IDENTITIES[function]).tensor, (*outer, 1)))
    return rows.reduced(function)


def _mean(rows: Term) -> Term:
    length = rows.t.convert(rows.t.size(rows.tensor.shape[-1]), rows.tensor.dtype)
    return _folded(rows, "add") / Term(rows.t, length).call("maximum", 1)


def _reduction(op_type: str, function: str | None) -> None:
    @step(op_type, Kind.REDUCTION, 3, REALS)
    def run(
        t: Algebra, x: Tensor, axes: HostValue, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Tensor:
        rows = _rows(t, x, axes.one_int("axes"))
        result = (_mean(rows) if function is None else _folded(rows, function)).to(x.dtype)
        return result if keepdims else t.reshape(result, tuple(x.shape[:-1]))


_reduction("ReduceSum", "add")
_reduction("ReduceMin", "minimum")
_reduction("ReduceMax", "maximum")
_reduction("ReduceMean", None)


def _exp(x: Term) -> Term:
    return x.call("rough_exp" if x.rough else "exp")


@step("Softmax", Kind.REDUCTION, 15, REALS)
def softmax(t: Algebra, x: Tensor, *, axis: int = -1) -> Tensor:
    rows = _rows(t, x, axis)
    weights = _exp(rows - _folded(rows, "maximum"))
    return (weights * (1 / _folded(weights, "add"))).to(x.dtype)


@step("LogSoftmax", Kind.REDUCTION, 15, REALS)
def log_softmax(t: Algebra, x: Tensor, *, axis: int = -1) -> Tensor:
    rows = _rows(t, x, axis)
    shifted = rows - _folded(rows, "maximum")
    return (shifted - _folded(_exp(shifted), "add").call("log")).to(x.dtype)


def _normalised(rows: Term, epsilon: float, scale: Tensor, bias: Tensor = None) -> Term:
    def factor(given: Tensor) -> Term:
        if broadcast_shape(rows.tensor.shape, given.shape) != tuple(rows.tensor.shape):
            raise InvalidInput(f"a norm's scale or bias has shape {given.shape}, larger than its input.")
        return Term(rows.t, rows.t.convert(given, rows.tensor.dtype))

    scaled = rows * (1 / (_mean(rows * rows) + epsilon).call("sqrt")) * factor(scale)
    return scaled if bias is None else scaled + factor(bias)


_EPSILON = float(np.float32(1e-5))


@step("LayerNormalization", Kind.REDUCTION, 10, REALS)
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
    rows = _rows(t, x, axis)
    return _normalised(rows - _mean(rows), epsilon, scale, bias).to(scale.dtype)


@step("RMSNormalization", Kind.REDUCTION, 7, REALS)
@step("SimplifiedLayerNormalization", Kind.REDUCTION, 7, REALS)
def rms_norm(
    t: Algebra, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: Literal[1, 11] = 1
) -> Tensor:
    return _normalised(_rows(t, x, axis), epsilon, scale).to(scale.dtype)
