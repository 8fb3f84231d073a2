"""Steps that write updates into a copy of a tensor, at indices held in another."""

from typing import Literal

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, common_dtype
from ort_ops.indexmap.sizes import pinned, product
from ort_ops.ops.standard.formula import Term, number
from ort_ops.ops.standard.gathers import checked_indices
from ort_ops.ops.table import NUMBERS, Form, Kind, Trait, define, input_dtype, step
from ort_ops.symbolic.site import Site, Unknown, same_shape

_Reduction = Literal["none", "add", "mul", "min", "max"]
_FUNCTIONS = {"none": None, "add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
# The GPU has no atomic operation on one byte.
_COMBINED = NUMBERS - {np.dtype(np.int8), np.dtype(np.uint8)}
_TRAITS = Trait.NEVER_STORED | Trait.SLOW_STOCK


def _scatter_node(site: Site, form: Form) -> None:
    if site.attribute("reduction", "none") != "none" and input_dtype(site) not in _COMBINED:
        raise Unknown
    if site.op == "Scatter":
        form.op_type = "ScatterElements"


def _scattered(t: Algebra, x: Tensor, places: Term, updates: Tensor, reduction: str) -> Tensor:
    if common_dtype([x, updates]) not in _COMBINED and reduction != "none":
        raise InvalidInput(f"updates of {x.dtype} cannot be combined in a region.")
    return t.scatter(x, t.broadcast(places.tensor, updates.shape), updates, _FUNCTIONS[reduction])


@step("ScatterElements", Kind.SCATTER, 10, shapes=same_shape, traits=_TRAITS, translate=_scatter_node)
def scatter_elements(
    t: Algebra, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    """As in stock's CUDA kernel, an update whose index is out of range is dropped."""
    rank, along = len(x.shape), checked_axis(axis, len(x.shape))
    fits = len(indices.shape) == rank and tuple(indices.shape) == tuple(updates.shape)
    if not fits or any(indices.shape[other] > x.shape[other] for other in range(rank) if other != along):
        raise _misfit(x, indices, updates)
    given, extent = Term(t, checked_indices(t, indices)), number(t, x.shape[along])
    position = (given + extent).where(given < 0, given)
    places = given.like(0)
    for other, count in enumerate(indices.shape):
        own = Term(t, t.reshape(t.iota(count), (count, *[1] * (rank - 1 - other))))
        places = places * number(t, x.shape[other]) + (position if other == along else own)
    return _scattered(t, x, places.where((position > -1).call("bit_and", position < extent), -1), updates, reduction)


@step("ScatterND", Kind.SCATTER, 10, shapes=same_shape, traits=_TRAITS, translate=_scatter_node)
def scatter_nd(t: Algebra, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Reduction = "none") -> Tensor:
    """As in stock's CUDA kernel, an index that is out of range stands for the nearer end of its axis."""
    if not x.shape or not indices.shape or indices.shape[-1] > len(x.shape):
        raise _misfit(x, indices, updates)
    *outer, width = indices.shape
    indexed, inner = x.shape[: pinned(width)], x.shape[pinned(width) :]
    if len(updates.shape) != len(outer) + len(inner) or tuple(updates.shape) != (*outer, *inner):
        raise _misfit(x, indices, updates)
    row = Term(t, t.scalar(dtypes.INT64, 0))
    for axis, size in enumerate(indexed):
        column = t.slice(checked_indices(t, indices), len(outer), axis, 1)
        given, extent = Term(t, t.reshape(column, (*outer, *[1] * len(inner)))), number(t, size)
        row = row * extent + (given + extent).where(given < 0, given).clipped(0, extent - 1)
    places = row * number(t, product(inner)) + Term(t, t.reshape(t.iota(product(inner)), inner))
    return _scattered(t, x, places, updates, reduction)


def _misfit(x: Tensor, indices: Tensor, updates: Tensor) -> InvalidInput:
    return InvalidInput(
        f"indices of shape {tuple(indices.shape)} and updates of shape {tuple(updates.shape)} do not fit data of shape "
        f"{tuple(x.shape)}."
    )


define("Scatter", Kind.SCATTER, 10, shapes=same_shape, traits=_TRAITS, translate=_scatter_node)
