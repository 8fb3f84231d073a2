"""Chooses the kernel and the tiles of a matrix product of few rows."""

import itertools
from dataclasses import dataclass, replace

from ort_ops import dtypes
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import NotInRegisters
from ort_ops.indexmap.nodes import BY_ITEM, reachable
from ort_ops.indexmap.scalar import Fold
from ort_ops.indexmap.sizes import pinned
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARP, WARPS, Card
from ort_ops.schedule.few_rows import FewRows, rows_in_memory
from ort_ops.schedule.parts import RowLayout, lane_index

_STRIP_BYTES = 33 * VECTOR_BYTES  # As in tile_products.cuh.


@dataclass(frozen=True)
class Tiling:
    """A `cluster` of blocks of `warps` warps computes `rows` by `columns`, with `depth` steps of weights in flight.

    Unless the kernel `computes_left`, an earlier launch writes the left factor, if that is not in memory already.
    """

    product: FewRows
    rows: int
    columns: int
    cluster: int
    warps: int
    depth: int
    computes_left: bool

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def resident(self) -> int:
        """Registers are left for a block of the next kernel."""
        return 2 if self.warps <= 8 else 1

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
        fitting = (n for n in (4, 2) if all(columns % n == 0 for columns in self.product.columns))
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
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        inbox = 4 * self.product.members * self.cluster * self._share * self.lanes if self.cluster > 1 else 0
        return self.warps * self.region_bytes + -(-inbox // VECTOR_BYTES) * VECTOR_BYTES + self.spare_bytes

    @property
    def _share(self) -> int:
        return -(-self.rows * self.columns // self.lanes // self.cluster)


@dataclass(frozen=True)
class RowTiling(Tiling):
    """For row_products.cuh. `early` more steps are fetched into the L2 cache before the launch ahead has ended."""

    early: int = 0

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
    return RowLayout(rows, product.inner, min(-(-vectors >> bits), most_items), lanes, bits)


def tiling_for(card: Card, product: FewRows) -> Tiling | None:
    """None where cuBLASLt is faster."""
    full = VECTOR_BYTES // product.dtype.itemsize
    has_tensor_cores = card.architecture >= 80 and product.width == full and product.inner % full == 0
    is_single = product.dtype == dtypes.FLOAT32
    if product.rows <= (
        tuning.ROWS_BEFORE_TENSOR_CORES if has_tensor_cores and not is_single else tuning.MOST_PLAIN_ROWS
    ):
        return _row_tiling(card, product)
    return _tensor_tiling(card, product) if has_tensor_cores and (product.tf32 or not is_single) else None


def _row_tiling(card: Card, product: FewRows) -> RowTiling | None:
    rows, full = pinned(product.rows), VECTOR_BYTES // product.dtype.itemsize
    layout = left_layout(product, rows, WARPS * WARP)
    folds = _row_folds(product, layout.lanes)
    computes_left = folds is not None and (
        not folds or product.inner <= layout.items * layout.lanes << pinned(layout.thread_bits)
    )
    if product.transposed:
        widths = [32, 16, 8] if rows <= 4 else [16, 8]
    else:
        widths = [full * lanes for lanes in (16, 8, 4, 2)]
    tilings = [RowTiling(product, rows, columns, 1, WARPS, 1, computes_left) for columns in widths]
    tiling = next((each for each in tilings if 5 * sum(each.column_tiles) >= 7 * card.multiprocessors), tilings[-1])
    if tiling is tilings[-1] and not product.transposed and tiling.steps > 16 and card.architecture >= 90:
        tiling = replace(tiling, columns=4 * tiling.columns, cluster=4)
    loads = 16 if tiling.steps * tiling.pieces <= 16 and rows <= 2 else 8
    if product.width < full:
        loads *= 4
    tiling = replace(tiling, depth=min(max(loads // tiling.pieces, 1), tiling.steps, 16))
    return tiling if tiling.shared_bytes <= card.shared_bytes // 2 else None


def _tensor_tiling(card: Card, product: FewRows) -> TensorTiling | None:
    octets = next(n for n in (1, 2, 4, 8) if n == 8 or product.rows <= 8 * n)
    row_tiles = {
        8 * n: pinned(-(-product.rows // (8 * n))) if octets == 8 else octets // n for n in (1, 2, 4, 8) if n <= octets
    }
    clusters = (1, 2, 4, 8) if card.architecture >= 90 else (1,)
    best: tuple[float, TensorTiling] | None = None
    for rows, columns, cluster in itertools.product(row_tiles, (16, 32, 48, 64), clusters):
        if rows * columns > 2048:
            continue
        tiling = TensorTiling(product, rows, columns, cluster, WARPS, 1, False)
        depth = min(max(card.shared_bytes // 3 // (WARPS * columns // 8 * _STRIP_BYTES), 2), tiling.steps)
        tiling = replace(tiling, depth=depth, ahead=min(max(96 // rows, 2), tiling.steps, 6))
        waves = -(-row_tiles[rows] * sum(tiling.column_tiles) * cluster // card.multiprocessors)
        cost = waves * ((rows + columns) * 64 * WARPS * tiling.steps + 8 * rows * columns + 30000 * (cluster > 1))
        if tiling.shared_bytes <= card.shared_bytes and (best is None or cost < best[0]):
            best = cost, tiling
    if (
        best is None
        or row_tiles[best[1].rows] * best[1].rows * product.inner * sum(product.columns) * product.members > 1 << 31
    ):
        return None
    tiling = best[1]
    is_small = tiling.cluster == 1 and tiling.steps * tiling.rows <= 64
    if (
        is_small
        and not rows_in_memory(product.left)
        and _row_folds(product, VECTOR_BYTES // product.dtype.itemsize) is not None
    ):
        return replace(tiling, computes_left=True, ahead=tiling.steps)
    return tiling


def _row_folds(product: FewRows, lanes: int) -> set[Fold] | None:
    """The reductions of a row of the prologue. None unless each row has its own, over its own elements."""
    column = axis("vector", product.inner // lanes, BY_ITEM) * lanes + lane_index(lanes)
    try:
        rows = [product.read_prologue(axis(name, product.rows), column) for name in ("one", "another")]
    except NotInRegisters:
        return None
    first, second = ({node for node in reachable(values) if isinstance(node, Fold)} for values in rows)
    return None if first & second and product.rows > 1 else first
