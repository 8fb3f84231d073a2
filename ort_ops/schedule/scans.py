"""Chooses how running sums are computed: by one launch, or by two if there are too few rows to fill the GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ort_ops.indexmap.index import axis, weighted_sum
from ort_ops.indexmap.lazy import Reader, Scan
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.scalar import Buffer, Scalar
from ort_ops.indexmap.sizes import (
    Size,
    as_extent,
    ceiling_divide,
    is_literal,
    log2_ceiling,
    maximum,
    minimum,
    power_of_two,
    prefer,
    product,
    round_up,
    wish_for_multiple,
)
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARP, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Part, lane_index


@dataclass(frozen=True)
class RunningSums(Part):
    """A scan of `[outer, steps, columns]` vectors, in `pieces` pieces of the middle axis. scan.cuh has the layout."""

    scan: Scan
    buffer: Buffer
    items: int
    lanes: int
    along: bool
    outer: Size
    steps: Size
    columns: Size
    column_bits: Size
    member_bits: Size
    piece_steps: Size
    pieces: Size
    totals: Size = 0
    only_totals: bool = False

    def element(self) -> Scalar:
        """What a thread adds."""
        outer, steps, columns = map(as_extent, (self.outer, self.steps, self.columns))
        axes = [(axis("at.outer", outer), steps * columns), (axis("at.step(i)", steps, BY_ITEM), columns)]
        vector = weighted_sum(axes if self.along else [*axes, (axis("at.column", columns), 1)])
        return Reader().read(self.scan.operand, vector * self.lanes + lane_index(self.lanes), None)


def for_scan(chooser: Chooser, scratch: Callable[[Size], Size], scan: Scan, buffer: Buffer) -> list[list[Part]]:
    """The kernels that write `scan` to `buffer`, once the reductions that it reads are stored."""
    shape = scan.operand.shape
    outer, length, inner = product(shape[: scan.axis]), shape[scan.axis], product(shape[scan.axis + 1 :])
    along = is_literal(inner, 1) or prefer(inner == 1)
    run, widest = length if along else inner, VECTOR_BYTES // buffer.dtype.itemsize
    wish_for_multiple(run, widest)
    lanes = widest if aligned(widest, run) else 1
    steps, columns = (length // lanes, 1) if along else (length, inner // lanes)
    items = chooser.pick("scan.items", tuning.SCAN_ITEMS if lanes > 1 else tuning.SCAN_ITEMS[::-1])

    column_bits = minimum(log2_ceiling(maximum(columns, 1)), log2_ceiling(tuning.SCAN_COLUMNS))
    member_bits = minimum(log2_ceiling(maximum(steps // 2, 1)), log2_ceiling(WARP) - column_bits)
    sweep = items * power_of_two(member_bits)
    threads = outer * round_up(columns, power_of_two(column_bits)) * power_of_two(member_bits)
    wanted = tuning.filling(chooser.card, tuning.ENOUGH_SCAN_THREADS) // maximum(threads, 1)
    # Each piece adds up the totals of those before it, so they may be no more than it has steps.
    wanted = minimum(wanted, power_of_two(log2_ceiling(maximum(steps, 1)) // 2))
    # Pieces cost a launch and a second read, which only several of them make up for.
    is_worth_it = minimum(minimum(wanted // tuning.FEWEST_SCAN_PIECES, steps // (sweep * tuning.UNCUT_SCAN_SWEEPS)), 1)
    piece_steps = round_up(maximum(ceiling_divide(steps, maximum(wanted * is_worth_it, 1)), 1), sweep)
    pieces = ceiling_divide(steps, piece_steps)

    part = RunningSums(
        scan, buffer, items, lanes, along, outer, steps, columns, column_bits, member_bits, piece_steps, pieces
    )
    if prefer(pieces == 1):
        return [[part]]
    part = replace(part, totals=scratch(maximum(outer * pieces * inner * scan.operand.dtype.itemsize, 1)))
    return [[replace(part, only_totals=True)], [part]]
