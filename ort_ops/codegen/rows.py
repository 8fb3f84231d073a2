"""The schedule for reductions along memory: rows held in registers, or else swept once for each reduction."""

from collections.abc import Sequence

from ort_ops.codegen.body import Body, flag, lane_index
from ort_ops.codegen.gather import Target, large_loads, widest_lanes
from ort_ops.codegen.kernel import C_TYPES, THREADS, VECTOR_BYTES, WARPS, Kernel, aligned, block
from ort_ops.indexmap.index import Index, axis
from ort_ops.indexmap.lazy import NotInRegisters, Reader, Reduction, Row
from ort_ops.indexmap.nodes import BY_ITEM, make
from ort_ops.indexmap.scalar import Buffer, Fold, Scalar
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, minimum, power_of_two

# How many elements of a row a thread may hold, least first. More than this would spill out of its registers.
_ELEMENTS = (16, 32, 64)
LONGEST_HELD_ROW = _ELEMENTS[-1] * THREADS
# Below this many elements, another kernel gains too little to pay for compiling it.
_WORTH_A_CLOSER_FIT = 1 << 22


class _Layout:
    """How `rows` rows of `length` elements are dealt out to threads."""

    def __init__(self, rows: Size, length: Size, lanes: int, elements: int) -> None:
        self.rows, self.length = rows, length
        self.lanes = next(width for width in (lanes, min(lanes, 4), 1) if aligned(width, length))
        self.items = max(elements // self.lanes, 1)
        # These are bound by instructions and not by memory, so items that lie past the row's end cost time.
        if elements == _ELEMENTS[0] and (lanes > 4 or self.lanes == 1) and rows * length >= _WORTH_A_CLOSER_FIT:
            self.items = _closer_fit(self.items, length // self.lanes, self.lanes)
        self.index = axis("at.row", rows)
        self.first_column = axis("at.vector(i)", length // self.lanes, BY_ITEM) * self.lanes
        self.row = Row(length, self.first_column + lane_index(self.lanes))

    def element(self) -> Index:
        return self.index * self.length + self.row.column

    def add(self, kernel: Kernel, lines: Sequence[str]) -> None:
        vectors = self.length // self.lanes
        shift = minimum(log2_ceiling(ceiling_divide(vectors, self.items)), log2_ceiling(THREADS))
        kernel.covers(self.rows * self.length)
        threads = power_of_two(shift)
        head = f"Rows<{self.items}> at(block, {', '.join(map(kernel.size, [self.rows, vectors, shift, threads]))});"
        kernel.add("rows", ceiling_divide(self.rows * threads, THREADS), [head, *lines], 8 * WARPS)


def _closer_fit(items: int, vectors: Size, lanes: int) -> int:
    """Threads come in powers of two, so with as many items a row can leave nearly half of them unused."""
    if lanes == 1 and vectors <= 64:  # A short row gets up to 8 threads, which then fill the sectors that they read.
        return next(count for count in (2, 4, 8) if vectors <= 8 * count)
    fills_three_quarters = 4 * vectors > 3 * power_of_two(log2_ceiling(vectors))
    return items if fills_three_quarters or vectors < 3 * items else max(items * 3 // 4, 3)


def add_rows(kernel: Kernel, targets: Sequence[Target], reduction: Reduction) -> list[Target]:
    """Writes the first target, and those others that have its rows, in one pass. Returns the targets that are left.

    Raises `NotInRegisters`, and adds nothing, if the first target's rows are too long or are not read as rows.
    """
    length, first = reduction.length, targets[0].tensor
    elements = next((count for count in _ELEMENTS if length <= count * THREADS), None)
    whole_rows = first.count > reduction.rows
    if elements is None or (whole_rows and first.count % length):
        raise NotInRegisters
    rows = first.count // length if whole_rows else first.count
    whole = [target for target in targets if target.buffer.count == rows * length]
    per_row = [target for target in targets if target.buffer.count == rows and target.tensor.reductions]

    def read(layout: _Layout) -> list[Scalar]:
        reader = Reader(layout.row)
        values = [reader.read(target.tensor, layout.element(), None) for target in whole]
        return values + [reader.read(target.tensor, layout.index, None) for target in per_row]

    loads = large_loads(read(_Layout(rows, length, 1, elements)), rows * length)
    layout = _Layout(rows, length, widest_lanes(whole, loads), elements)
    values = read(layout)
    body = Body(kernel, layout.items, layout.lanes)
    texts = body.compute(values)
    for target, value in zip(whole, values, strict=False):
        body.store(target.buffer, layout.index * length + layout.first_column, value, flag("at.live(i)", BY_ITEM))
    for target, text in zip(per_row, texts[len(whole) :], strict=True):
        body.lines.append(_store_for_row(kernel, target.buffer, text))
    layout.add(kernel, body.lines)
    return [target for target in targets if target not in whole and target not in per_row]


def add_sweeps(kernel: Kernel, reduction: Reduction, buffer: Buffer) -> None:
    """Writes the value of each row, however long, to `buffer`."""
    dtype, rows = reduction.operand.dtype, reduction.rows
    layout = _Layout(rows, reduction.length, VECTOR_BYTES // dtype.itemsize, _ELEMENTS[0])
    value = Reader().read(reduction.operand, layout.element(), None)
    body = Body(kernel, layout.items, layout.lanes)
    body.compute([value])
    fold = f"Fold_{reduction.function}"
    own = body.fold_own(make(Fold, dtype, reduction.function, value))
    lines = [
        f"{C_TYPES[dtype]} own = {fold}::identity<{C_TYPES[dtype]}>();",
        *block("do", [*body.lines, f"own = {fold}::apply(own, {own});"], " while (at.next_sweep());"),
        f"own = at.fold_across<{fold}>(own);",
        _store_for_row(kernel, buffer, "own"),
    ]
    layout.add(kernel, lines)


def _store_for_row(kernel: Kernel, buffer: Buffer, value: str) -> str:
    return f"if (at.leads()) {kernel.pointer(buffer.address, C_TYPES[buffer.dtype])}[at.row] = {value};"
