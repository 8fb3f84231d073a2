"""Chooses the kernel and the tiles of a matrix product of few rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ort_ops import dtypes
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import NotInRegisters
from ort_ops.indexmap.nodes import BY_ITEM, reachable
from ort_ops.indexmap.scalar import Fold
from ort_ops.indexmap.sizes import pinned
from ort_ops.schedule import many_rows, tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARP, WARPS, Card
from ort_ops.schedule.few_rows import EPILOGUE_LANES, FewRows, rows_in_memory
from ort_ops.schedule.parts import RowLayout, lane_index

_STRIP_BYTES = WARP * VECTOR_BYTES  # Eight columns of a step of tile_products.cuh.


@dataclass(frozen=True)
class Tiling:
    """A `cluster` of blocks of `warps` warps computes `rows` by `columns`, with `depth` steps of weights in flight.

    Unless the kernel `computes_left`, an earlier launch writes the left factor, if that is not in memory already.
    `least_shared_bytes` keeps a second block off a multiprocessor. Blocks that start while other kernels run take
    whatever room comes free first, and would end up in pairs on half of the card.
    """

    product: FewRows
    rows: int
    columns: int
    cluster: int
    warps: int
    depth: int
    computes_left: bool
    least_shared_bytes: int = field(default=0, kw_only=True)

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor has registers for."""
        return 1 if self.least_shared_bytes else 2

    @property
    def splits(self) -> int:
        return self.warps // self.product.members * self.cluster

    @property
    def column_tiles(self) -> list[int]:
        return [-(-columns // self.columns) for columns in self.product.columns]

    @property
    def lanes(self) -> int:
        """The columns that a thread finishes together."""
        share = self.rows * self.columns // self.cluster
        fitting = (n for n in EPILOGUE_LANES if all(columns % n == 0 for columns in self.product.columns))
        return next((n for n in fitting if share > n * self.threads // 2), 1)

    @property
    def items(self) -> int:
        return -(-self._share // self.threads)

    @property
    def pitch(self) -> int:
        return self.columns

    @property
    def region_bytes(self) -> int:
        return 4 * self.rows * self.pitch

    @property
    def spare_bytes(self) -> int:
        """Of shared memory, for the prologue."""
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        inbox = 4 * self.product.members * self.rows * self.columns + VECTOR_BYTES if self.cluster > 1 else 0
        return max(self.warps * self.region_bytes + inbox + self.spare_bytes, self.least_shared_bytes)

    @property
    def _share(self) -> int:
        return self.rows * self.columns // self.lanes // self.cluster


@dataclass(frozen=True)
class RowTiling(Tiling):
    """For row_products.cuh."""

    @property
    def pieces(self) -> int:
        if self.product.transposed:
            return self.columns // 4
        return VECTOR_BYTES // self.product.dtype.itemsize // self.product.width

    @property
    def steps(self) -> int:
        width = self.product.width
        along = 8 * width if self.product.transposed else WARP * self.pieces * width // self.columns
        return -(-self.product.inner // (along * self.splits))

    @property
    def spare_bytes(self) -> int:
        return self.rows * self.product.inner * self.product.dtype.itemsize


@dataclass(frozen=True)
class TensorTiling(Tiling):
    """For tile_products.cuh. A lane has `ahead` steps of the left factor in its registers."""

    ahead: int = 1

    @property
    def steps(self) -> int:
        return -(-self.product.inner * self.product.dtype.itemsize // (4 * VECTOR_BYTES * self.splits))

    @property
    def pitch(self) -> int:
        return self.columns + 4  # The rows that are stored together then lie in different banks.

    @property
    def region_bytes(self) -> int:
        return max(super().region_bytes, self.depth * self.columns // 8 * _STRIP_BYTES)

    @property
    def spare_bytes(self) -> int:
        folds = len({each for tensor in self.product.prologue for each in tensor.reductions})
        return 8 * self.rows * self.warps * folds if self.computes_left else 0


def left_layout(product: FewRows, rows: int, threads: int) -> RowLayout:
    """How a block of row_products.cuh computes the left factor: as many rows at a time as its registers allow."""
    lanes = next(n for n in (8, 4, 2, 1) if n * product.dtype.itemsize <= VECTOR_BYTES and product.inner % n == 0)
    vectors, most_items = product.inner // lanes, tuning.ROW_ELEMENTS[1] // lanes
    sharing = min(max(threads // rows, -(-vectors // most_items)), vectors, threads)
    bits = (sharing - 1).bit_length()
    return RowLayout(product.rows, product.inner, min(-(-vectors >> bits), most_items), lanes, bits)


def tiling_for(card: Card, product: FewRows) -> Tiling | None:
    """None where cuBLASLt or the kernel for many rows is faster."""
    full = VECTOR_BYTES // product.dtype.itemsize
    has_tensor_cores = card.architecture >= 80 and product.width == full and product.inner % full == 0
    is_single = product.dtype == dtypes.FLOAT32
    if product.rows <= (1 if has_tensor_cores and not is_single else tuning.MOST_PLAIN_ROWS):
        return _row_tiling(card, product)
    return _tensor_tiling(card, product) if has_tensor_cores and (product.tf32 or not is_single) else None


def held_layout(product: FewRows, rows: int, threads: int) -> RowLayout | None:
    """`left_layout`, if the prologue has reductions, and the threads of a row can compute them."""
    layout = left_layout(product, rows, threads)
    fits = product.inner <= layout.items * layout.lanes << pinned(layout.thread_bits)
    return layout if fits and _row_folds(product, layout.lanes) else None


def _row_tiling(card: Card, product: FewRows) -> RowTiling | None:
    rows, full = pinned(product.rows), VECTOR_BYTES // product.dtype.itemsize
    layout = left_layout(product, rows, WARPS * WARP)
    computes_left = _row_folds(product, layout.lanes) == set() or bool(held_layout(product, rows, WARPS * WARP))
    if product.transposed:
        widths = [32, 16, 8] if rows <= 4 else [16, 8]
    else:
        widths = [full * lanes for lanes in (16, 8, 4, 2)]
    tilings = [RowTiling(product, rows, columns, 1, WARPS, 1, computes_left) for columns in widths]
    enough, (usual, most) = tuning.PLAIN_BLOCKS * card.multiprocessors, tuning.PLAIN_LOADS
    tiling = next((each for each in tilings if sum(each.column_tiles) >= enough), tilings[-1])
    # The narrowest tile reads single sectors, which is slow for long. Four blocks then share a cache line's width.
    if tiling is tilings[-1] and not product.transposed and tiling.steps > most and card.architecture >= 90:
        tiling = replace(tiling, columns=4 * tiling.columns, cluster=4)
    loads = most if tiling.steps * tiling.pieces <= most and rows <= 2 else usual
    if product.width < full:  # Narrow ones take fewer registers.
        loads *= 4
    tiling = replace(tiling, depth=min(max(loads // tiling.pieces, 1), tiling.steps, most))
    return tiling if tiling.shared_bytes <= card.shared_bytes // 2 else None


def _tensor_tiling(card: Card, product: FewRows) -> TensorTiling | None:
    most_rows = next(count for count in tuning.TENSOR_ROWS if product.rows <= count)
    costs = {each: _cost(card, each, most_rows) for each in _tensor_tilings(card, product, most_rows)}
    tiling = min(costs, key=costs.__getitem__)
    has_short_tiles = (
        card.architecture == 90
        and product.dtype in dtypes.HALVES
        and most_rows > many_rows.PANEL
        and product.members <= 2
        and all(columns % many_rows.LANES == 0 for columns in product.columns)
    )
    if costs[tiling] > (tuning.SHORT_TILES_COST if has_short_tiles else _library_cost(card, product)):
        return None
    is_light = tiling.cluster == tiling.resident == 1 and tiling.steps * tiling.rows <= tuning.HELD_STEPS
    if not is_light or rows_in_memory(product.left):
        return tiling
    if _row_folds(product, VECTOR_BYTES // product.dtype.itemsize) is None:
        return tiling
    holding = replace(tiling, computes_left=True, ahead=tiling.steps)
    return holding if holding.shared_bytes <= card.shared_bytes else tiling


def _tensor_tilings(card: Card, product: FewRows, most_rows: int) -> Iterator[TensorTiling]:
    clusters = (1, 2, 4) if card.architecture >= 90 else (1,)
    for rows, columns, cluster, is_alone in itertools.product((8, 16, 32, 64), (16, 32, 48, 64), clusters, (1, 0)):
        if rows > most_rows or (not is_alone and rows * columns > tuning.SUMS_OF_A_PAIRED_BLOCK):
            continue
        least = is_alone * (card.shared_bytes // 2 + 2048)
        tiling = TensorTiling(product, rows, columns, cluster, WARPS, 1, False, least_shared_bytes=least)
        ring_bytes = min(tuning.RING_BYTES, card.shared_bytes * 3 // 4) // tiling.resident
        depth = min(max(ring_bytes // (WARPS * columns // 8 * _STRIP_BYTES), 2), tiling.steps)
        ahead = min(max(128 // tiling.resident // rows, 2), 8 // tiling.resident, tiling.steps)
        tiling = replace(tiling, depth=depth, ahead=ahead)
        if tiling.shared_bytes * tiling.resident <= card.shared_bytes:
            yield tiling


def _cost(card: Card, tiling: TensorTiling, rows: int) -> float:
    """The bytes that the busiest multiprocessor moves, where those that can come early count half."""
    blocks = -(-rows // tiling.rows) * sum(tiling.column_tiles) * tiling.cluster
    # Clusters of four cannot use every multiprocessor.
    waves = -(-blocks // max(card.multiprocessors * (9 if tiling.cluster == 4 else 10) // 10, 1))
    moved = (tiling.rows + tiling.columns / 2) * 4 * VECTOR_BYTES * tiling.warps * tiling.steps
    moved += 2 * tiling.rows * tiling.columns * tiling.warps + tuning.CLUSTER_COST * (tiling.cluster > 1)
    if tiling.resident > 1:
        return moved * max(waves, 2) * tuning.PAIRED_COST
    if waves > 1:
        return (moved + tuning.WAVE_COST) * waves
    # A short kernel should leave room for the norm before it, or its last blocks start late.
    is_crowded = tiling.depth == tiling.steps and 8 * blocks > 7 * card.multiprocessors
    return moved * (tuning.CROWDED_COST if is_crowded else 1)


def _library_cost(card: Card, product: FewRows) -> float:
    """What cuBLASLt takes, in the units of `_cost`."""
    weight_bytes = product.inner * sum(product.columns) * product.members * product.dtype.itemsize
    return tuning.CALL_COST * len(product.weights) + tuning.LIBRARY_BYTE_COST * weight_bytes / card.multiprocessors


def _row_folds(product: FewRows, lanes: int) -> set[Fold] | None:
    """The reductions of a row of the prologue. None unless each row has its own, over its own elements."""
    column = axis("vector", product.inner // lanes, BY_ITEM) * lanes + lane_index(lanes)
    try:
        rows = [product.read_prologue(axis(name, product.rows), column) for name in ("one", "another")]
    except NotInRegisters:
        return None
    first, second = ({node for node in reachable(values) if isinstance(node, Fold)} for values in rows)
    return None if first & second and product.rows > 1 else first
