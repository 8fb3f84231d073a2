"""WhereIndex: the coordinates of the non-zero elements, in row-major order."""

from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.ops.base import Op
from ort_ops.ops.table import Kind, define, meaning_of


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

    def apply(self, t: Algebra, x: Tensor) -> list[Tensor]:
        if self.size is not None:
            checked_shape((self.size, len(x.shape)))
        return t.where_index(t.cast(x, dtypes.BOOL), self.transposed, self.size, self.fill)


define("WhereIndex", Kind.COMPACTION, 4, meaning=meaning_of(WhereIndex))
define("NonZero", Kind.COMPACTION, 4)
