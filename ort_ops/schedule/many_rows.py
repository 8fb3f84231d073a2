"""Finds the matrix products that many_rows.cuh can run, and describes their tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.indexmap.index import Index, axis
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, make
from ort_ops.indexmap.scalar import Flag, Given, Scalar
from ort_ops.indexmap.sizes import Size, ceiling_divide, minimum, pinned
from ort_ops.ops.product import Factors, Product
from ort_ops.schedule.card import VECTOR_BYTES, Card, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.library_products import Matrices, in_place
from ort_ops.schedule.parts import lane_index

# As in many_rows.cuh.
THREADS = 384
PANEL = 64
LANES = 8
_PANEL_BYTES = 8192
_OTHER_SHARED_BYTES = 1024
_MOST_ROWS, _LONGEST_AXIS = 1 << 24, 1 << 20  # Then positions, and counts of tiles, have 32 bits.


class Tile(NamedTuple):
    """A panel of rows for each of the `teams` that multiply, by `panels` of columns. A `cluster` shares one."""

    teams: int
    panels: int
    cluster: int = 1

    @property
    def summed_panels(self) -> int:
        """What its sums fill in shared memory: the results, and the float32 sums that a cluster's other blocks send."""
        return (self.teams + 2 * (self.cluster - 1)) * self.panels

    def __str__(self) -> str:
        return " ".join(map(str, self))


class Group(NamedTuple):
    """Products with the same columns, and the outputs that read them."""

    members: tuple[int, ...]
    outputs: tuple[int, ...]
    columns: int


class _Elsewhere(Exception):
    """An output reads a product at another place than its own."""


class Epilogue:
    """The outputs, as expressions of the `products` that a thread has read from shared memory."""

    def __init__(self, op: Product, maps: IndexMaps, factors: Factors) -> None:
        self._rows = factors.left.shape[0]
        self._index: Index | None = None
        self._members: Sequence[int] = ()
        products = [self._product(place, right) for place, right in enumerate(factors.rights)]
        self.outputs: list[Lazy] = op.finish(maps, factors, products)

    def read(self, group: Group) -> tuple[Index, Scalar, list[Scalar]]:
        """The first index of each item, whether the thread has that item, and the values of the group's outputs."""
        vector, reader = axis("at.vector()", group.columns // LANES), Reader()
        first = axis("at.row(i)", self._rows, BY_ITEM) * group.columns + vector * LANES
        self._index, self._members = first + lane_index(LANES), group.members
        values = [reader.read(self.outputs[place], self._index, None) for place in group.outputs]
        return first, make(Flag, "at.has_row(i)", BY_ITEM), values

    def _product(self, place: int, right: Lazy) -> Lazy:
        def rule(index: Index, when: Scalar | None) -> Scalar:
            if index is not self._index:
                raise _Elsewhere
            return make(Given, right.dtype, f"products[{self._members.index(place)}][i][l]", BY_ITEM | BY_LANE)

        return Lazy(right.dtype, (self._rows, right.shape[1]), rule)


@dataclass(frozen=True)
class ManyRows:
    epilogue: Epilogue
    groups: tuple[Group, ...]
    rights: tuple[Matrices, ...]
    rows: Size
    inner: int
    tile: Tile
    card: Card

    @property
    def members(self) -> int:
        return len(self.groups[0].members)

    @property
    def items(self) -> int:
        """The rows that a thread of the epilogue has at a time."""
        return 2 * self.tile.teams

    @property
    def row_tiles(self) -> Size:
        return ceiling_divide(self.rows, self.tile.teams * PANEL)

    @property
    def column_tiles(self) -> list[int]:
        """Of each group."""
        return [-(-group.columns * self.members // (self.tile.panels * PANEL)) for group in self.groups]

    @property
    def shares(self) -> Size:
        """The tiles, or their parts in clusters."""
        return self.row_tiles * (sum(self.column_tiles) * self.tile.cluster)

    @property
    def blocks(self) -> Size:
        return self.shares if self.tile.teams == 1 else minimum(self.shares, self.card.multiprocessors)

    @property
    def depth(self) -> int:
        """Of a share, along the inner axis."""
        return -(-self.inner // (self.tile.cluster * PANEL)) * PANEL

    @property
    def stage_bytes(self) -> int:
        return (self.tile.teams + self.tile.panels) * _PANEL_BYTES

    @property
    def stages(self) -> int:
        return (self.card.shared_bytes - self._other_bytes) // self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self._other_bytes

    @property
    def _other_bytes(self) -> int:
        return self.tile.summed_panels * _PANEL_BYTES + _OTHER_SHARED_BYTES


def is_copyable(matrices: Matrices) -> bool:
    """Whether the copy engine can read them where they are."""
    return aligned(VECTOR_BYTES, matrices.address) and aligned(LANES, matrices.leading)


def many_rows(chooser: Chooser, op: Product, maps: IndexMaps, factors: Factors) -> ManyRows | None:
    """The product in the largest tiles, if the kernel can run it.

    The kernel takes most of a second to compile, so no general plan has it.
    """
    left, card = factors.left, chooser.card
    if chooser.general or card.architecture != 90 or left.dtype not in dtypes.HALVES or len(left.shape) != 2:
        return None
    rows = left.shape[0]
    if not PANEL < rows < _MOST_ROWS:
        return None
    inner, *columns = map(pinned, [left.shape[1], *(right.shape[1] for right in factors.rights)])
    rights = tuple(filter(is_copyable, filter(None, map(in_place, factors.rights))))
    if len(rights) < len(columns) or any(size % LANES or size >= _LONGEST_AXIS for size in [inner, *columns]):
        return None
    groups, epilogue = _groups(op.products_read, columns), Epilogue(op, maps, factors)
    if not groups or len({right.transposed for right in rights}) > 1 or not _is_pointwise(epilogue, groups, rows):
        return None
    return ManyRows(epilogue, groups, rights, rows, inner, Tile(2, 4), card)


def _groups(reads: Sequence[set[int]], columns: Sequence[int]) -> tuple[Group, ...]:
    """There are none unless all have one member, or all have two."""
    joined = sorted({tuple(sorted(read)) for read in reads if read})
    places = sorted(place for members in joined for place in members)
    if places != list(range(len(columns))) or {len(members) for members in joined} not in ({1}, {2}):
        return ()
    if any(columns[members[0]] != columns[members[-1]] for members in joined):
        return ()
    return tuple(
        Group(members, tuple(n for n, read in enumerate(reads) if read == set(members)), columns[members[0]])
        for members in joined
    )


def _is_pointwise(epilogue: Epilogue, groups: Sequence[Group], rows: Size) -> bool:
    for group in groups:
        outputs = [epilogue.outputs[place] for place in group.outputs]
        if any(output.reductions or output.count != rows * group.columns for output in outputs):
            return False
        try:
            epilogue.read(group)
        except _Elsewhere:
            return False
    return True
