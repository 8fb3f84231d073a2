"""MaxPool and AveragePool. A window is unrolled, so the layout of the image is whatever its index map makes it."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.indexmap.sizes import Size, indicator, maximum, minimum, prefer
from ort_ops.ops.base import Ints
from ort_ops.ops.standard.formula import Term, check_narrow_axes, narrow_number, places_along, term
from ort_ops.ops.standard.reductions import finite_below
from ort_ops.ops.standard.windows import pool_shapes
from ort_ops.ops.table import REALS, Form, Kind, Trait, step
from ort_ops.symbolic.site import Site, Unknown

MAX_TAPS = 64
"""Of one window. `passes.stages.pools` takes a larger one an axis at a time."""

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_TRAITS = Trait.NEVER_STORED | Trait.SLOW_STOCK
_BYTES = dtypes.Types({dtypes.resolve("int8"), dtypes.resolve("uint8")})
_LONGEST_STEP = 1 << 16


@dataclass(frozen=True)
class _Slide:
    """How the windows lie along one axis of `size` elements, which has padding at its `head` and its `tail`."""

    size: Size
    count: Size
    head: Size
    tail: Size
    taps: int
    stride: int
    dilation: int


@dataclass(frozen=True)
class _Tap:
    """One element of each window along an axis. A condition is None if it always holds."""

    nearest: Term  # The place in the image that is closest to it.
    in_image: Term | None
    in_padded: Term | None


def _slides(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: bool
) -> list[_Slide]:
    rank = len(kernel)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    if len(x.shape) != rank + 2 or not _is_valid(kernel, strides, dilations, pads):
        raise InvalidInput(f"a window of {kernel} with these strides and pads does not suit shape {tuple(x.shape)}.")
    # One pass of a pool that is taken an axis at a time may leave an empty axis, along which the next does not slide.
    slid = [size for size, taps, stride in zip(x.shape[2:], kernel, strides, strict=True) if (taps, stride) != (1, 1)]
    if any(size == 0 for size in (x.shape[1], *slid)):
        raise InvalidInput(f"shape {tuple(x.shape)} is empty, which only the batch may be.")
    check_narrow_axes(x.shape[2:])
    slides = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(x.shape[2:], kernel, strides, dilations, strict=True)):
        head: Size = pads[axis]
        tail: Size = pads[axis + rank]
        if auto_pad.startswith("SAME"):
            padding = maximum(taps - 1 - (size - 1) % stride, 0)
            head = (padding + (auto_pad == "SAME_LOWER")) // 2
            tail = padding - head
        room = size + head + tail - (taps - 1) * dilation - 1
        if ceil_mode:
            count = minimum((room + stride - 1) // stride, (size + head - 1) // stride) + 1
        else:  # Stock rounds toward zero, so an image that is a little too small still has a window.
            count = (room + (stride - 1) * indicator(room < 0)) // stride + 1
        if count < 0:
            raise InvalidInput(f"shape {tuple(x.shape)} is too small for a window of {kernel}.")
        slides.append(_Slide(size, count, head, tail, taps, stride, dilation))
    return slides


def _is_valid(kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> bool:
    return (
        0 < len(kernel) == len(strides) == len(dilations) == len(pads) / 2
        and all(0 < each < _LONGEST_STEP for each in (*kernel, *strides, *dilations))
        and all(0 <= pad < taps for pad, taps in zip(pads, kernel * 2, strict=True))
        and math.prod(kernel) <= MAX_TAPS
    )


def _taps(t: Algebra, slides: Sequence[_Slide], axis: int) -> Iterator[_Tap]:
    slide = slides[axis]
    starts = places_along(t, slide.count, len(slides) - 1 - axis) * slide.stride - narrow_number(t, slide.head)
    last, end = narrow_number(t, slide.size - 1), narrow_number(t, slide.size + slide.tail)
    for offset in range(0, slide.taps * slide.dilation, slide.dilation):
        nearest = place = starts + offset
        furthest = (slide.count - 1) * slide.stride - slide.head + offset
        if not prefer(slide.head <= offset):
            nearest = nearest.call("maximum", 0)
        if offset and not prefer(furthest < slide.size):  # Every window starts before the image ends.
            nearest = nearest.call("minimum", last)
        in_padded = place < end if offset and not prefer(furthest < slide.size + slide.tail) else None
        yield _Tap(nearest, None if nearest is place else nearest.call("equal", place), in_padded)


def _windows(
    t: Algebra, x: Tensor, slides: Sequence[_Slide], taps: list[list[_Tap]]
) -> Iterator[tuple[Tensor, Term | None]]:
    """Each element of the windows, or the nearest in the image, and whether it is in the image."""
    shape = checked_shape((*x.shape[:2], *(slide.count for slide in slides)))
    moving = [axis for axis, slide in enumerate(slides) if slide.taps * slide.stride > 1]  # The others keep vectors.
    for chosen in itertools.product(*taps):
        conditions = [tap.in_image for tap in chosen if tap.in_image]
        inside = functools.reduce(lambda a, b: a.call("bit_and", b), conditions) if conditions else None
        yield t.pick(x, shape, {axis + 2: chosen[axis].nearest.tensor for axis in moving}), inside


def _pool_node(site: Site, form: Form) -> None:
    kernel = tuple(site.attribute("kernel_shape"))
    plain = (1,) * len(kernel)
    strides, dilations = (tuple(site.attribute(name) or plain) for name in ("strides", "dilations"))
    if not _is_valid(kernel, strides, dilations, tuple(site.attribute("pads") or (0,) * 2 * len(kernel))):
        raise Unknown
    # Stock's padding then leaves out the dilation, or may be negative.
    is_odd = dilations != plain or any(stride > taps for stride, taps in zip(strides, kernel, strict=True))
    if len(kernel) > 3 or (site.attribute("auto_pad", "").startswith("SAME") and is_odd):
        raise Unknown
    if site.op == "MaxPool" and dilations != plain:  # Stock has another kernel for it, with other rules for NaN.
        raise Unknown
    form.attributes.pop("storage_order", None)
    form.taps = math.prod(kernel)
    form.cost *= form.taps


@step("MaxPool", Kind.WINDOW, 3, REALS | _BYTES, shapes=pool_shapes, traits=_TRAITS, translate=_pool_node)
def max_pool(
    t: Algebra,
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: bool = False,
) -> Tensor:
    slides = _slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if max(dilations, default=1) > 1:
        raise InvalidInput(f"a region takes no MaxPool with dilations {dilations}.")
    # Without gaps, the place that is nearest to an element of the padding is in the window too.
    taps = [list(_taps(t, slides, axis)) for axis in range(len(slides))]
    values = [term(t, element) for element, _ in _windows(t, x, slides, taps)]
    return finite_below(functools.reduce(lambda a, b: a.call("maximum", b), values), x.dtype)


@step("AveragePool", Kind.WINDOW, 3, REALS, shapes=pool_shapes, traits=_TRAITS, translate=_pool_node)
def average_pool(
    t: Algebra,
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    slides = _slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    taps = [list(_taps(t, slides, axis)) for axis in range(len(slides))]
    values = [
        term(t, each).where(inside, 0) if inside else term(t, each) for each, inside in _windows(t, x, slides, taps)
    ]
    total = functools.reduce(Term.__add__, values)
    count = one = total.like(1)
    for along in taps:
        counted = [tap.in_padded if count_include_pad else tap.in_image for tap in along]
        count = count * functools.reduce(Term.__add__, (one.where(each, 0) if each else one for each in counted))
    return (total * (1 / count.call("maximum", 1))).to(x.dtype)
