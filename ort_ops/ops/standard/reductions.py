"""Reductions over any axes. The primitive folds the last axis, so the others are moved there."""

from collections.abc import Callable, Sequence

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import FOLD_IDENTITIES, Algebra, Tensor
from ort_ops.indexmap.sizes import prefer, product
from ort_ops.ops.base import HostValue
from ort_ops.ops.standard.formula import Term, term
from ort_ops.ops.standard.reshapes import distinct_axes
from ort_ops.ops.table import REALS, Form, Kind, define, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown, normal_axis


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
        return Term(rows.t, rows.t.broadcast(rows.like(FOLD_IDENTITIES[function]).tensor, (*outer, 1)))
    return rows.reduced(function)


def mean(rows: Term) -> Term:
    length = rows.t.convert(rows.t.size(rows.tensor.shape[-1]), rows.tensor.dtype)
    return folded(rows, "add") / Term(rows.t, length).call("maximum", 1)


def norm(rows: Term, order: int) -> Term:
    return folded(rows.call("absolute"), "add") if order == 1 else folded(rows * rows, "add").call("sqrt")


def _reduced(t: Algebra, x: Tensor, axes: Sequence[int], keepdims: bool, fold: Callable[[Term], Term]) -> Tensor:
    shape = (1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)
    return t.reshape(fold(term(t, as_rows(t, x, axes))).to(x.dtype), tuple(shape))


def _reduced_dims(site: Site, axes: Sequence[int] | None) -> list[Dims]:
    dims = site.dims()
    reduced = {normal_axis(axis, len(dims)) for axis in axes or range(len(dims))}
    keeps = site.attribute("keepdims", 1)
    return [tuple(1 if axis in reduced else dim for axis, dim in enumerate(dims) if keeps or axis not in reduced)]


def _reduce_shapes(site: Site) -> list[Dims]:
    axes = site.numbers(1, "axes")
    return [site.dims()] if not axes and site.attribute("noop_with_empty_axes", 0) else _reduced_dims(site, axes)


def _reduce_node(site: Site, form: Form) -> None:
    rank = len(site.dims())
    given = site.numbers(1, "axes") or (() if site.attribute("noop_with_empty_axes", 0) else range(rank))
    axes = sorted({normal_axis(axis, rank) for axis in given})
    if not axes or len(axes) < len(given):
        raise Unknown
    del form.operands[1:]
    form.attributes["axes"] = form.folded_axes = axes
    form.take_attributes("axes")
    form.keeps_axes = bool(site.attribute("keepdims", 1))


def _reduction(name: str, fold: Callable[[Term], Term]) -> None:
    @step(name, Kind.REDUCTION, 3, REALS, shapes=_reduce_shapes, translate=_reduce_node)
    def run(
        t: Algebra, x: Tensor, axes: HostValue, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Tensor:
        if not axes.words:
            raise InvalidInput("axes is empty. Name the axes to reduce.")
        return _reduced(t, x, sorted(distinct_axes(axes, len(x.shape))), keepdims, fold)


_reduction("ReduceSum", lambda rows: folded(rows, "add"))
_reduction("ReduceMin", lambda rows: folded(rows, "minimum"))
_reduction("ReduceMax", lambda rows: folded(rows, "maximum"))
_reduction("ReduceMean", mean)
_reduction("ReduceL1", lambda rows: norm(rows, 1))
_reduction("ReduceL2", lambda rows: norm(rows, 2))
_reduction("ReduceSumSquare", lambda rows: folded(rows * rows, "add"))
define("ReduceProd ReduceLogSum ReduceLogSumExp", shapes=_reduce_shapes, host_inputs=(1,))
define("ArgMax ArgMin", shapes=lambda site: _reduced_dims(site, [site.attribute("axis", 0)]))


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


define("GlobalMaxPool GlobalLpPool QLinearGlobalAveragePool", shapes=_global_pool_shapes)


@step("GlobalAveragePool", Kind.REDUCTION, 3, REALS, shapes=_global_pool_shapes, translate=fold_spatial_axes)
def global_average_pool(t: Algebra, x: Tensor) -> Tensor:
    return _reduced(t, x, spatial_axes(x), True, mean)
