"""Tile: repeats a whole tensor along each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.indexmap.sizes import Shape, is_empty
from ort_ops.ops.base import HostValue, Ints, Op, zeros
from ort_ops.ops.table import REALS, Form, Kind, Trait, always, define, input_dtype, meaning_of
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown, or_same_rank


@dataclass(frozen=True)
class Tile(Op):
    """The shorter of shape and repeats is padded with leading ones, unless `exact_rank` forbids it, as ONNX does."""

    repeats: Ints | None = None
    allow_zero: bool = False
    exact_rank: bool = False

    host_inputs = (1,)
    max_inputs = 2

    def apply(self, t: Algebra, x: Tensor, repeats: HostValue | None = None) -> list[Tensor]:
        counts = self._checked_repeats(len(x.shape), repeats)
        rank = max(len(x.shape), len(counts))
        pairs = list(zip(_padded(counts, rank), _padded(x.shape, rank), strict=True))
        shape = checked_shape([count * size for count, size in pairs])
        if is_empty(shape):
            return [zeros(t, x.dtype, shape)]
        # Each axis becomes two, of which the outer one is broadcast.
        single = t.reshape(x, tuple(extent for _, size in pairs for extent in (1, size)))
        repeated = t.broadcast(single, tuple(extent for pair in pairs for extent in pair))
        return [t.reshape(repeated, shape)]

    def output_shapes(self, site: Site) -> list[Dims]:
        dims, counts = site.dims(), site.required(1) if site.has(1) else self.repeats
        if counts is None:
            raise Unknown
        rank = len(dims) if self.exact_rank else max(len(dims), len(counts))
        pairs = zip(_padded(dims, rank), counts if self.exact_rank else _padded(counts, rank), strict=True)
        return [tuple(dim * site.size(count) for dim, count in pairs)]

    def _checked_repeats(self, rank: int, given: HostValue | None) -> Shape:
        counts = self.repeats if given is None else given.ints("repeats")
        if counts is None:
            raise InvalidInput("repeats is missing. Give it as an attribute or as the second input.")
        if self.exact_rank and len(counts) != rank:
            raise InvalidInput(
                f"repeats {counts} has length {len(counts)}, but the input has rank {rank}. Give one repeat for "
                "each axis; for a paddle2onnx export, rewrite with the repair option."
            )
        if any(count < 0 for count in counts):
            raise InvalidInput(f"repeats {counts} has a negative repeat. Use {int(not self.allow_zero)} or more.")
        if not self.allow_zero and 0 in counts:
            raise InvalidInput(f"repeats {counts} has a zero repeat. Use 1 or more, or set allow_zero.")
        return counts


def _padded(sizes: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(sizes)) + tuple(sizes)


def _translate(site: Site, form: Form) -> None:
    form.attributes = {"allow_zero": 1, "exact_rank": 1}


define(
    "Tile",
    Kind.MOVEMENT,
    2,
    meaning=meaning_of(Tile),
    shapes=or_same_rank(Tile(exact_rank=True).output_shapes),
    contents=lambda site, shapes: [np.tile(site.contents(0), site.constant(1))],
    translate=_translate,
    traits=Trait.OWN_NODE | Trait.BROADCAST | Trait.SLOW_STOCK,
    idle_if_alike=always,
    stock_runs_on_cuda=lambda site: input_dtype(site) in REALS | {dtypes.INT32, dtypes.INT64},
)
