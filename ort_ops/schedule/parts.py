"""The schedules. Each is one part of a kernel, in which a thread has `items` vectors of `lanes` elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ort_ops.indexmap.index import Index, axis, unrolled_axis
from ort_ops.indexmap.lazy import Axes, Band, Hot, Lazy, Reader, Reduction, Row, Scatter, Strided
from ort_ops.indexmap.maps import Compaction
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE
from ort_ops.indexmap.scalar import Buffer, Scalar
from ort_ops.indexmap.sizes import Size


class Part:
    """`codegen.emit` has a writer for each kind."""


@dataclass(frozen=True)
class Target:
    """A tensor, and the memory to write it to."""

    tensor: Lazy
    buffer: Buffer


def read(targets: Sequence[Target], index: Index, when: Scalar | None) -> list[Scalar]:
    reader = Reader()
    return [reader.read(target.tensor, index, when) for target in targets]


def lane_index(lanes: int) -> Index:
    return unrolled_axis("l", lanes, BY_LANE)


@dataclass(frozen=True)
class FarRepeat:
    """The output repeats a large input every `elements`, so blocks that read the same part of it run together."""

    repeats: Size
    elements: Size


@dataclass(frozen=True)
class Vectors(Part):
    """Any tensors of one count, in their order. `tail` adds a block for elements that fill no vector."""

    targets: tuple[Target, ...]
    items: int
    lanes: int
    tail: bool
    repeat: FarRepeat | None


@dataclass(frozen=True)
class Tiles(Part):
    """Any tensors, as `[outer, rows, columns]`. A thread has a tile, and a warp a patch of 2^bits tiles each way."""

    targets: tuple[Target, ...]
    rows: Size
    columns: Size
    items: int
    lanes: int
    row_bits: Size
    column_bits: Size


@dataclass(frozen=True)
class RowLayout:
    """How `rows` rows of `length` elements are dealt out, each to 2^`thread_bits` threads.

    If it is `exact`, their number is compiled in, and only a thread's last item may lie past the row's end.
    """

    rows: Size
    length: Size
    items: int
    lanes: int
    thread_bits: Size
    exact: bool = False

    @property
    def row(self) -> Index:
        return axis("at.row", self.rows)

    @property
    def first_column(self) -> Index:
        return axis("at.vector(i)", self.length // self.lanes, BY_ITEM) * self.lanes

    def read(self, whole: Sequence[Lazy], per_row: Sequence[Lazy] = ()) -> list[Scalar]:
        """A thread's elements of tensors that have whole rows, and of those that have a value for each."""
        row, column = self.row, self.first_column + lane_index(self.lanes)
        reader = Reader(Row(self.length, column))
        values = [reader.read(tensor, row * self.length + column, None) for tensor in whole]
        return values + [reader.read(tensor, row, None) for tensor in per_row]


@dataclass(frozen=True)
class HeldRows(Part):
    """Tensors and the reductions that they need, in one pass over rows that stay in registers."""

    layout: RowLayout
    whole: tuple[Target, ...]
    per_row: tuple[Target, ...]
    stores_together: bool = False  # For an exact layout with at least 16 rows a block.


@dataclass(frozen=True)
class SweptRows(Part):
    """The value of each row, however long."""

    layout: RowLayout
    reduction: Reduction
    buffer: Buffer


@dataclass(frozen=True)
class Columns(Part):
    """`parts` partial results for each row, where neighbouring rows lie together in memory."""

    reduction: Reduction
    buffer: Buffer
    items: int
    lanes: int
    parts: Size


def column_element(reduction: Reduction, lanes: int) -> Scalar:
    """What a thread of `Columns` folds."""
    length = reduction.length
    row = axis("at.vector", reduction.rows // lanes) * lanes + lane_index(lanes)
    column = axis("at.column(i)", length, BY_ITEM)
    return Reader(Row(length, column)).read(reduction.operand, row * length + column, None)


@dataclass(frozen=True)
class Bands(Part):
    """Bands of one matrix, each to its address, `tile_rows` rows at a time and in units of `unit` bytes."""

    bands: tuple[tuple[Band, Size], ...]
    method: Literal["stage", "deal", "splice", "copy"]
    unit: int
    items: int
    tile_rows: Size
    long_table: bool
    padded: bool = True  # Of the stage of dealt bands.


@dataclass(frozen=True)
class Periodic(Part):
    """A strided copy in units of `unit` bytes. `warps` warps take `steps` steps side by side, a `chunk` each.

    The pattern of offsets repeats every `period` units, until a multiple of `stretch`.
    """

    target: Target
    source: Buffer
    axes: Axes
    pattern: str
    unit: int
    items: int
    chunk: int
    period: Size
    stretch: Size
    warps: Size
    steps: Size
    repeat: FarRepeat | None


@dataclass(frozen=True)
class Spliced(Part):
    """A strided copy of long runs at odd offsets."""

    target: Target
    form: Strided
    items: int
    repeat: FarRepeat | None


@dataclass(frozen=True)
class OneHot(Part):
    """A tile is a stretch of the output, or else some columns of 2^`class_bits` classes."""

    target: Target
    hot: Hot
    items: int
    class_bits: Size | None
    near_tiles: int


@dataclass(frozen=True)
class Updates(Part):
    """Those of a scatter, to a buffer that holds its operand."""

    scatter: Scatter
    buffer: Buffer
    items: int


@dataclass(frozen=True)
class RangeCheck(Part):
    """If an index is out of `[0, depth)`, puts 1 and that index into the mailbox."""

    indices: Lazy
    depth: Size
    mailbox: Size
    items: int


@dataclass(frozen=True)
class Compact:
    """The three kernels of a WhereIndex. The last one's blocks take several spans, for about `hits` hits."""

    compaction: Compaction
    items: int
    lanes: int
    hits: int
    enough_blocks: int
