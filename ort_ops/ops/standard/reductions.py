"""Reductions over any axes, and running sums. The primitive folds the last axis, so the others are moved there."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, fold_identity
from ort_ops.indexmap.sizes import Shape, assume, indicator, prefer, product
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.formula import Term, term
from ort_ops.ops.standard.reshapes import distinct_axes
from ort_ops.ops.table import REALS, Form, Kind, Trait, define, input_dtype, step
from ort_ops.symbolic.dims import Dim, Dims
from ort_ops.symbolic.site import Site, Unknown, normal_axis, same_shape

# The types for which stock has kernels.
_SUMMED = REALS | {dtypes.INT32, dtypes.INT64}
_ORDERED = _SUMMED | {dtypes.resolve("int8"), dtypes.resolve("uint8")}
_ACCUMULATED = _SUMMED | {dtypes.resolve("uint32"), dtypes.resolve("uint64")}


def as_rows(t: Algebra, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x`, with `axes` joined into one last axis."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    if list(axes) == [len(kept)]:
        return x
    shape = (*(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes))
    return t.reshape(t.transpose(x, [*kept, *axes]), shape)


def from_rows(t: Algebra, rows: Tensor, axis: int) -> Tensor:
    """Undoes `as_rows` for one axis."""
    last = len(rows.shape) - 1
    return rows if axis == last else t.transpose(rows, [*range(axis), last, *range(axis, last)])


def folded(rows: Term, function: str) -> Term:
    *outer, length = rows.tensor.shape
    if prefer(length == 0):
        return Term(rows.t, rows.t.broadcast(rows.like(fold_identity(function, rows.tensor.dtype)).tensor, (*outer, 1)))
    return rows.reduced(function)


def mean(rows: Term) -> Term:
    length = rows.t.convert(rows.t.size(rows.tensor.shape[-1]), rows.tensor.dtype)
    return folded(rows, "add") / Term(rows.t, length).call("maximum", 1)


def norm(rows: Term, order: int) -> Term:
    return folded(rows.call("absolute"), "add") if order == 1 else folded(rows * rows, "add").call("sqrt")


def _summands(t: Algebra, rows: Tensor) -> Term:
    """As in stock, integers are summed and multiplied as float64, and saturate."""
    return term(t, t.convert(rows, dtypes.FLOAT64) if rows.dtype in dtypes.INTEGERS else rows)


def _comparable(t: Algebra, rows: Tensor) -> Term:
    return term(t, t.convert(rows, dtypes.INT32) if rows.dtype.itemsize == 1 else rows)


def _extreme(t: Algebra, rows: Tensor, function: str) -> Term:
    result = folded(_comparable(t, rows), function)
    # Of no elements, it is the bound of the narrow type.
    return result.call(function, fold_identity(function, rows.dtype)) if rows.dtype.itemsize == 1 else result


def _without(t: Algebra, result: Tensor, shape: Shape, axes: Sequence[int], keepdims: bool) -> Tensor:
    sizes = (1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)
    return t.reshape(result, tuple(sizes))


def _reduced_dims(site: Site, axes: Sequence[int] | None) -> list[Dims]:
    dims = site.dims()
    reduced = {normal_axis(axis, len(dims)) for axis in axes or range(len(dims))}
    keeps = site.attribute("keepdims", 1)
    return [tuple(1 if axis in reduced else dim for axis, dim in enumerate(dims) if keeps or axis not in reduced)]


def _reduce_shapes(site: Site) -> list[Dims]:
    axes = site.numbers(1, "axes")
    return [site.dims()] if not axes and site.attribute("noop_with_empty_axes", 0) else _reduced_dims(site, axes)


def _reduce_node(site: Site, form: Form) -> None:
    given = site.numbers(1, "axes") or (() if site.attribute("noop_with_empty_axes", 0) else range(len(site.dims())))
    axes = given if given == [-1] else sorted({normal_axis(axis, len(site.dims())) for axis in given})
    if not axes or len(axes) < len(given):
        raise Unknown
    del form.operands[1:]
    form.attributes["axes"] = form.folded_axes = axes
    form.take_attributes("axes")
    form.keeps_axes = bool(site.attribute("keepdims", 1))


def _product_contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    if math.prod(shapes[0]) != 1:
        raise Unknown
    exact: Dim = 1
    for factor in site.required(0):
        exact = site.symbols.bounded(exact * factor)
    # CUDA multiplies in float32, and a product that overflows may saturate.
    if isinstance(exact, int) and abs(exact) > 2**24:
        raise Unknown
    return [site.wrapped([exact])]


def _reduction(
    name: str,
    takes: dtypes.Types,
    fold: Callable[[Algebra, Tensor], Term],
    cuda_lacks: DType | None = None,
    **fields: Any,
) -> None:
    def on_cuda(site: Site) -> bool:
        return cuda_lacks is None or input_dtype(site) != cuda_lacks

    @step(
        name,
        Kind.REDUCTION,
        3,
        takes,
        shapes=_reduce_shapes,
        translate=_reduce_node,
        stock_runs_on_cuda=on_cuda,
        **fields,
    )
    def run(
        t: Algebra, x: Tensor, axes: HostValue, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Tensor:
        if not axes.words:
            raise InvalidInput("axes is empty. Name the axes to reduce.")
        along = sorted(distinct_axes(axes, len(x.shape)))
        return _without(t, fold(t, as_rows(t, x, along)).to(x.dtype), x.shape, along, keepdims)


_reduction("ReduceSum", _SUMMED, lambda t, rows: folded(_summands(t, rows), "add"))
_reduction(
    "ReduceProd",
    _SUMMED,
    lambda t, rows: folded(_summands(t, rows), "multiply"),
    dtypes.INT64,
    contents=_product_contents,
)
_reduction("ReduceMean", _SUMMED, lambda t, rows: mean(_summands(t, rows)), dtypes.INT64)
_reduction("ReduceMin", _ORDERED | {dtypes.BOOL}, lambda t, rows: _extreme(t, rows, "minimum"), dtypes.BOOL)
_reduction("ReduceMax", _ORDERED | {dtypes.BOOL}, lambda t, rows: _extreme(t, rows, "maximum"), dtypes.BOOL)
_reduction("ReduceL1", REALS, lambda t, rows: norm(term(t, rows), 1))
_reduction("ReduceL2", REALS, lambda t, rows: norm(term(t, rows), 2))
_reduction("ReduceSumSquare", REALS, lambda t, rows: folded(term(t, rows) * term(t, rows), "add"))
define("ReduceLogSum ReduceLogSumExp", shapes=_reduce_shapes, host_inputs=(1,))


def _position_of_extreme(values: Term, largest: bool, last: bool) -> Term:
    """Each element gets an int64 key of its standing, above bits that settle a tie and tell its position.

    Like stock's loop on the CPU, it keeps a NaN that comes first and passes over any other, except in a vector.
    """
    t, (*outer, length), dtype = values.t, values.tensor.shape, values.tensor.dtype
    position = Term(t, t.iota(length))
    is_number = values.call("equal", values)
    if dtype.itemsize == 4 and assume(length <= 2**32):
        standing = values.call("ordinal") if dtype in REALS else values
        standing = Term(t, (standing if largest else standing.call("bit_not")).to(dtypes.INT64))
        ties, lowest, highest = 2**32, -(2**31), 2**31 - 1
    else:  # The value leaves no room in the key, so a first reduction finds it.
        function = "maximum" if largest else "minimum"
        best = folded(values.where(is_number, fold_identity(function, dtype)), function)
        standing = position.like(0).where(values.call("equal", best), -1)
        ties, lowest, highest = 2**62, -1, 1
    if dtype in REALS:
        of_nan = position.like(highest).where(position.call("equal", 0), lowest if outer or last else highest)
        standing = standing.where(is_number, of_nan)
    key = standing * ties + (position if last else position.like(ties - 1) - position)
    tie = folded(key, "maximum").call("bit_and", ties - 1)
    return tie if last else position.like(ties - 1) - tie


def _arg_node(site: Site, form: Form) -> None:
    form.folded_axes = [-1 if site.is_last_axis(0) else site.axis()]
    form.keeps_axes = bool(site.attribute("keepdims", 1))


def _arg_reduction(name: str, largest: bool) -> None:
    @step(
        name,
        Kind.REDUCTION,
        10,
        _ORDERED,
        shapes=lambda site: _reduced_dims(site, [site.attribute("axis", 0)]),
        translate=_arg_node,
        stock_runs_on_cuda=lambda site: input_dtype(site) in REALS and not site.attribute("select_last_index"),
    )
    def run(t: Algebra, x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
        along = checked_axis(axis, len(x.shape))
        rows = as_rows(t, x, [along])
        if indicator(rows.shape[-1] == 0) * product(rows.shape[:-1]) != 0:
            raise InvalidInput(f"axis {axis} of shape {tuple(x.shape)} is empty, so it has no position to give.")
        found = _position_of_extreme(_comparable(t, rows), largest, select_last_index).tensor
        return _without(t, found, x.shape, [along], keepdims)


_arg_reduction("ArgMax", largest=True)
_arg_reduction("ArgMin", largest=False)


@step("CumSum", Kind.SCAN, 8, _ACCUMULATED, shapes=same_shape, traits=Trait.SLOW_STOCK)
def cumulative_sum(t: Algebra, x: Tensor, axis: HostValue, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return t.scan(term(t, x).tensor, checked_axis(axis.one_int("axis"), len(x.shape)), x.dtype, exclusive, reverse)


def spatial_axes(x: Tensor) -> range:
    if len(x.shape) < 3:
        raise InvalidInput(f"shape {tuple(x.shape)} has no axis after the batch and the channels.")
    return range(2, len(x.shape))


def fold_spatial_axes(site: Site, form: Form) -> None:
    form.folded_axes = range(2, len(site.dims()))
    if not form.folded_axes:
        raise Unknown


def _global_pool_shapes(site: Site) -> list[Dims]:
    if site.attribute("channels_last"):
        raise Unknown
    batch, channels, *sizes = site.dims()
    return [(batch, channels, *[1] * len(sizes))]


define("GlobalLpPool QLinearGlobalAveragePool", shapes=_global_pool_shapes)


@step("GlobalAveragePool", Kind.REDUCTION, 3, REALS, shapes=_global_pool_shapes, translate=fold_spatial_axes)
def global_average_pool(t: Algebra, x: Tensor) -> Tensor:
    axes = spatial_axes(x)
    return _without(t, mean(term(t, as_rows(t, x, axes))).to(x.dtype), x.shape, axes, True)


def finite_below(largest: Term, dtype: DType) -> Tensor:
    """The result of a pool. Stock's start from the lowest finite number, and so never give minus infinity."""
    return (largest.call("maximum", -dtypes.largest(dtype)) if dtype in REALS else largest).to(dtype)


@step(
    "GlobalMaxPool",
    Kind.REDUCTION,
    3,
    REALS,
    shapes=_global_pool_shapes,
    traits=Trait.NEVER_STORED,
    translate=fold_spatial_axes,
)
def global_max_pool(t: Algebra, x: Tensor) -> Tensor:
    axes = spatial_axes(x)
    return _without(t, finite_below(_extreme(t, as_rows(t, x, axes), "maximum"), x.dtype), x.shape, axes, True)
