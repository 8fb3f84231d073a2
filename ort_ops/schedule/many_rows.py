"""Chooses the products of many rows that many_rows.cuh runs faster than cuBLASLt does, and their tiles."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.indexmap.index import Index, axis
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, make
from ort_ops.indexmap.scalar import Flag, Given, Scalar
from ort_ops.indexmap.sizes import Size, assume, ceiling_divide, minimum, pinned, value_of
from ort_ops.ops.product import Factors, Product
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, Card, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.library_products import Matrices, in_place
from ort_ops.schedule.parts import lane_index

# As in many_rows.cuh.
THREADS = 384
PANEL = 64
TILE_ROWS = 128
ITEMS, LANES = 4, 8
_PANEL_BYTES = 8192
_OTHER_SHARED_BYTES = 1024
_MOST_ROWS, _LONGEST_AXIS = 1 << 24, 1 << 20  # Then positions, and counts of tiles, have 32 bits.
_LIBRARY = 0  # Among the choices of panels.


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
    """A tile has `panels` panels of columns."""

    epilogue: Epilogue
    groups: tuple[Group, ...]
    rights: tuple[Matrices, ...]
    rows: Size
    inner: int
    panels: int
    card: Card

    @property
    def members(self) -> int:
        return len(self.groups[0].members)

    @property
    def row_tiles(self) -> Size:
        return ceiling_divide(self.rows, TILE_ROWS)

    @property
    def column_tiles(self) -> list[int]:
        """Of each group."""
        return [-(-group.columns * self.members // (self.panels * PANEL)) for group in self.groups]

    @property
    def stages(self) -> int:
        room = (self.card.shared_bytes - _OTHER_SHARED_BYTES) // _PANEL_BYTES
        return (room - 2 * self.panels) // (2 + self.panels)

    @property
    def shared_bytes(self) -> int:
        return (self.stages * (2 + self.panels) + 2 * self.panels) * _PANEL_BYTES + _OTHER_SHARED_BYTES


def is_copyable(matrices: Matrices) -> bool:
    """Whether the copy engine can read them where they are."""
    return aligned(VECTOR_BYTES, matrices.address) and aligned(LANES, matrices.leading)


def many_rows(
    chooser: Chooser, op: Product, maps: IndexMaps, factors: Factors, finished: Collection[int]
) -> ManyRows | None:
    """None where the library is the better choice. It would make the outputs of the `finished` products by itself.

    The kernel takes most of a second to compile, so no general plan has it.
    """
    left, card = factors.left, chooser.card
    if chooser.general or card.architecture != 90 or left.dtype not in dtypes.HALVES or len(left.shape) != 2:
        return None
    rows = left.shape[0]
    if not tuning.TENSOR_ROWS[-1] < rows < _MOST_ROWS:
        return None
    inner, *columns = map(pinned, [left.shape[1], *(right.shape[1] for right in factors.rights)])
    rights = tuple(filter(is_copyable, filter(None, map(in_place, factors.rights))))
    if len(rights) < len(columns) or any(size % LANES or size >= _LONGEST_AXIS for size in [inner, *columns]):
        return None
    groups, epilogue = _groups(op.products_read, columns), Epilogue(op, maps, factors)
    if not groups or len({right.transposed for right in rights}) > 1 or not _is_pointwise(epilogue, groups, rows):
        return None
    widths = [panels for panels in tuning.STAGE_NANOSECONDS if panels % len(groups[0].members) == 0]
    tilings = {panels: ManyRows(epilogue, groups, rights, rows, inner, panels, card) for panels in widths}
    costs = {panels: _nanoseconds(tiling) for panels, tiling in tilings.items()}
    costs[_LIBRARY] = _library_nanoseconds(tilings[widths[0]], finished)
    ranked = sorted(costs, key=lambda each: value_of(costs[each]))
    rivals = [each for each in ranked if value_of(costs[each]) <= value_of(costs[ranked[0]]) * tuning.PLAUSIBLE_COST]
    if len(columns) == len(finished) == 1:  # One call has more shapes of tile to choose from, and is seldom slower.
        rivals = [_LIBRARY, ranked[0]]
    else:  # The plan serves all the rows for which its choice is about the best.
        least = functools.reduce(minimum, costs.values())
        assume(costs[ranked[0]] <= least + least // 32)
    return tilings.get(chooser.pick("many_rows.panels", rivals))


def _nanoseconds(tiling: ManyRows) -> Size:
    waves = ceiling_divide(tiling.row_tiles * sum(tiling.column_tiles), tiling.card.multiprocessors)
    tile = (
        -(-tiling.inner // PANEL) * tuning.STAGE_NANOSECONDS[tiling.panels] + tiling.panels * tuning.PANEL_NANOSECONDS
    )
    return waves * tile + tuning.MANY_ROWS_START_NANOSECONDS


def _library_nanoseconds(tiling: ManyRows, finished: Collection[int]) -> Size:
    """Of a call for each product, and a kernel that reads the unfinished ones and writes their outputs."""
    columns = sum(group.columns * len(group.members) for group in tiling.groups)
    moved = sum(g.columns * (len(g.members) + len(g.outputs)) for g in tiling.groups if g.members[0] not in finished)
    sums = tiling.rows * columns * (tiling.inner + tuning.LIBRARY_STORE_TERMS)
    launches = len(tiling.rights) + (moved > 0)
    multiplying = sums // (tuning.LIBRARY_TERMS_A_NANOSECOND * tiling.card.multiprocessors)
    return launches * tuning.LAUNCH_NANOSECONDS + multiplying + tiling.rows * moved // tuning.HALVES_A_NANOSECOND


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
