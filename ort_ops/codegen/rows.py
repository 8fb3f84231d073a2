"""The schedules for reductions: rows held in registers, or else one sweep through memory for each reduction."""

from collections.abc import Sequence

from ort_ops.codegen.body import Body, flag, lane_index
from ort_ops.codegen.gather import Target, large_loads, widest_lanes
from ort_ops.codegen.kernel import C_TYPES, THREADS, VECTOR_BYTES, WARPS, Device, Kernel, aligned, block
from ort_ops.indexmap.index import Index, axis
from ort_ops.indexmap.lazy import Lazy, NotInRegisters, Reader, Reduction, Row
from ort_ops.indexmap.nodes import BY_ITEM, make
from ort_ops.indexmap.scalar import Buffer, Fold, Scalar
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, minimum, power_of_two

# How many elements of a row a thread may hold, least first. More than this would spill out of its registers.
_ELEMENTS = (16, 32, 64)


class _Layout:
    """How `rows` rows of `length` elements are dealt out to threads."""

    def __init__(self, rows: Size, length: Size, lanes: int, elements: int) -> None:
        self.rows, self.length = rows, length
        self.lanes = next(width for width in (lanes, min(lanes, 4), 1) if aligned(width, length))
        self.items = max(elements // self.lanes, 1)
        self.index = axis("at.row", rows)
        self.first_column = axis("at.vector(i)", length // self.lanes, BY_ITEM) * self.lanes
        column = self.first_column + lane_index(self.lanes)
        self.row = Row(length, column, flag("at.row_live"), flag("at.live(i)", BY_ITEM))

    def element(self) -> Index:
        return self.index * self.length + self.row.column

    def add(self, kernel: Kernel, lines: Sequence[str]) -> None:
        vectors = self.length // self.lanes
        shift = minimum(log2_ceiling(ceiling_divide(vectors, self.items)), log2_ceiling(THREADS))
        kernel.covers(self.rows * self.length)
        head = f"Rows<{self.items}> at(block, {kernel.size(self.rows)}, {kernel.size(vectors)}, {kernel.word(shift)});"
        kernel.add("rows", ceiling_divide(self.rows * power_of_two(shift), THREADS), [head, *lines], 8 * WARPS)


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
        values = [reader.read(target.tensor, layout.element(), layout.row.item_live) for target in whole]
        return values + [reader.read(target.tensor, layout.index, layout.row.row_live) for target in per_row]

    loads = large_loads(read(_Layout(rows, length, 1, elements)), rows * length)
    layout = _Layout(rows, length, widest_lanes(whole, loads), elements)
    values = read(layout)
    body = Body(kernel, layout.items, layout.lanes)
    texts = body.compute(values)
    for target, value in zip(whole, values, strict=False):
        body.store(target.buffer, layout.index * length + layout.first_column, value, layout.row.item_live)
    for target, text in zip(per_row, texts[len(whole) :], strict=True):
        body.lines.append(_store_for_row(kernel, target.buffer, text))
    layout.add(kernel, body.lines)
    return [target for target in targets if target not in whole and target not in per_row]


def store_reductions(device: Device, tensor: Lazy) -> None:
    """Writes out each reduction that `tensor` depends on, after which any schedule can read it."""
    for reduction in tensor.reductions:
        if reduction.stored is None and reduction.rows != 0:
            _store_reduction(device, reduction)


def _store_reduction(device: Device, reduction: Reduction) -> None:
    dtype, rows = reduction.operand.dtype, reduction.rows
    buffer = Buffer(dtype, device.scratch(rows * dtype.itemsize), rows)
    kernel = Kernel()
    layout = _Layout(rows, reduction.length, VECTOR_BYTES // dtype.itemsize, _ELEMENTS[0])
    value = Reader().read(reduction.operand, layout.element(), layout.row.item_live)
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
    kernel.launch(device)
    reduction.stored = buffer


def _store_for_row(kernel: Kernel, buffer: Buffer, value: str) -> str:
    return f"if (at.leads()) {kernel.pointer(buffer.address, C_TYPES[buffer.dtype])}[at.row] = {value};"
