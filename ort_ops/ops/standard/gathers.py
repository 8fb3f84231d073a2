"""Steps that pick elements by indices held in another tensor."""

from typing import Literal

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, checked_shape
from ort_ops.indexmap.sizes import is_empty, pinned, product
from ort_ops.ops.base import zeros
from ort_ops.ops.standard.formula import Term, number
from ort_ops.ops.table import Kind, Trait, step
from ort_ops.symbolic.dims import Dims, replaced
from ort_ops.symbolic.site import Site, Unknown


def checked_indices(t: Algebra, indices: Tensor) -> Tensor:
    if indices.dtype not in (dtypes.INT32, dtypes.INT64):
        raise InvalidInput(f"the indices are {indices.dtype}. Use int32 or int64.")
    return t.cast(indices, dtypes.INT64)


def _gather_shapes(site: Site) -> list[Dims]:
    return [replaced(site.dims(), site.axis(), *site.dims(1))]


@step(
    "Gather",
    Kind.GATHER,
    6,
    shapes=_gather_shapes,
    contents=lambda site, shapes: [np.take(site.contents(0), site.constant(1), site.axis())],
    traits=Trait.SLOW_STOCK,
)
def gather(t: Algebra, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    checked_shape((*x.shape[:along], *indices.shape, *x.shape[along + 1 :]))
    return t.take(x, checked_indices(t, indices), along)


@step("GatherElements", Kind.GATHER, 10, shapes=lambda site: [site.dims(1)], traits=Trait.SLOW_STOCK)
def gather_elements(t: Algebra, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = checked_axis(axis, len(x.shape))
    others = [other for other in range(len(x.shape)) if other != along]
    if len(indices.shape) != len(x.shape) or any(indices.shape[other] > x.shape[other] for other in others):
        raise InvalidInput(f"indices of shape {tuple(indices.shape)} do not fit data of shape {tuple(x.shape)}.")
    for other in others:
        x = t.slice(x, other, 0, indices.shape[other])
    return t.take_along(x, checked_indices(t, indices), along)


def _gather_nd_shapes(site: Site) -> list[Dims]:
    *outer, depth = site.dims(1)
    if not isinstance(depth, int):
        raise Unknown
    return [(*outer, *site.dims()[site.attribute("batch_dims", 0) + depth :])]


@step("GatherND", Kind.GATHER, 10, shapes=_gather_nd_shapes, traits=Trait.SLOW_STOCK)
def gather_nd(t: Algebra, x: Tensor, indices: Tensor, *, batch_dims: Literal[0] = 0) -> Tensor:
    if not indices.shape or indices.shape[-1] > len(x.shape):
        raise InvalidInput(f"indices of shape {tuple(indices.shape)} do not fit data of shape {tuple(x.shape)}.")
    *outer, width = indices.shape
    indexed, inner = x.shape[: pinned(width)], x.shape[pinned(width) :]
    shape = checked_shape((*outer, *inner))
    if is_empty(shape):
        return zeros(t, x.dtype, shape)
    if not indexed:
        return t.broadcast(x, shape)
    zero = Term(t, t.scalar(dtypes.INT64, 0))
    row, outside = zero, zero < 0
    for axis, size in enumerate(indexed):
        extent = number(t, size)
        given = Term(t, t.reshape(t.slice(checked_indices(t, indices), len(outer), axis, 1), tuple(outer)))
        position = (given + extent).where(given < 0, given)
        outside = outside.call("bit_or", position < 0).call("bit_or", extent.call("less_equal", position))
        row = row * extent + position
    rows = product(indexed)
    row = number(t, rows).where(outside, row)
    return t.take(t.reshape(x, (rows, *inner)), row.tensor, 0)
