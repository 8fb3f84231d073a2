"""Steps that rearrange elements by position."""

import functools
from typing import Literal

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import (
    Algebra,
    Tensor,
    broadcast_shape,
    checked_axis,
    checked_shape,
    common_dtype,
    with_size,
)
from ort_ops.indexmap.sizes import (
    Shape,
    Size,
    assume,
    ceiling_divide,
    choose,
    clamped,
    indicator,
    is_empty,
    maximum,
    minimum,
    pinned,
    prefer,
    product,
    total,
)
from ort_ops.ops.base import HostValue, Ints, zeros
from ort_ops.ops.standard.formula import Term
from ort_ops.ops.standard.reshapes import distinct_axes
from ort_ops.ops.table import Form, Kind, Trait, always, input_dtype, step
from ort_ops.symbolic.dims import Dim, Dims, Symbols, guess, never_zero, non_negative, replaced
from ort_ops.symbolic.site import Site, Unknown, normal_axis, or_same_rank, same_shape

# No tensor has an axis this long, so a bound of this size means "to the end".
_ENDLESS = 2**48


def _number(t: Algebra, size: Size) -> Term:
    return Term(t, t.size(size))


def permutation(site: Site) -> list[int]:
    perm = list(site.attribute("perm") or range(len(site.dims()))[::-1])
    if sorted(perm) != list(range(len(site.dims(0, len(perm))))):
        raise Unknown
    return perm


def _transpose_shapes(site: Site) -> list[Dims]:
    perm = permutation(site)
    return [tuple(site.dims(0, len(perm))[axis] for axis in perm)]


def _keeps_order(site: Site) -> bool:
    return permutation(site) == sorted(permutation(site))


def _transpose_node(site: Site, form: Form) -> None:
    order = [axis for axis, size in zip(permutation(site), _transpose_shapes(site)[0], strict=True) if size != 1]
    if order == sorted(order):
        form.kind = Kind.RESHAPE
    form.moves_last_axis = bool(order) and order[-1] != max(order)
    form.moves_rows = not form.moves_last_axis


@step(
    "Transpose",
    Kind.MOVEMENT,
    2,
    shapes=_transpose_shapes,
    traits=Trait.SLOW_STOCK,
    idle_if_alike=_keeps_order,
    translate=_transpose_node,
)
def transpose(t: Algebra, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    axes = list(range(len(x.shape)))
    if perm is not None and sorted(perm) != axes:
        raise InvalidInput(f"perm {perm} is not an order of the axes of shape {tuple(x.shape)}.")
    return t.transpose(x, axes[::-1] if perm is None else perm)


def _expand_shapes(site: Site) -> list[Dims]:
    return [site.broadcast(site.dims(), tuple(map(site.size, site.required(1))))]


@step(
    "Expand", Kind.POINTWISE, 1, shapes=_expand_shapes, traits=Trait.BROADCAST | Trait.SLOW_STOCK, idle_if_alike=always
)
def expand(t: Algebra, x: Tensor, shape: HostValue) -> Tensor:
    sizes = HostValue(shape.dtype, (len(shape.words),), shape.words).ints("shape")  # Stock takes any rank.
    return t.broadcast(x, broadcast_shape(x.shape, checked_shape(sizes)))


def slice_bounds(site: Site) -> dict[int, tuple[Dim, Dim, int]]:
    """The start, end and step of each sliced axis."""
    starts, ends = site.required(1, "starts"), site.required(2, "ends")
    axes = site.numbers(3, "axes") or range(len(starts))
    steps = site.numbers(4) or [1] * len(starts)
    rank = len(site.dims())
    bounds = {normal_axis(a, rank): (b, c, d) for a, b, c, d in zip(axes, starts, ends, steps, strict=True)}
    if len(bounds) != len(starts) or 0 in steps:
        raise Unknown
    return bounds


def slice_range(size: int, start: int, end: int, stride: int) -> range:
    """The positions that a Slice reads."""
    first, count, stride = map(pinned, _clamped_range(size, start, end, stride))
    return range(first, first + count * stride, stride)


def _sliced_size(symbols: Symbols, size: Dim, start: Dim, end: Dim, stride: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(slice_range(size, start, end, stride))

    def position(bound: Dim) -> Dim | None:
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return size if bound > 0 else 0
        if non_negative(bound):
            return symbols.minimum(bound, size)
        return symbols.maximum(size + bound, 0) if non_negative(-1 - bound) else None

    first, last = (position(start), position(end)) if stride > 0 else (None, None)
    if first is None or last is None:
        typical = len(slice_range(max(guess(size), 0), guess(start), guess(end), stride))
        return symbols.derived("Slice", (size, start, end, stride), typical)
    return symbols.divide(symbols.maximum(last - first, 0) + (stride - 1), stride)


@or_same_rank
def _slice_shapes(site: Site) -> list[Dims]:
    dims = list(site.dims())
    for axis, bounds in slice_bounds(site).items():
        dims[axis] = _sliced_size(site.symbols, dims[axis], *bounds)
    return [tuple(dims)]


def _goes_forward(site: Site) -> bool:
    return all(stride > 0 for stride in site.numbers(4) or ())


def _slice_node(site: Site, form: Form) -> None:
    form.take_attributes("starts", "ends", "axes")


@step(
    "Slice",
    Kind.MOVEMENT,
    1,
    shapes=_slice_shapes,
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


def _concat_shapes(site: Site) -> list[Dims]:
    """ORT takes the other sizes from the first part that has elements, or else from the first part."""
    axis = site.axis()
    parts = [site.dims(position, len(site.dims())) for position in range(len(site.inputs))]
    if any(fact.dims is None for fact in site.inputs):  # An empty part may have any rank.
        raise Unknown
    filled = [dims for dims in parts if all(map(never_zero, dims))]
    candidates = filled[:1] or [parts[0], *(dims for dims in parts[1:] if 0 not in dims)]
    sizes = tuple(dim for dims in candidates for dim in dims)
    dims = tuple(
        column[0] if len(set(column)) == 1 else site.symbols.derived("Joined", (at, *sizes), max(map(guess, column)))
        for at, column in enumerate(zip(*candidates, strict=True))
    )
    return [replaced(dims, axis, functools.reduce(lambda a, b: site.symbols.bounded(a + b), (p[axis] for p in parts)))]


@step(
    "Concat",
    Kind.JOIN,
    3,
    shapes=_concat_shapes,
    traits=Trait.SLOW_STOCK,
    idle_if_alike=lambda site: len(site.inputs) == 1,
)
def concat(t: Algebra, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    parts = [first, *others]
    common_dtype(parts)
    shapes = [part.shape for part in parts]
    # Stock ORT ignores the other sizes of an empty part, and even its rank.
    same_rank = len(set(map(len, shapes))) == 1
    like = first.shape if same_rank else next((shape for shape in shapes if 0 not in shape), first.shape)
    along = checked_axis(axis, len(like))
    if not (same_rank and all(assume(a == b) for shape in shapes for a, b in _across(shape, like, along))):
        parts = _lined_up(t, parts, like, along)
    checked_shape(with_size(parts[0].shape, along, total(part.shape[along] for part in parts)))
    return t.concat(parts, along)


def _across(shape: Shape, like: Shape, along: int) -> list[tuple[Size, Size]]:
    return [pair for axis, pair in enumerate(zip(shape, like, strict=False)) if axis != along]


def _lined_up(t: Algebra, parts: list[Tensor], like: Shape, along: int) -> list[Tensor]:
    """The parts of a Concat, each with the other sizes of the first one that has elements."""
    shapes = [tuple(part.shape) for part in parts]
    filled = [choose(product(shape) == 0, 0, 1) for shape in shapes]
    for shape, flag in zip(shapes[::-1], filled[::-1], strict=True):
        if len(shape) == len(like):
            like = tuple(choose(flag == 0, old, size) for old, size in zip(like, shape, strict=True))
    for shape, flag in zip(shapes, filled, strict=True):
        gaps = [len(shape) - len(like), *(a - b for a, b in _across(shape, like, along))]
        if len(shape) <= along or any(flag * gap != 0 for gap in gaps):
            raise InvalidInput(f"shapes {shapes} cannot be joined along axis {along}.")
    lengths = [flag * shape[along] for shape, flag in zip(shapes, filled, strict=True)]
    # Stock ORT does count an empty part's length, and leaves that much of the end unwritten.
    unwritten = maximum(total(shape[along] for shape in shapes) - total(lengths), 0)
    end = zeros(t, parts[0].dtype, checked_shape(with_size(like, along, unwritten)))
    return [*(t.reshape(x, with_size(like, along, n)) for x, n in zip(parts, lengths, strict=True)), end]


@or_same_rank
def _pad_shapes(site: Site) -> list[Dims]:
    dims, pads = list(site.dims()), site.required(1, "pads")
    axes = [normal_axis(axis, len(dims)) for axis in site.numbers(3) or range(len(dims))]
    if len(set(axes)) < len(axes):
        raise Unknown
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = site.size(dims[axis] + before + after)
    return [tuple(dims)]


def _pad_node(site: Site, form: Form) -> None:
    form.take_attributes("pads")
    form.take_attributes("value", dtype=input_dtype(site))


@step("Pad", Kind.MOVEMENT, 5, shapes=_pad_shapes, traits=Trait.SLOW_STOCK, host_inputs=(1, 2, 3), translate=_pad_node)
def pad(
    t: Algebra,
    x: Tensor,
    pads: HostValue,
    value: Tensor = None,
    axes: HostValue | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    along = range(len(x.shape)) if axes is None else distinct_axes(axes, len(x.shape))
    amounts = pads.ints("pads")
    if len(amounts) != 2 * len(along):
        raise InvalidInput(f"pads {amounts} needs two entries for each of {len(along)} axes.")
    if value is not None and (value.dtype != x.dtype or product(value.shape) != 1):
        raise InvalidInput(f"the value of Pad is {value.dtype} of shape {value.shape}. Give one {x.dtype}.")
    filler = t.scalar(x.dtype, 0) if value is None else t.reshape(value, ())
    margins = list(zip(along, amounts, amounts[len(along) :], strict=False))
    shape = x.shape
    for axis, before, after in margins:
        shape = with_size(shape, axis, before + shape[axis] + after)
    if is_empty(checked_shape(shape)):
        return t.broadcast(filler, shape)
    for axis, before, after in margins:
        if prefer(before == 0) and prefer(after == 0):
            continue
        kept = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
        head, tail = maximum(before, 0), maximum(after, 0)
        needed = 0 if mode == "constant" else 1 + maximum(head, tail) if mode == "reflect" else 1
        if needed != 0 and indicator(product(shape) != 0) * indicator(kept < needed) != 0:
            raise InvalidInput(f"pads {amounts} leaves {kept} of axis {axis}, too little for {mode} padding to repeat.")
        if not prefer(kept >= 0):  # Cropping goes on into the padding.
            kept, head = maximum(kept, 0), minimum(head, shape[axis])
            tail = maximum(shape[axis] - head - kept, 0)
        x = _grown(t, t.slice(x, axis, -minimum(before, 0), kept), axis, head, tail, mode, filler)
    return x


def _grown(t: Algebra, x: Tensor, axis: int, before: Size, after: Size, mode: str, filler: Tensor) -> Tensor:
    size = x.shape[axis]
    checked_shape(with_size(x.shape, axis, before + size + after))
    if mode == "constant":
        head, tail = (t.broadcast(filler, with_size(x.shape, axis, amount)) for amount in (before, after))
        return t.concat([head, x, tail], axis)
    position = Term(t, t.iota(before + size + after)) - _number(t, before)
    last = _number(t, size - 1)
    if mode == "edge":
        position = position.clipped(0, last)
    elif mode == "reflect":
        position = last - (last - position.call("absolute")).call("absolute")
    else:
        position = position.call("fmod", _number(t, size))
    return t.take(x, position.tensor, axis)


@step("Trilu", Kind.MOVEMENT, 4, shapes=same_shape, traits=Trait.SLOW_STOCK)
def trilu(t: Algebra, x: Tensor, k: HostValue | None = None, *, upper: bool = True) -> Tensor:
    if len(x.shape) < 2:
        raise InvalidInput(f"Trilu needs a matrix, not shape {tuple(x.shape)}.")
    rows, columns = x.shape[-2:]
    offset = Term(t, t.iota(columns)) - Term(t, t.reshape(t.iota(rows), (rows, 1)))
    diagonal = _number(t, 0 if k is None else k.one_int("k"))
    outside = offset < diagonal if upper else offset > diagonal
    return t.map("select", outside.tensor, t.scalar(x.dtype, 0), x)
