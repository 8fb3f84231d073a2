"""Steps that give the same elements another shape."""

import math
import operator

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, checked_shape
from ort_ops.indexmap.sizes import as_extent, assume_kept, choose, maximum, prefer, product, total
from ort_ops.ops.base import HostValue
from ort_ops.ops.table import Form, Kind, always, step
from ort_ops.symbolic import dims as symbolic
from ort_ops.symbolic.dims import Dim, Dims, guess, never_zero, non_negative
from ort_ops.symbolic.site import Site, Unknown, normal_axis, same_shape


def distinct_axes(axes: HostValue, rank: int) -> list[int]:
    resolved = [checked_axis(axis, rank) for axis in axes.ints("axes")]
    if len(set(resolved)) != len(resolved):
        raise InvalidInput(f"axes {axes.words} names an axis twice.")
    return resolved


@step("Identity", Kind.RESHAPE, 0, shapes=same_shape, idle_if_alike=always)
def identity(t: Algebra, x: Tensor) -> Tensor:
    return x


def _reshape_shapes(site: Site) -> list[Dims]:
    source, target = site.inputs[0].dims, site.required(1, "shape")
    copies_zeros = not site.attribute("allowzero", 0)
    dims: list[Dim] = []
    for axis, size in enumerate(target):
        kept = source[axis] if source is not None and axis < len(source) else None
        if isinstance(size, int):
            if size < -1:
                raise Unknown
            if size == 0 and copies_zeros:
                size = site.some_size(*(site.inputs[0].guess or ())[axis : axis + 1]) if kept is None else kept
        elif not non_negative(size) or (copies_zeros and source is None):
            size = site.some_size(abs(guess(size)))
        elif copies_zeros and kept is not None:
            size = site.symbols.unless_zero(size, kept)
        dims.append(size)
    if dims.count(-1) > 1:
        raise Unknown
    if -1 in dims:
        dims[dims.index(-1)] = _inferred_size(site, [dim for dim in dims if dim != -1])
    is_static = source is not None and all(isinstance(dim, int) for dim in (*source, *dims))
    if is_static and symbolic.product(source or ()) != symbolic.product(dims):
        raise Unknown
    return [tuple(dims)]


def _inferred_size(site: Site, others: list[Dim]) -> Dim:
    """The size that a -1 stands for."""
    source = site.inputs[0].dims
    if source is None or 0 in others:
        return site.some_size(math.prod(site.inputs[0].guess or ()) // max(guess(symbolic.product(others)), 1))
    above, below = list(source), []
    for dim in others:
        if dim in above:
            above.remove(dim)
        else:
            below.append(dim)
    # Beside a zero ORT fails, unless `allowzero` is set. It then leaves out the zeros of both shapes.
    meets_zero = site.attribute("allowzero", 0) and not all(map(never_zero, others))
    count, known = symbolic.product(above), symbolic.product(below)
    exact = symbolic.exact_quotient(count, known)
    if exact is not None and (not meets_zero or all(map(never_zero, [*above, *below]))):
        return exact
    return site.symbols.derived("Inferred", (*source, -1, *others), guess(count) // max(guess(known), 1))


# The cost is that of finding an element behind it.
@step("Reshape", Kind.RESHAPE, 6, shapes=_reshape_shapes, idle_if_alike=always)
def reshape(t: Algebra, x: Tensor, shape: HostValue, *, allowzero: bool = False) -> Tensor:
    sizes = list(shape.ints("shape"))
    mismatch = InvalidInput(f"a tensor of shape {tuple(x.shape)} cannot be reshaped to {shape.words}.")
    if not allowzero:
        if 0 in sizes[len(x.shape) :]:
            raise mismatch
        sizes[: len(x.shape)] = [choose(size == 0, old, size) for size, old in zip(sizes, x.shape, strict=False)]
    assume_kept(tuple(sizes), x.shape)
    inferred = total(choose(size == -1, 1, 0) for size in sizes)
    if not prefer(inferred == 0):
        others = [choose(size == -1, 1, size) for size in sizes]
        if inferred > 1 or any(size < 0 for size in others):
            raise mismatch
        # As in stock ORT, beside a zero the sizes that are not zero decide.
        plain, beside_zero = (
            (product(map(kept, x.shape)), product(map(kept, others))) for kept in (lambda n: n, lambda n: maximum(n, 1))
        )
        quotient, rest = (
            choose(plain[1] == 0, function(*beside_zero), function(plain[0], as_extent(plain[1])))
            for function in (operator.floordiv, operator.mod)
        )
        if inferred * rest != 0:
            raise mismatch
        sizes = [choose(size == -1, quotient, size) for size in sizes]
    if product(checked_shape(sizes)) != product(x.shape):
        raise mismatch
    return t.reshape(x, tuple(sizes))


def _flatten_shapes(site: Site) -> list[Dims]:
    dims, axis = site.inputs[0].likely_dims or (), site.attribute("axis", 1)
    sizes = symbolic.product(dims[:axis]), symbolic.product(dims[axis:])
    return [tuple(map(site.some_size, sizes)) if site.inputs[0].dims is None else sizes]


@step("Flatten", Kind.RESHAPE, 0, shapes=_flatten_shapes, idle_if_alike=always)
def flatten(t: Algebra, x: Tensor, *, axis: int = 1) -> Tensor:
    cut = axis if axis == len(x.shape) else checked_axis(axis, len(x.shape))
    return t.reshape(x, (product(x.shape[:cut]), product(x.shape[cut:])))


def _axes_node(site: Site, form: Form) -> None:
    form.take_attributes("axes")


def _squeeze_shapes(site: Site) -> list[Dims]:
    dims, axes = site.dims(), site.numbers(1, "axes")
    if not axes:  # ORT reads empty axes as none: every axis of size 1 goes.
        if not all(isinstance(dim, int) for dim in dims):
            raise Unknown
        return [tuple(dim for dim in dims if dim != 1)]
    dropped = {normal_axis(axis, len(dims)) for axis in axes}
    if any(isinstance(dims[axis], int) and dims[axis] != 1 for axis in dropped):
        raise Unknown
    return [tuple(dim for axis, dim in enumerate(dims) if axis not in dropped)]


@step("Squeeze", Kind.RESHAPE, 0, shapes=_squeeze_shapes, idle_if_alike=always, translate=_axes_node)
def squeeze(t: Algebra, x: Tensor, axes: HostValue | None = None) -> Tensor:
    if axes is None or not axes.words:
        return t.reshape(x, tuple(size for size in x.shape if size != 1))
    dropped = {checked_axis(axis, len(x.shape)) for axis in axes.ints("axes")}
    if any(x.shape[axis] != 1 for axis in sorted(dropped)):
        raise InvalidInput(f"axes {axes.words} of shape {tuple(x.shape)} cannot be squeezed: their sizes are not 1.")
    return t.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def _unsqueeze_shapes(site: Site) -> list[Dims]:
    dims, axes = list(site.dims()), site.numbers(1, "axes") or []
    added = {normal_axis(axis, len(dims) + len(axes)) for axis in axes}
    if len(added) != len(axes):
        raise Unknown
    for axis in sorted(added):
        dims.insert(axis, 1)
    return [tuple(dims)]


@step("Unsqueeze", Kind.RESHAPE, 0, shapes=_unsqueeze_shapes, translate=_axes_node)
def unsqueeze(t: Algebra, x: Tensor, axes: HostValue) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes.words))):
        shape.insert(axis, 1)
    return t.reshape(x, checked_shape(shape))
