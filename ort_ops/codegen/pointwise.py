"""Writes the schedules for any expression: vectors in order, and transposed tiles."""

from collections.abc import Sequence

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import Divisor, Kernel
from ort_ops.indexmap.index import Index, axis, bounded, unrolled_axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Strided
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.scalar import Scalar, below, both
from ort_ops.indexmap.sizes import Size, as_extent, ceiling_divide, maximum, minimum, power_of_two, prefer
from ort_ops.schedule.card import THREADS, aligned
from ort_ops.schedule.parts import FarRepeat, Target, Tiles, Vectors, lane_index, read


def add_vectors(kernel: Kernel, part: Vectors) -> None:
    targets, items, lanes = part.targets, part.items, part.lanes
    count = targets[0].buffer.count
    vectors, tail = count // lanes, count % lanes
    blocks = ceiling_divide(vectors, THREADS * items)
    reordering = interleaving(kernel, part.repeat, blocks, THREADS * items * lanes)
    first = axis("at.vector(i)", as_extent(vectors), BY_ITEM) * lanes
    kernel.add("vectors", blocks, reordering + _vectors(kernel, targets, first, vectors, items, lanes))
    if part.tail:
        first = axis("at.vector(i)", lanes, BY_ITEM) + (count - tail)
        kernel.add("vectors", minimum(tail, 1), _vectors(kernel, targets, first, tail, 1, 1))


def interleaving(kernel: Kernel, repeat: FarRepeat | None, blocks: Size, block_elements: Size) -> list[str]:
    """The lines that reorder the blocks."""
    if repeat is None:
        return []
    period = maximum(repeat.elements // block_elements, 1)
    group = repeat.repeats * period
    fields = [Divisor(group), Divisor(repeat.repeats), period, blocks - blocks % group]
    return [f"block = {kernel.structure('Interleaving', fields)}(block);"]


def add_tiles(kernel: Kernel, part: Tiles) -> None:
    targets, rows, columns, items, lanes = part.targets, part.rows, part.columns, part.items, part.lanes
    outer = targets[0].buffer.count // (rows * columns)
    row_tiles, column_tiles = ceiling_divide(rows, items), columns // lanes
    patch_rows, patch_columns = power_of_two(part.row_bits), power_of_two(part.column_bits)
    across, down = ceiling_divide(column_tiles, patch_columns), ceiling_divide(row_tiles, patch_rows)
    threads = outer * down * across * patch_rows * patch_columns
    kernel.covers(threads)
    grid = [part.column_bits, part.row_bits, Divisor(across), Divisor(down), outer, row_tiles, column_tiles]

    live = flag("at.live")
    row = axis("at.row", row_tiles) * items + unrolled_axis("i", items, BY_ITEM)
    if not aligned(items, rows):
        live, row = both(live, below(row, rows)), bounded(row, rows)
    column = axis("at.column", column_tiles)
    first = weighted_sum([(axis("at.outer", outer), rows * columns), (row, columns), (column, lanes)])
    lines = [f"const Tiles at(block, {kernel.structure('TileGrid', grid)});"]
    kernel.add("tiles", ceiling_divide(threads, THREADS), lines + _stores(kernel, targets, first, live, items, lanes))


def _vectors(kernel: Kernel, targets: Sequence[Target], first: Index, count: Size, items: int, lanes: int) -> list[str]:
    head = f"const Vectors<{items}> at(block, {kernel.size(count)});"
    return [head, *_stores(kernel, targets, first, flag("at.live(i)", BY_ITEM), items, lanes)]


def _stores(kernel: Kernel, targets: Sequence[Target], first: Index, live: Scalar, items: int, lanes: int) -> list[str]:
    body = Body(kernel, items, lanes)
    values = read(targets, first + lane_index(lanes), live)
    body.compute(values)
    for target, value in zip(targets, values, strict=True):
        body.store(target.buffer, first, value, live, streaming=_repeats_input(target.tensor))
    return body.lines


def _repeats_input(tensor: Lazy) -> bool:
    return isinstance(tensor.form, Strided) and any(prefer(stride == 0) for _, stride in tensor.form.axes)
