"""Steps that rearrange elements by position."""

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape, checked_shape
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.formula import Term, number
from ort_ops.ops.table import Form, Kind, Trait, always, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown, same_shape


def _permutation(site: Site) -> list[int]:
    perm = list(site.attribute("perm") or range(len(site.dims()))[::-1])
    if sorted(perm) != list(range(len(site.dims(0, len(perm))))):
        raise Unknown
    return perm


def _transpose_shapes(site: Site) -> list[Dims]:
    perm = _permutation(site)
    return [tuple(site.dims(0, len(perm))[axis] for axis in perm)]


def _keeps_order(site: Site) -> bool:
    return _permutation(site) == sorted(_permutation(site))


def _transpose_node(site: Site, form: Form) -> None:
    order = [axis for axis, size in zip(_permutation(site), _transpose_shapes(site)[0], strict=True) if size != 1]
    if order == sorted(order):
        form.kind = Kind.RESHAPE
    form.moves_last_axis = bool(order) and order[-1] != max(order)
    form.moves_rows = not form.moves_last_axis


@step(
    "Transpose",
    Kind.MOVEMENT,
    2,
    shapes=_transpose_shapes,
    contents=lambda site, shapes: [site.contents(0).transpose(_permutation(site))],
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
    "Expand",
    Kind.POINTWISE,
    1,
    shapes=_expand_shapes,
    contents=lambda site, shapes: [np.broadcast_to(site.contents(0), shapes[0])],
    traits=Trait.BROADCAST | Trait.SLOW_STOCK,
    idle_if_alike=always,
)
def expand(t: Algebra, x: Tensor, shape: HostValue) -> Tensor:
    sizes = HostValue(shape.dtype, (len(shape.words),), shape.words).ints("shape")  # Stock takes any rank.
    return t.broadcast(x, broadcast_shape(x.shape, checked_shape(sizes)))


@step("Trilu", Kind.MOVEMENT, 4, shapes=same_shape, traits=Trait.SLOW_STOCK)
def trilu(t: Algebra, x: Tensor, k: HostValue | None = None, *, upper: bool = True) -> Tensor:
    if len(x.shape) < 2:
        raise InvalidInput(f"Trilu needs a matrix, not shape {tuple(x.shape)}.")
    rows, columns = x.shape[-2:]
    offset = Term(t, t.iota(columns)) - Term(t, t.reshape(t.iota(rows), (rows, 1)))
    diagonal = number(t, 0 if k is None else k.one_int("k"))
    outside = offset < diagonal if upper else offset > diagonal
    return t.map("select", outside.tensor, t.scalar(x.dtype, 0), x)
