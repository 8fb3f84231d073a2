"""Chooses how each reduction is computed: in registers with what reads it, or through memory by kernels of its own."""

from collections.abc import Callable, Sequence

from ort_ops.indexmap.algebra import fold_identity
from ort_ops.indexmap.lazy import Lazy, NotInRegisters, Reduction
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.scalar import Buffer, Load
from ort_ops.indexmap.sizes import (
    Size,
    assume,
    ceiling_divide,
    is_free,
    log2_ceiling,
    maximum,
    minimum,
    pinned,
    power_of_two,
    prefer,
    typically,
    value_of,
    wish_for_multiple,
)
from ort_ops.ops.base import constant
from ort_ops.schedule import tuning
from ort_ops.schedule.card import SECTOR_BYTES, THREADS, VECTOR_BYTES, WARP, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Columns, HeldRows, Part, RowLayout, SweptRows, Target, column_element
from ort_ops.schedule.pointwise import is_vectorised, large_loads, largest, widest_lanes


class Reductions:
    """`stores` are the parts that write reductions to scratch memory. Each is a kernel, and they run in order."""

    def __init__(self, chooser: Chooser, scratch: Callable[[Size], Size]) -> None:
        self._chooser, self._scratch = chooser, scratch
        self.stores: list[Part] = []

    def hold(self, targets: list[Target]) -> tuple[list[Part], list[Target]]:
        """The parts that compute targets with their reductions, and the other targets, which any schedule can write."""
        parts: list[Part] = []
        for reduction in dict.fromkeys(each for target in targets for each in _pending(target.tensor)):
            self._store_in_parts(reduction)
        while pending := [(target, reduction) for target in targets for reduction in _pending(target.tensor)]:
            # The largest goes first, since a value for each row can join the rows themselves.
            first, reduction = largest(pending, lambda pair: pair[0].buffer.count)
            ordered = [first, *(target for target in targets if target is not first)]
            try:
                part = self._held_rows(ordered, reduction)
            except NotInRegisters:
                self.store(first.tensor)
            else:
                parts.append(part)
                targets = [target for target in ordered if target not in part.whole + part.per_row]
        return parts, targets

    def store(self, tensor: Lazy) -> None:
        """Writes out each reduction that `tensor` depends on, after which any schedule can read it."""
        for reduction in _pending(tensor):
            self._store_in_parts(reduction)
            if reduction.stored is None:
                reduction.stored = self._swept(reduction)

    def _store_in_parts(self, reduction: Reduction) -> None:
        """Where a block for each row would be slow, or a row may be empty, stores by way of partial results."""
        if reduction.stored is not None:
            return
        try:
            across = _runs_across(reduction)
        except NotInRegisters:
            self.store(reduction.operand)
            across = _runs_across(reduction)
        across = across and assume(reduction.operand.count != 0)
        if not across and self._suits_a_block(reduction):
            return
        self.store(reduction.operand)
        if across:
            self.stores.append(columns := self._columns(reduction))
            parts, buffer = columns.parts, columns.buffer
        else:
            parts, pieces = _in_pieces(reduction, self._chooser.pick("rows.piece", tuning.PIECES))
            buffer = self._swept(pieces)
        partial = Reduction(reduction.function, stored(buffer, (reduction.rows, parts)))
        reduction.stored = buffer if prefer(parts == 1) else self._swept(partial)

    def _suits_a_block(self, reduction: Reduction) -> bool:
        enough_rows = tuning.filling(self._chooser.card, tuning.ENOUGH_ROWS)
        suits = _fits(reduction.length, tuning.LONGEST_HELD_ROW) or prefer(reduction.rows >= enough_rows)
        return suits and assume(reduction.length != 0)

    def _held_rows(self, targets: Sequence[Target], reduction: Reduction) -> HeldRows:
        """Writes the first target, and those others that have its rows, in one pass.

        Raises `NotInRegisters` if the first target's rows are too long or are not read as rows.
        """
        length, count = reduction.length, targets[0].tensor.count
        elements = next((each for each in tuning.ROW_ELEMENTS if _fits(length, each * THREADS)), None)
        whole_rows = not prefer(count <= reduction.rows)
        if elements is None or (whole_rows and not prefer(count % length == 0)):
            raise NotInRegisters
        rows = count // length if whole_rows else count
        whole = tuple(each for each in targets if prefer(each.buffer.count == rows * length))
        per_row = tuple(each for each in targets if prefer(each.buffer.count == rows) and each.tensor.reductions)
        tensors = [each.tensor for each in whole], [each.tensor for each in per_row]

        loads = large_loads(_layout(rows, length, 1, 1).read(*tensors), rows * length)
        items, lanes = self._share(rows, length, widest_lanes(whole, loads), elements)
        if lanes == 1 and not is_free(length) and (self._chooser.general or rows * length >= tuning.WORTH_A_CLOSER_FIT):
            layout = self._exact_layout(rows, length)
            return HeldRows(layout, whole, per_row, stores_together=1 << pinned(layout.thread_bits) < WARP)
        fewer = [items // 2] * (value_of(length) <= items // 2 * lanes * THREADS)
        more = [items * 2] * (items * 2 * lanes <= tuning.ROW_ELEMENTS[-1])
        chosen = self._chooser.pick("rows.items", [items, *more, *fewer])
        if chosen >= items or assume(length <= chosen * lanes * THREADS):
            items = chosen
        layout = _layout(rows, length, items, lanes)
        layout.read(*tensors)  # Lanes can hide that a reduction is read by rows.
        return HeldRows(layout, whole, per_row)

    def _exact_layout(self, rows: Size, length: Size) -> RowLayout:
        """Single elements are bound by instructions, of which their addresses and bounds would be a third."""
        most = self._chooser.pick("rows.narrow", tuning.NARROW_ROW_ITEMS)
        bits = pinned(minimum(log2_ceiling(ceiling_divide(length, most)), log2_ceiling(THREADS)))
        return RowLayout(rows, length, pinned(ceiling_divide(length, 1 << bits)), 1, bits, exact=True)

    def _share(self, rows: Size, length: Size, widest: int, elements: int) -> tuple[int, int]:
        """The items and lanes of a thread that is to hold `elements` of a row."""
        wish_for_multiple(length, widest)
        lanes = next(width for width in (widest, min(widest, 4), 1) if aligned(width, length))
        items = max(elements // lanes, 1)
        # These are bound by instructions and not by memory, so items that lie past the row's end cost time.
        if elements == tuning.ROW_ELEMENTS[0] and (widest > 4 or lanes == 1):
            general = self._chooser.general
            if isinstance(length, int) if general else rows * length >= tuning.WORTH_A_CLOSER_FIT:
                items = _closer_fit(items, length // lanes, lanes)
        return items, lanes

    def _swept(self, reduction: Reduction) -> Buffer:
        rows, length, buffer = reduction.rows, reduction.length, self._buffer(reduction, 1)
        elements = tuning.RARELY_SWEPT_ELEMENTS if self._chooser.rare else tuning.ROW_ELEMENTS[0]
        share = self._share(rows, length, VECTOR_BYTES // buffer.dtype.itemsize, elements)
        self.stores.append(SweptRows(_layout(rows, length, *share), reduction, buffer))
        return buffer

    def _columns(self, reduction: Reduction) -> Columns:
        rows, length = reduction.rows, reduction.length
        loads = large_loads([column_element(reduction, 1)], reduction.operand.count)
        widest = VECTOR_BYTES // max(load.dtype.itemsize for load in loads)
        lanes = widest if aligned(widest, rows) and is_vectorised([column_element(reduction, widest)]) else 1
        narrow = 2 if lanes == 1 else 1  # Narrow loads need more items and more threads to keep memory busy.
        items = self._chooser.pick("columns.items", [tuning.COLUMN_ITEMS * narrow, 2 * tuning.COLUMN_ITEMS // narrow])
        enough = tuning.filling(self._chooser.card, tuning.ENOUGH_THREADS) * narrow
        threads = self._chooser.pick("columns.threads", [enough, 4 * enough])
        wanted = minimum(threads // (rows // lanes), length // tuning.SHORTEST_PART)
        parts = maximum(wanted, ceiling_divide(length, tuning.LONGEST_PART))
        return Columns(reduction, self._buffer(reduction, parts), items, lanes, parts)

    def _buffer(self, reduction: Reduction, values_a_row: Size) -> Buffer:
        dtype, count = reduction.operand.dtype, reduction.rows * values_a_row
        return Buffer(dtype, self._scratch(maximum(count * dtype.itemsize, 1)), count)


def _pending(tensor: Lazy) -> list[Reduction]:
    return [each for each in tensor.reductions if each.stored is None and not prefer(each.rows == 0)]


def _fits(length: Size, limit: int) -> bool:
    return typically(length <= limit) and assume(length <= limit)


def _layout(rows: Size, length: Size, items: int, lanes: int) -> RowLayout:
    thread_bits = minimum(log2_ceiling(ceiling_divide(length // lanes, items)), log2_ceiling(THREADS))
    return RowLayout(rows, length, items, lanes, thread_bits)


def _closer_fit(items: int, vectors: Size, lanes: int) -> int:
    """Threads come in powers of two, so with as many items a row can leave nearly half of them unused."""
    if lanes == 1 and vectors <= 64:  # A short row gets up to 8 threads, which then fill the sectors that they read.
        return next(count for count in (2, 4, 8) if vectors <= 8 * count)
    fills_three_quarters = 4 * vectors > 3 * power_of_two(log2_ceiling(vectors))
    return items if fills_three_quarters or vectors < 3 * items else max(items * 3 // 4, 3)


def _runs_across(reduction: Reduction) -> bool:
    """Whether it is neighbouring rows that lie together in memory, and not a row's own elements.

    Raises `NotInRegisters` if the operand needs another reduction to be stored first.
    """

    def is_long(run: Size, load: Load) -> bool:
        # A run of all the rows goes on in the next column, which the next threads take.
        is_sector = typically(run * load.dtype.itemsize >= SECTOR_BYTES)
        return is_sector or (typically(run > 1) and prefer(run == reduction.rows))

    loads = large_loads([column_element(reduction, 1)], reduction.operand.count)
    runs = ((atom, step, load) for load in loads if load.varies for atom, step in load.index.terms if not atom.varies)
    return any(prefer(step == 1) and is_long(atom.extent, load) for atom, step, load in runs)


def _in_pieces(reduction: Reduction, longest: int) -> tuple[Size, Reduction]:
    """How many pieces a row has, which is at least one, and their reduction. The last is padded."""
    maps, rows, length = IndexMaps(), reduction.rows, reduction.length
    piece: Size = longest
    if not prefer(length >= longest):
        lanes = next(width for width in (8, 4, 1) if aligned(width, length))
        wish_for_multiple(length, VECTOR_BYTES // reduction.operand.dtype.itemsize)
        piece = maximum(minimum(length // lanes, longest // lanes), 1) * lanes
    pieces = maximum(ceiling_divide(length, longest), 1)
    dtype = reduction.operand.dtype
    identity = constant(maps, fold_identity(reduction.function, dtype), dtype)
    padding = maps.broadcast(identity, (rows, pieces * piece - length))
    padded = maps.concat([maps.reshape(reduction.operand, (rows, length)), padding], 1)
    return pieces, Reduction(reduction.function, maps.reshape(padded, (rows * pieces, piece)))
