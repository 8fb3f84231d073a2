"""Slice, whose bounds are clamped as stock clamps them."""

from collections.abc import Sequence

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.indexmap.sizes import Size, ceiling_divide, choose, clamped, maximum, minimum, pinned, prefer
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.reshapes import distinct_axes
from ort_ops.ops.table import Form, Kind, Trait, step
from ort_ops.symbolic.dims import Dim, Dims, Symbols, guess, non_negative
from ort_ops.symbolic.site import Site, Unknown, normal_axis, or_same_rank

# No tensor has an axis this long, so a bound of this size means "to the end".
_ENDLESS = 2**48


def _slice_bounds(site: Site) -> dict[int, tuple[Dim, Dim, int]]:
    """The start, end and step of each sliced axis."""
    starts, ends = site.required(1, "starts"), site.required(2, "ends")
    axes = site.numbers(3, "axes") or range(len(starts))
    steps = site.numbers(4) or [1] * len(starts)
    rank = len(site.dims())
    bounds = {normal_axis(a, rank): (b, c, d) for a, b, c, d in zip(axes, starts, ends, steps, strict=True)}
    if len(bounds) != len(starts) or 0 in steps:
        raise Unknown
    return bounds


def _slice_range(size: int, start: int, end: int, stride: int) -> range:
    """The positions that a Slice reads."""
    first, count, stride = map(pinned, _clamped_range(size, start, end, stride))
    return range(first, first + count * stride, stride)


def _sliced_size(symbols: Symbols, size: Dim, start: Dim, end: Dim, stride: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(_slice_range(size, start, end, stride))

    def position(bound: Dim) -> Dim | None:
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return size if bound > 0 else 0
        if non_negative(bound):
            return symbols.minimum(bound, size)
        return symbols.maximum(size + bound, 0) if non_negative(-1 - bound) else None

    first, last = (position(start), position(end)) if stride > 0 else (None, None)
    if first is None or last is None:
        typical = len(_slice_range(max(guess(size), 0), guess(start), guess(end), stride))
        return symbols.derived("Slice", (size, start, end, stride), typical)
    return symbols.divide(symbols.maximum(last - first, 0) + (stride - 1), stride)


@or_same_rank
def _slice_shapes(site: Site) -> list[Dims]:
    dims = list(site.dims())
    for axis, bounds in _slice_bounds(site).items():
        dims[axis] = _sliced_size(site.symbols, dims[axis], *bounds)
    return [tuple(dims)]


def _slice_contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    array = site.contents(0)
    for axis, (start, end, stride) in _slice_bounds(site).items():
        if not (isinstance(start, int) and isinstance(end, int)):
            raise Unknown
        array = np.take(array, np.array(_slice_range(array.shape[axis], start, end, stride), np.int64), axis)
    return [array]


def _goes_forward(site: Site) -> bool:
    return all(stride > 0 for stride in site.numbers(4) or ())


def _slice_node(site: Site, form: Form) -> None:
    form.take_attributes("starts", "ends", "axes")


@step(
    "Slice",
    Kind.MOVEMENT,
    1,
    shapes=_slice_shapes,
    contents=_slice_contents,
    traits=Trait.VIEW | Trait.SLOW_STOCK,
    idle_if_alike=_goes_forward,
    translate=_slice_node,
)
def strided_slice(
    t: Algebra,
    x: Tensor,
    starts: HostValue,
    ends: HostValue,
    axes: HostValue | None = None,
    steps: HostValue | None = None,
) -> Tensor:
    firsts, lasts = starts.ints("starts"), ends.ints("ends")
    along = distinct_axes(
        HostValue(dtypes.INT64, (), tuple(range(len(firsts)))) if axes is None else axes, len(x.shape)
    )
    strides = (1,) * len(firsts) if steps is None else steps.ints("steps")
    if not len(firsts) == len(lasts) == len(along) == len(strides) or 0 in strides:
        raise InvalidInput("Slice needs as many starts as ends, axes and steps, and no step of 0.")
    for axis, start, end, stride in zip(along, firsts, lasts, strides, strict=True):
        x = t.slice(x, axis, *_clamped_range(x.shape[axis], start, end, stride))
    return x


def _clamped_range(size: Size, start: Size, end: Size, stride: Size) -> tuple[Size, Size, Size]:
    """The first position, the count and the step."""
    # Stock ORT reads the largest int32 or int64 as "to the end", in either direction.
    unbounded = choose(end == 2**31 - 1, 1, choose(end == 2**63 - 1, 1, 0))
    start, end = (bound + choose(bound < 0, size, 0) for bound in (start, end))

    def forwards() -> tuple[Size, Size, Size]:
        first, step = clamped(start, 0, size), clamped(stride, 1, size + 1)
        last = size if prefer(unbounded == 1) else choose(unbounded == 1, size, clamped(end, 0, size))
        return first, ceiling_divide(clamped(last - first, 0), step), step

    def backwards() -> tuple[Size, Size, Size]:
        first, step = clamped(start, 0, size - 1), maximum(minimum(stride, -1), -size - 1)
        last = -1 if prefer(unbounded == 1) else choose(unbounded == 1, -1, clamped(end, -1, size - 1))
        return maximum(first, 0), ceiling_divide(maximum(first - last, 0), -step), step

    if isinstance(direction := choose(stride > 0, 1, 0), int):
        return forwards() if direction else backwards()
    first, count, step = (choose(stride > 0, *pair) for pair in zip(forwards(), backwards(), strict=True))
    return first, count, step
