"""Steps that read an image between its pixels: a Resize by any factor, and GridSample.

Places are worked out in float32 by stock's own formulas, since the nearest pixel depends on how they round.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.indexmap.sizes import Shape, Size, indicator, log2_ceiling, maximum, power_of_two, product
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.formula import Term, check_narrow_axes, narrow_number, places_along, term
from ort_ops.ops.table import REALS, Form, Kind, Trait, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""Pixels along each axis that make one."""

_FLOAT32_DIGITS = 24
_TIE = 1e-6  # Stock takes a place so near the middle of two pixels for the middle.


class _Tap(NamedTuple):
    """One of the pixels along an axis. It is read as 0 unless it is `inside`."""

    place: Term
    weight: Term | None = None
    inside: Term | None = None


def _blended(t: Algebra, x: Tensor, shape: Shape, taps: Mapping[int, Sequence[_Tap]]) -> Tensor:
    if indicator(product(x.shape) == 0) * indicator(product(shape) != 0) != 0:
        raise InvalidInput(f"shape {tuple(x.shape)} is empty, so it has no pixel to give shape {tuple(shape)}.")
    parts = []
    for chosen in itertools.product(*taps.values()):
        pixel = t.pick(x, shape, {axis: tap.place.tensor for axis, tap in zip(taps, chosen, strict=True)})
        if conditions := [tap.inside for tap in chosen if tap.inside]:
            inside = functools.reduce(lambda a, b: a.call("bit_and", b), conditions)
            pixel = t.map("select", inside.tensor, pixel, t.scalar(x.dtype, 0))
        if not (weights := [tap.weight for tap in chosen if tap.weight]):
            return pixel
        value = term(t, pixel)
        parts.append(value * Term(t, functools.reduce(Term.__mul__, weights).to(value.tensor.dtype)))
    return functools.reduce(Term.__add__, parts).to(x.dtype)


def _real(number: Term) -> Term:
    return Term(number.t, number.to(dtypes.FLOAT32))


def _within(place: Term, size: Size) -> Term:
    """The nearest pixel to a place that is a whole number."""
    whole = Term(place.t, place.to(dtypes.INT32))
    return whole.call("minimum", narrow_number(place.t, size - 1)).call("maximum", 0)


def _as_float32(number: Size) -> Size:
    """Rounded as a conversion to float32 rounds it."""
    unit = maximum(power_of_two(log2_ceiling(number + 1)) // 2**_FLOAT32_DIGITS, 1)
    return (2 * number + unit - 1 + number // unit % 2) // (2 * unit) * unit


def _scaled(size: Size, scale: float) -> Size:
    """Stock multiplies in float32, and rounds down."""
    numerator, denominator = scale.as_integer_ratio()
    if numerator & (numerator - 1) == 0:
        return size * numerator // denominator
    return _as_float32(_as_float32(size) * numerator) // denominator


def _origins(t: Algebra, places: Term, size: Size, count: Size, scale: float | None, transform: str) -> Term:
    """Where in an axis of `size` pixels each of `count` lies."""
    old, new = (_real(narrow_number(t, each)) for each in (size, count))
    ratio = new / old if scale is None else places.like(scale)

    def unscaled(place: Term) -> Term:
        return place * (1 / scale) if scale and math.log2(scale).is_integer() else place / ratio

    if transform == "asymmetric":
        return unscaled(places)
    if transform == "align_corners":
        return places * (old - 1) / (new - 1).call("maximum", 1)
    centred = unscaled(places + 0.5) - 0.5
    if transform == "half_pixel_symmetric":
        return old * 0.5 * (-(new / (ratio * old)) + 1) + centred
    return centred.where(new > 1, 0) if transform == "pytorch_half_pixel" else centred


def _nearest(origin: Term, rounding: str) -> Term:
    if rounding in ("floor", "ceil"):
        return origin.call(rounding)
    below = origin.call("floor")
    excess = origin - below - 0.5
    return (below + 1).where(excess > _TIE if rounding == "round_prefer_floor" else excess > -_TIE, below)


def _linear_taps(origin: Term, size: Size) -> list[_Tap]:
    origin = origin.call("minimum", _real(narrow_number(origin.t, size - 1))).call("maximum", 0)
    below = origin.call("floor")
    # On the last pixel both taps are that one, and a weight of 0 would turn an infinity into NaN.
    rest = (origin - below).where(below < _real(narrow_number(origin.t, size - 1)), 0.5)
    return [_Tap(_within(below, size), -rest + 1), _Tap(_within(below + 1, size), rest)]


def _cubic_taps(origin: Term, size: Size, a: float, exclude_outside: bool) -> list[_Tap]:
    def near(distance: Term) -> Term:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1

    def far(distance: Term) -> Term:
        return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a

    below = origin.call("floor")
    rest = origin - below
    places, weights = [below + n for n in (-1, 0, 1, 2)], [far(rest + 1), near(rest), near(-rest + 1), far(-rest + 2)]
    if exclude_outside:
        pairs = zip(places, weights, strict=True)
        weights = [weight.where(_real(_within(place, size)).call("equal", place), 0) for place, weight in pairs]
        share = 1 / functools.reduce(Term.__add__, weights)
        weights = [weight * share for weight in weights]
    return [_Tap(_within(place, size), weight) for place, weight in zip(places, weights, strict=True)]


@step("Interpolate", Kind.WINDOW, 16, traits=Trait.NEVER_STORED)
def interpolate(
    t: Algebra,
    x: Tensor,
    target: HostValue,
    *,
    axes: Ints,
    resized: Ints,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"] = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
) -> Tensor:
    """Resize. `target` has a float32 scale or an integer size for each of `axes`. Only `resized` may change."""
    rank, by_scales = len(x.shape), target.dtype == dtypes.FLOAT32
    fits = len(target.words) == len(axes) and set(resized) <= set(axes) <= set(range(rank))
    if not fits or TAPS[mode] ** len(resized) > 16 or (mode != "nearest" and x.dtype not in REALS):
        raise InvalidInput(f"{len(target.words)} sizes along axes {axes} do not suit {x.dtype} of shape {x.shape}.")
    scales = dict(zip(axes, target.array().ravel().tolist(), strict=True)) if by_scales else {}
    if not all(map(is_usual_scale, scales.values())):
        raise InvalidInput(f"the scales {list(scales.values())} are not all of a usual size.")
    given = [_scaled(x.shape[axis], scales[axis]) for axis in axes] if by_scales else target.ints("sizes")
    sizes = dict(zip(axes, given, strict=True))
    if any(sizes[axis] != x.shape[axis] for axis in axes if axis not in resized):
        raise InvalidInput(f"the sizes {tuple(given)} change more of shape {tuple(x.shape)} than axes {resized}.")
    shape = checked_shape([sizes[axis] if axis in resized else size for axis, size in enumerate(x.shape)])
    check_narrow_axes([each[axis] for each in (x.shape, shape) for axis in resized])
    taps = {}
    for axis in resized:
        size, count, scale = x.shape[axis], shape[axis], scales.get(axis)
        places = _real(places_along(t, count, rank - 1 - axis))
        origin = _origins(t, places, size, count, scale, coordinate_transformation_mode)
        if mode == "nearest":
            rounding = nearest_mode if nearest_mode != "simple" else "ceil" if scale and scale < 1 else "floor"
            taps[axis] = [_Tap(_within(_nearest(origin, rounding), size))]
        elif mode == "linear":
            taps[axis] = _linear_taps(origin, size)
        else:
            taps[axis] = _cubic_taps(origin, size, cubic_coeff_a, exclude_outside)
    return _blended(t, x, shape, taps)


def is_usual_scale(scale: float) -> bool:
    """Whether a size times it can be worked out in int64."""
    return 2**-20 < scale < 2**20


def _grid_sample_shapes(site: Site) -> list[Dims]:
    grid = site.dims(1)
    return [(*site.dims(0, len(grid))[:2], *grid[1:-1])]


def _grid_sample_node(site: Site, form: Form) -> None:
    rank = len(site.dims(1)) - 2
    mode = site.attribute("mode", "linear" if site.opset >= 20 and not site.node.domain else "bilinear")
    if rank not in (2, 3) or (
        (mode == "bilinear") == (site.opset >= 20 and not site.node.domain) and mode != "nearest"
    ):
        raise Unknown
    form.attributes["mode"] = mode = mode.removeprefix("bi")
    form.taps = TAPS.get(mode, 1) ** rank
    form.cost += 8 * form.taps


def _reflected(place: Term, low: Term, high: Term) -> Term:
    span, is_low = high - low, place < low
    beyond = (low - place).where(is_low, place - high)
    turns = (beyond / span).call("floor")
    rest = beyond - turns * span
    is_even = (turns * 0.5).call("floor").call("equal", turns * 0.5)
    reflected = (low + rest).where(is_even.call("equal", is_low), high - rest)
    return reflected.where(is_low.call("bit_or", place > high), place).where(span > 0, low)


@step(
    "GridSample",
    Kind.WINDOW,
    30,
    REALS,
    shapes=_grid_sample_shapes,
    types=lambda site: [site.inputs[0].dtype],
    traits=Trait.NEVER_STORED | Trait.CONTRIB | Trait.SLOW_STOCK,
    translate=_grid_sample_node,
)
def grid_sample(
    t: Algebra,
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Tensor:
    rank = len(x.shape) - 2
    fits = rank in (2, 3) and len(grid.shape) == rank + 2 and grid.shape[-1] == rank and grid.shape[0] == x.shape[0]
    if not fits or grid.dtype not in REALS:
        raise InvalidInput(f"a {grid.dtype} grid of shape {tuple(grid.shape)} does not suit shape {tuple(x.shape)}.")
    check_narrow_axes(x.shape[2:])
    points = grid.shape[1:-1]
    taps = {}
    for axis, size in enumerate(x.shape[2:], 2):
        given = term(t, t.reshape(t.slice(grid, rank + 1, rank + 1 - axis, 1), (x.shape[0], 1, *points)))
        length = Term(t, narrow_number(t, size).to(given.tensor.dtype))
        low, high = (length.like(0), length - 1) if align_corners else (length.like(-0.5), length - 0.5)
        place = (given + 1) * 0.5 * high if align_corners else ((given + 1) * length - 1) * 0.5
        place = place.call("rint") if mode == "nearest" else place
        place = place.where(place.call("absolute").call("less_equal", 2.0**62), low)  # As stock treats NaN, too.
        place = _reflected(place, low, high) if padding_mode == "reflection" else place
        if mode == "nearest":
            pairs: list[tuple[Term, Term | None]] = [(place, None)]
        else:
            below = place.call("floor")
            pairs = [(below, -(place - below) + 1), (below + 1, place - below)]
        taps[axis] = [
            _Tap(_within(at, size), weight, (at > -1).call("bit_and", at < length) if padding_mode == "zeros" else None)
            for at, weight in pairs
        ]
    return _blended(t, x, checked_shape((*x.shape[:2], *points)), taps)
