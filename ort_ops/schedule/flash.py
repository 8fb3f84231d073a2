"""Chooses how attention that stores no scores is dealt out to blocks and warps."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.index import Index, axis, unrolled_axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.nodes import BY_LANE, reachable
from ort_ops.indexmap.sizes import (
    Size,
    as_extent,
    ceiling_divide,
    indicator,
    is_free,
    maximum,
    minimum,
    pinned,
    prefer,
    product,
    round_up,
    typically,
)
from ort_ops.ops.attention import Problem
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARP, Card
from ort_ops.schedule.choices import Chooser

STRIP = 16  # As in heads.cuh.
LARGEST_SIZE = 256
_PANEL_BYTES = 128
_GROUP_WARPS = 4
_FEW_KEYS = 64  # They leave half of eight warps idle.


def covers(architecture: int, tf32: bool, dtype: DType, size: int, value_size: int) -> bool:
    """Whether there is a kernel for heads of these sizes."""
    has_products = dtype in dtypes.HALVES or (tf32 and dtype == dtypes.FLOAT32)
    return architecture >= 80 and has_products and all(0 < each <= LARGEST_SIZE for each in (size, value_size))


@dataclass(frozen=True)
class Heads:
    """The sizes of a call. Each of `heads` heads of keys serves `group` heads of queries."""

    dtype: DType
    outer: Size
    heads: Size
    group: int
    queries: Size
    keys: Size
    size: int
    value_size: int

    @classmethod
    def of(cls, problem: Problem) -> "Heads":
        *batch, queries, size = problem.queries.shape
        keys, value_size = problem.values.shape[-2:]
        heads = batch.pop() if batch else 1
        alone = cls(problem.queries.dtype, product(batch), heads, 1, queries, keys, pinned(size), pinned(value_size))
        if is_free(heads):
            return alone
        count = pinned(heads)
        groups = [group for group in range(min(count, tuning.LARGEST_GROUP), 1, -1) if count % group == 0]
        grouped = (dataclasses.replace(alone, heads=count // group, group=group) for group in groups)
        return next((each for each in grouped if each._shares(problem.keys) and each._shares(problem.values)), alone)

    @property
    def units(self) -> Size:
        return self.outer * self.heads

    @property
    def rows(self) -> Size:
        return self.queries * self.group

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    def flat(self, unit: str, member: Index, row: Index, rows: Size, column: Index, columns: Size) -> Index:
        """An index of `[*batch, rows, columns]`. `unit` is the C text of a `Row`."""
        outer, head = coordinate(f"{unit}.outer", self.outer), coordinate(f"{unit}.head", self.heads)
        matrix = weighted_sum([(outer, self.heads * self.group), (head, self.group), (member, 1)])
        return weighted_sum([(matrix, rows * columns), (row, columns), (column, 1)])

    def _shares(self, tensor: Lazy) -> bool:
        member, size = axis("member", self.group), tensor.shape[-1]
        index = self.flat("at", member, coordinate("key", self.keys), self.keys, axis("column", size), size)
        return member.terms[0][0] not in reachable([Reader().read(tensor, index, None)])


def coordinate(text: str, extent: Size, variation: int = 0) -> Index:
    return weighted_sum([]) if prefer(extent == 1) else axis(text, as_extent(extent), variation)


def chunk_columns(size: int, lanes: int) -> tuple[Index, Index]:
    """The first column of a thread's 16 bytes, and its lanes."""
    return coordinate("chunk", -(-size // lanes)) * lanes, unrolled_axis("l", lanes, BY_LANE)


@dataclass(frozen=True)
class Tiling:
    """A block has `row_warps` strips of rows, with `key_warps` warps for each, which have `keys` keys of a tile.

    `in_groups`, it uses Hopper's products. It `holds` the queries in registers, and `resident` blocks run together.
    """

    row_warps: int
    key_warps: int
    keys: int
    stages: int
    in_groups: int
    holds: int
    resident: int
    cluster: int = 1

    @classmethod
    def parse(cls, text: str) -> "Tiling":
        return cls(*map(int, text.split()))

    def __str__(self) -> str:
        return " ".join(str(int(each)) for each in dataclasses.astuple(self))

    @property
    def threads(self) -> int:
        return self.row_warps * self.key_warps * WARP

    @property
    def rows(self) -> int:
        return self.row_warps * STRIP

    @property
    def tile(self) -> int:
        return self.key_warps * self.keys

    def width(self, heads: Heads) -> int:
        """The columns of values that are computed."""
        width = pinned(round_up(heads.value_size, 16))
        return width + 16 if self.in_groups and width % 64 == 48 else width

    def shared_bytes(self, heads: Heads, tiles: Size = 1 << 30) -> Size:
        """For a block that goes through so many tiles."""
        width = self.width(heads)
        key, value = (pinned(round_up(each * heads.dtype.itemsize, _PANEL_BYTES)) for each in (heads.size, width))
        result = value if self.key_warps == 1 else self.key_warps * partial_bytes(width)
        return maximum(self.rows * key + minimum(self.stages, tiles) * self.tile * (key + value), self.rows * result)

    def inbox_bytes(self, heads: Heads, rows: Size) -> Size:
        """What the first block of a cluster needs besides."""
        return 16 + self.cluster * rows * partial_bytes(self.width(heads)) if self.cluster > 1 else 0


def partial_bytes(width: int) -> int:
    """As `PARTIAL` in heads.cuh."""
    return 4 * (width + 4)


def has_few_rows(chooser: Chooser, heads: Heads) -> bool:
    return not chooser.rare and prefer(heads.rows <= tuning.FEW_ATTENTION_ROWS)


def tiling_for(chooser: Chooser, heads: Heads, is_scaled_product: bool) -> Tiling:
    """`is_scaled_product`: the scores have no mask, and nothing but a factor."""
    wanted = (
        _for_few_rows(chooser, heads)
        if has_few_rows(chooser, heads)
        else _for_many_rows(chooser, heads, is_scaled_product)
    )
    return Tiling.parse(chooser.pick("flash.tiling", [str(_fitted(each, heads, chooser.card)) for each in wanted]))


def _for_few_rows(chooser: Chooser, heads: Heads) -> Iterator[Tiling]:
    card, row_warps = chooser.card, 1 if prefer(heads.rows <= STRIP) else 2
    if prefer(heads.units >= 2 * card.multiprocessors) and prefer(heads.keys <= _FEW_KEYS):
        yield Tiling(row_warps, 2, 16, 2, False, False, 8 // row_warps if heads.value_size <= 128 else 1)
        return
    cluster = next((size for size in (8, 4, 2) if typically(heads.units * size <= 2 * card.multiprocessors)), 1)
    fills = chooser.general or heads.units * 2 * cluster > card.multiprocessors or heads.keys <= tuning.CLUSTERED_KEYS
    yield Tiling(row_warps, 8 // row_warps, 16, 3, False, False, 2, cluster if card.architecture >= 90 and fills else 1)


def _for_many_rows(chooser: Chooser, heads: Heads, is_scaled_product: bool) -> Iterator[Tiling]:
    in_groups = chooser.card.architecture == 90 and heads.dtype in dtypes.HALVES
    widest = max(heads.size, heads.value_size) * heads.dtype.itemsize
    strips = heads.units * ceiling_divide(heads.rows, STRIP)
    if chooser.rare:
        yield Tiling(4, 1, 32, 2, in_groups, False, 1)
    elif prefer(strips <= chooser.card.multiprocessors) and prefer(heads.keys <= tuning.SHORT_KEYS):
        yield Tiling(1, 4 if heads.keys <= _FEW_KEYS else 8, 16, 2, False, False, 1)
    elif in_groups and widest <= 128:
        is_long = typically(heads.keys > tuning.EVEN_KEYS)
        fills = chooser.general or strips >= 8 * chooser.card.multiprocessors
        # Blocks with few keys spend much of their time waiting for the first, so more of them run together.
        large, small = Tiling(8, 1, 128, 2, True, False, 2), Tiling(4, 1, 64, 2, True, is_long, 4 if is_long else 5)
        yield from (large, small) if is_scaled_product and is_long and typically(fills) else (small, large)
    else:
        resident = 2 if widest <= 256 and heads.dtype in dtypes.HALVES else 1
        yield from (Tiling(warps, 1, 64, 2, in_groups, widest <= 128, resident * 8 // warps) for warps in (8, 4))


def _fitted(tiling: Tiling, heads: Heads, card: Card) -> Tiling:
    """The nearest one that the card has the shared memory for."""
    while tiling.shared_bytes(heads) + tiling.inbox_bytes(heads, tiling.rows) > card.shared_bytes:
        if tiling.stages > 2:
            smaller = {"stages": 2}
        elif tiling.cluster > 1 and tiling.key_warps <= 2:
            smaller = {"cluster": tiling.cluster // 2}
        elif tiling.keys > 32 or (tiling.keys > 16 and tiling.row_warps <= _GROUP_WARPS):
            smaller = {"keys": tiling.keys // 32 * 16}
        elif tiling.key_warps > 1:
            smaller = {"key_warps": tiling.key_warps // 2}
        else:
            smaller = {"row_warps": tiling.row_warps // 2}
        tiling = dataclasses.replace(tiling, **smaller)
    return dataclasses.replace(
        tiling, resident=min(tiling.resident, card.shared_bytes // pinned(tiling.shared_bytes(heads)))
    )


def tiles_a_share(chooser: Chooser, heads: Heads, tiling: Tiling) -> Size | None:
    """How many tiles of keys a block takes, if that may be fewer than all: so many that the blocks fill the card."""
    blocks = maximum(heads.units * ceiling_divide(heads.rows, tiling.rows), 1)
    most_shares = minimum(chooser.card.multiprocessors * tiling.resident // blocks, tuning.MOST_KEY_SHARES)
    if tiling.cluster > 1 or prefer(most_shares <= 1) or prefer(heads.keys <= _FEW_KEYS):
        return None
    if not has_few_rows(chooser, heads) and (chooser.general or heads.keys <= tuning.UNSHARED_KEYS):
        return None
    tiles = ceiling_divide(heads.keys, tiling.tile)
    # Free of guards, so that a cache that grows keeps its plan.
    whole = maximum(minimum(tuning.UNSHARED_KEYS + 1 - heads.keys, 1), 0)
    return maximum(maximum(ceiling_divide(tiles, maximum(most_shares, 1)), whole * tiles), 1)


def takes_short_cuts(chooser: Chooser, heads: Heads, tiling: Tiling) -> bool:
    """They double the code, and gain nothing where the keys' bytes or latency take the time."""
    return not chooser.rare and tiling.key_warps == 1 and not has_few_rows(chooser, heads)


def exact_columns(chooser: Chooser, heads: Heads, tiling: Tiling) -> int:
    """How many scores of a row are computed step by step in one round of a loop. More take registers, and compiling."""
    return 16 if chooser.general else min(tiling.keys, 64 if tiling.keys + tiling.width(heads) <= 128 else 32)


def surveys(chooser: Chooser, heads: Heads, tiling: Tiling) -> Size:
    """1 if looking at the mask first pays for its launch, and else 0."""
    if not takes_short_cuts(chooser, heads, tiling):
        return 0
    return indicator(heads.units * heads.rows * heads.keys >= tuning.WORTH_A_SURVEY)


def units_a_section(heads: Heads, is_uneven: bool) -> Size:
    if not is_uneven:
        return 1
    unit_bytes = maximum(heads.keys * (heads.size + heads.value_size) * heads.dtype.itemsize, 1)
    units = maximum(heads.units, 1)
    most = tuning.SECTION_BYTES // unit_bytes * indicator(heads.keys > tuning.EVEN_KEYS)
    return ceiling_divide(units, ceiling_divide(units, maximum(most, 1)))
