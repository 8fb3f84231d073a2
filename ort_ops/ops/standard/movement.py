"""Steps that rearrange elements by position, and those that make a tensor from sizes alone."""

from typing import Literal

import numpy as np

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
from ort_ops.indexmap.sizes import Size, ceiling_divide, maximum, minimum, product, total
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.formula import Term
from ort_ops.ops.table import Form, Kind, Trait, always, input_dtype, step
from ort_ops.symbolic.site import Site, Unknown


def distinct_axes(axes: HostValue, rank: int) -> list[int]:
    resolved = [checked_axis(axis, rank) for axis in axes.ints("axes")]
    if len(set(resolved)) != len(resolved):
        raise InvalidInput(f"axes {axes.words} names an axis twice.")
    return resolved


def _number(t: Algebra, size: Size) -> Term:
    return Term(t, t.size(size))


@step("Identity", Kind.RESHAPE, 0, idle_if_alike=always)
def identity(t: Algebra, x: Tensor) -> Tensor:
    return x


# The cost is that of finding an element behind it.
@step("Reshape", Kind.RESHAPE, 6, idle_if_alike=always)
def reshape(t: Algebra, x: Tensor, shape: HostValue, *, allowzero: bool = False) -> Tensor:
    sizes = list(shape.ints("shape"))
    mismatch = InvalidInput(f"a tensor of shape {tuple(x.shape)} cannot be reshaped to {shape.words}.")
    for axis, size in enumerate(sizes):
        if size == 0 and not allowzero:
            if axis >= len(x.shape):
                raise mismatch
            sizes[axis] = x.shape[axis]
    if -1 in sizes:
        axis = sizes.index(-1)
        others = product(sizes[:axis] + sizes[axis + 1 :])
        if others == 0 and not allowzero:
            # As in stock ORT, the sizes that are not zero decide.
            others, count = (product(size for size in each if size not in (0, -1)) for each in (sizes, x.shape))
        else:
            count = product(x.shape)
        if others <= 0 or count % others:
            raise mismatch
        sizes[axis] = count // others
    if product(checked_shape(sizes)) != product(x.shape):
        raise mismatch
    return t.reshape(x, tuple(sizes))


@step("Flatten", Kind.RESHAPE, 0, idle_if_alike=always)
def flatten(t: Algebra, x: Tensor, *, axis: int = 1) -> Tensor:
    cut = axis if axis == len(x.shape) else checked_axis(axis, len(x.shape))
    return t.reshape(x, (product(x.shape[:cut]), product(x.shape[cut:])))


def _axes_node(site: Site, form: Form) -> None:
    form.take_attributes("axes")


@step("Squeeze", Kind.RESHAPE, 0, idle_if_alike=always, translate=_axes_node)
def squeeze(t: Algebra, x: Tensor, axes: HostValue | None = None) -> Tensor:
    if axes is None or not axes.words:
        return t.reshape(x, tuple(size for size in x.shape if size != 1))
    dropped = {checked_axis(axis, len(x.shape)) for axis in axes.ints("axes")}
    if any(x.shape[axis] != 1 for axis in sorted(dropped)):
        raise InvalidInput(f"axes {axes.words} of shape {tuple(x.shape)} cannot be squeezed: their sizes are not 1.")
    return t.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


@step("Unsqueeze", Kind.RESHAPE, 0, translate=_axes_node)
def unsqueeze(t: Algebra, x: Tensor, axes: HostValue) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes.words))):
        shape.insert(axis, 1)
    return t.reshape(x, checked_shape(shape))


def permutation(site: Site) -> list[int]:
    rank = len(site.dims())
    perm = list(site.attribute("perm", range(rank)[::-1]))
    if sorted(perm) != list(range(rank)):
        raise Unknown
    return perm


def _keeps_order(site: Site) -> bool:
    return permutation(site) == sorted(permutation(site))


def _transpose_node(site: Site, form: Form) -> None:
    order = [axis for axis in permutation(site) if site.dims()[axis] != 1]
    if order == sorted(order):
        form.kind = Kind.RESHAPE
    form.moves_last_axis = bool(order) and order[-1] != max(order)
    form.moves_rows = not form.moves_last_axis


@step("Transpose", Kind.MOVEMENT, 2, traits=Trait.SLOW_STOCK, idle_if_alike=_keeps_order, translate=_transpose_node)
def transpose(t: Algebra, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    axes = list(range(len(x.shape)))
    if perm is not None and sorted(perm) != axes:
        raise InvalidInput(f"perm {perm} is not an order of the axes of shape {tuple(x.shape)}.")
    return t.transpose(x, axes[::-1] if perm is None else perm)


@step("Expand", Kind.POINTWISE, 1, traits=Trait.BROADCAST | Trait.SLOW_STOCK, idle_if_alike=always)
def expand(t: Algebra, x: Tensor, shape: HostValue) -> Tensor:
    return t.broadcast(x, broadcast_shape(x.shape, shape.ints("shape")))


def _goes_forward(site: Site) -> bool:
    return all(stride > 0 for stride in site.numbers(4) or ())


def _slice_node(site: Site, form: Form) -> None:
    form.take_attributes("starts", "ends", "axes")


@step(
    "Slice", Kind.MOVEMENT, 1, traits=Trait.VIEW | Trait.SLOW_STOCK, idle_if_alike=_goes_forward, translate=_slice_node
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
    unbounded = end in (2**31 - 1, 2**63 - 1)
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if stride > 0:
        start, stride = minimum(maximum(start, 0), size), minimum(stride, size + 1)
        end = size if unbounded else minimum(maximum(end, 0), size)
        return start, ceiling_divide(maximum(end - start, 0), stride), stride
    start, stride = minimum(maximum(start, 0), size - 1), maximum(stride, -size - 1)
    end = -1 if unbounded else minimum(maximum(end, -1), size - 1)
    return maximum(start, 0), ceiling_divide(maximum(start - end, 0), -stride), stride


@step("Concat", Kind.JOIN, 3, traits=Trait.SLOW_STOCK, idle_if_alike=lambda site: len(site.inputs) == 1)
def concat(t: Algebra, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    parts = [first, *others]
    common_dtype(parts)
    along = checked_axis(axis, len(first.shape))
    # Stock ORT ignores the other sizes of an empty part.
    filled = [part for part in parts if 0 not in part.shape] or parts
    if any(
        len(part.shape) != len(first.shape) or with_size(part.shape, along, 0) != with_size(filled[0].shape, along, 0)
        for part in filled
    ):
        raise InvalidInput(f"shapes {[tuple(part.shape) for part in parts]} cannot be joined along axis {axis}.")
    checked_shape(with_size(filled[0].shape, along, total(part.shape[along] for part in filled)))
    return t.concat(filled, along)


def _pad_node(site: Site, form: Form) -> None:
    form.take_attributes("pads")
    form.take_attributes("value", dtype=input_dtype(site))


@step("Pad", Kind.MOVEMENT, 5, traits=Trait.SLOW_STOCK, host_inputs=(1, 2, 3), translate=_pad_node)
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
    for axis, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        if before == 0 and after == 0:
            continue
        kept = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
        if kept < 0:
            raise InvalidInput(f"pads {amounts} removes more than the {x.shape[axis]} elements of axis {axis}.")
        x = t.slice(x, axis, -minimum(before, 0), kept)
        x = _grown(t, x, axis, maximum(before, 0), maximum(after, 0), mode, filler)
    return x


def _grown(t: Algebra, x: Tensor, axis: int, before: Size, after: Size, mode: str, filler: Tensor) -> Tensor:
    size = x.shape[axis]
    checked_shape(with_size(x.shape, axis, before + size + after))
    if mode == "constant":
        head, tail = (t.broadcast(filler, with_size(x.shape, axis, amount)) for amount in (before, after))
        return t.concat([head, x, tail], axis)
    if maximum(before, after) > 0 and (size == 0 or (mode == "reflect" and maximum(before, after) >= size)):
        raise InvalidInput(f"axis {axis} has size {size}, too short for {mode} padding of {before} and {after}.")
    position = Term(t, t.iota(before + size + after)) - _number(t, before)
    last = _number(t, size - 1)
    if mode == "edge":
        position = position.clipped(0, last)
    elif mode == "reflect":
        position = last - (last - position.call("absolute")).call("absolute")
    else:
        position = position.call("fmod", _number(t, maximum(size, 1)))
    return t.take(x, position.tensor, axis)


@step("Trilu", Kind.MOVEMENT, 4, traits=Trait.SLOW_STOCK)
def trilu(t: Algebra, x: Tensor, k: HostValue | None = None, *, upper: bool = True) -> Tensor:
    if len(x.shape) < 2:
        raise InvalidInput(f"Trilu needs a matrix, not shape {tuple(x.shape)}.")
    rows, columns = x.shape[-2:]
    offset = Term(t, t.iota(columns)) - Term(t, t.reshape(t.iota(rows), (rows, 1)))
    diagonal = _number(t, 0 if k is None else k.one_int("k"))
    outside = offset < diagonal if upper else offset > diagonal
    return t.map("select", outside.tensor, t.scalar(x.dtype, 0), x)


@step("Range", Kind.SOURCE, 2, dtypes.INTEGERS, traits=Trait.VIEW)
def arange(t: Algebra, start: HostValue, limit: HostValue, delta: HostValue) -> Tensor:
    first, stride = start.one_int("start"), delta.one_int("delta")
    if stride == 0:
        raise InvalidInput("the delta of Range is 0.")
    (count,) = checked_shape([maximum(-((first - limit.one_int("limit")) // stride), 0)])
    return (Term(t, t.iota(count)) * _number(t, stride) + _number(t, first)).to(start.dtype)


def _filler_node(site: Site, form: Form) -> None:
    if "value" in form.attributes:
        form.operands.append(np.array(form.attributes.pop("value").numpy()))


@step("ConstantOfShape", Kind.SOURCE, 0, dtypes.INTEGERS, traits=Trait.BROADCAST, translate=_filler_node)
def constant_of_shape(t: Algebra, shape: HostValue, value: Tensor = None) -> Tensor:
    """ONNX's `value` attribute is the second input here."""
    if value is not None and product(value.shape) != 1:
        raise InvalidInput(f"the value of ConstantOfShape has shape {value.shape}. Give one number.")
    filler = t.scalar(dtypes.FLOAT32, 0) if value is None else t.reshape(value, ())
    return t.broadcast(filler, checked_shape(shape.ints("shape")))
