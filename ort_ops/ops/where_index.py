"""WhereIndex: the coordinates of the non-zero elements, in row-major order."""

import math
from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.ops.base import Op
from ort_ops.ops.table import Form, Kind, Trait, define, has_types, meaning_of
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site

# The share of a mask that is guessed to be set.
_TYPICAL_SPARSITY = 4


@dataclass(frozen=True)
class WhereIndex(Op):
    """Gives `[count, rank]`, or NonZero's `[rank, count]` if `transposed`.

    With `size` it gives exactly that many coordinates, cut off or padded with `fill`, and also the true count.
    """

    transposed: bool = False
    size: int | None = None
    fill: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None and self.size < 0:
            raise InvalidInput(f"size {self.size} is negative. Use 0 or more.")

    @property
    def output_count(self) -> int:
        return 1 if self.size is None else 2

    @property
    def waits(self) -> bool:
        return self.size is None

    def apply(self, t: Algebra, x: Tensor) -> list[Tensor]:
        if self.size is not None:
            checked_shape((self.size, len(x.shape)))
        return t.where_index(t.cast(x, dtypes.BOOL), self.transposed, self.size, self.fill)

    def output_dtype(self, x: DType) -> DType:
        return dtypes.INT64

    def output_shapes(self, site: Site) -> list[Dims]:
        fact = site.inputs[0]
        rank = site.some_size(len(fact.guess or ())) if fact.dims is None else len(fact.dims)
        count = site.some_size(math.prod(fact.guess or ()) // _TYPICAL_SPARSITY) if self.size is None else self.size
        coordinates = (rank, count) if self.transposed else (count, rank)
        return [coordinates] if self.size is None else [coordinates, ()]


def _non_zero_shapes(site: Site) -> list[Dims]:
    ((rank, count),) = WhereIndex(transposed=True).output_shapes(site)
    return [(rank or site.some_size(0), count)]  # For a scalar, ORT and the specification disagree on the first size.


def _translate(site: Site, form: Form) -> None:
    form.op_type, form.attributes = "WhereIndex", {"transposed": 1}


define("WhereIndex", Kind.COMPACTION, 4, meaning=meaning_of(WhereIndex))
define(
    "NonZero",
    Kind.COMPACTION,
    4,
    shapes=_non_zero_shapes,
    translate=_translate,
    traits=Trait.OWN_NODE | Trait.SLOW_STOCK,
    stock_runs_on_cuda=lambda site: has_types(site, "float32", "float16", "int32", "int64", "uint8", "bool"),
    stock_fault=lambda site: "gives a scalar the wrong shape" if site.inputs[0].likely_dims == () else None,
)
