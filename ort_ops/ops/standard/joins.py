"""Steps that put tensors end to end, or a margin around one."""

import functools
from typing import Literal

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, checked_shape, common_dtype, with_size
from ort_ops.indexmap.sizes import (
    Shape,
    Size,
    assume,
    choose,
    indicator,
    is_empty,
    maximum,
    minimum,
    prefer,
    product,
    total,
)
from ort_ops.ops.base import HostValue, zeros
from ort_ops.ops.standard.formula import Term, number
from ort_ops.ops.standard.reshapes import distinct_axes
from ort_ops.ops.table import Form, Kind, Trait, input_dtype, step
from ort_ops.symbolic.dims import Dims, guess, never_zero, replaced
from ort_ops.symbolic.site import Site, Unknown, normal_axis, or_same_rank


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
    contents=lambda site, shapes: [np.concatenate(list(map(site.contents, range(len(site.inputs)))), site.axis())],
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
    position = Term(t, t.iota(before + size + after)) - number(t, before)
    last = number(t, size - 1)
    if mode == "edge":
        position = position.clipped(0, last)
    elif mode == "reflect":
        position = last - (last - position.call("absolute")).call("absolute")
    else:
        position = position.call("fmod", number(t, size))
    return t.take(x, position.tensor, axis)
