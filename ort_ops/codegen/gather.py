"""The general schedules, for any expression: the vector gather and the tiled transpose."""

from collections.abc import Sequence
from dataclasses import dataclass

from ort_ops.codegen.body import Body, flag, is_vectorised, lane_index
from ort_ops.codegen.kernel import THREADS, VECTOR_BYTES, Divisor, Kernel, aligned
from ort_ops.indexmap.index import Digit, Index, axis, bounded, unrolled_axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Reader, Strided
from ort_ops.indexmap.nodes import BY_ITEM, reachable
from ort_ops.indexmap.scalar import Buffer, Load, Scalar, below, both
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, maximum, minimum, power_of_two, product

# An input of this size has left the L2 cache by the time that it is repeated, unless blocks are interleaved.
_FAR_REPEAT_BYTES = 8 << 20
# Vectors a thread. On an H200, two beat four by 1 to 3%, and eight by up to 6%.
_ITEMS = 2
# Below this many elements, narrower vectors gain too little to pay for compiling them.
_WORTH_ANOTHER_KERNEL = 1 << 20
# A longer kernel takes seconds to compile, and is bound by its arithmetic however wide its accesses are.
_MOST_UNROLLED_NODES = 768


@dataclass(frozen=True)
class Target:
    """A tensor, and the memory to write it to."""

    tensor: Lazy
    buffer: Buffer


def add_pointwise(kernel: Kernel, targets: Sequence[Target]) -> None:
    """Writes any tensors. Those with as many elements share a part, and the work that they have in common."""
    by_count: list[list[Target]] = []
    for target in targets:
        group = next((each for each in by_count if each[0].buffer.count == target.buffer.count), None)
        if group is None:
            by_count.append([target])
        else:
            group.append(target)
    for group in by_count:
        planes = [_transposed_plane(target) for target in group]
        # A target that is not transposed is as fast in any part.
        usual = next(filter(None, planes), None)
        planes = [plane or usual for plane in planes]
        for position, plane in enumerate(planes):
            if plane not in planes[:position]:
                _add_part(kernel, [target for target, own in zip(group, planes, strict=True) if own == plane], plane)


def _add_part(kernel: Kernel, targets: Sequence[Target], plane: tuple[Size, Size] | None) -> None:
    count = targets[0].buffer.count
    probe = _read(targets, axis("position", count), None)
    lanes, nodes = widest_lanes(targets, large_loads(probe, count)), reachable(probe)
    if plane is not None:
        # Only a tile with few operands fits in the registers at 8 by 8.
        loads = sum(isinstance(node, Load) for node in nodes)
        _add_tiles(kernel, targets, *plane, min(lanes, 8 if loads <= 2 else 4 if len(nodes) <= 128 else 2))
        return
    while lanes > 1 and len(nodes) * lanes > _MOST_UNROLLED_NODES:
        lanes //= 2
    vectorised = _can_vectorise(targets, lanes)
    if not vectorised and count >= _WORTH_ANOTHER_KERNEL:
        narrower = next((width for width in (8, 4) if width < lanes and _can_vectorise(targets, width)), None)
        vectorised, lanes = narrower is not None, narrower or lanes
    items = _ITEMS if _ITEMS * len(nodes) * lanes <= _MOST_UNROLLED_NODES else 1
    vectors, tail = count // lanes, count % lanes
    blocks = ceiling_divide(vectors, THREADS * items)
    reordering = interleaving(kernel, targets[0].tensor, blocks, THREADS * items * lanes)
    first = axis("at.vector(i)", maximum(vectors, 1), BY_ITEM) * lanes
    kernel.add("gather", blocks, reordering + _vectors(kernel, targets, first, vectors, items, lanes))
    # Unless the inner axis rules a tail out, there is a part for it, so that a new length needs no new kernel.
    if lanes > 1 and (not vectorised or not any(isinstance(node, Digit) for node in nodes) or tail):
        first = axis("at.vector(i)", lanes, BY_ITEM) + (count - tail)
        kernel.add("gather", minimum(tail, 1), _vectors(kernel, targets, first, tail, 1, 1))


def _can_vectorise(targets: Sequence[Target], lanes: int) -> bool:
    vectors = maximum(targets[0].buffer.count // lanes, 1)
    return is_vectorised(_read(targets, axis("vector", vectors) * lanes + lane_index(lanes), None))


def large_loads(values: Sequence[Scalar], count: Size) -> list[Load]:
    """The loads that are a real share of the traffic of `count` output elements."""
    return [node for node in reachable(values) if isinstance(node, Load) and node.buffer.count * 2 >= count]


def widest_lanes(targets: Sequence[Target], loads: Sequence[Load]) -> int:
    """As many elements as fill a vector of the widest type that is streamed."""
    streamed = [target.buffer for target in targets] + [load.buffer for load in loads]
    return VECTOR_BYTES // max((buffer.dtype.itemsize for buffer in streamed), default=4)


def interleaving(kernel: Kernel, tensor: Lazy, blocks: Size, block_elements: Size) -> list[str]:
    """The lines that reorder the blocks, if `tensor` repeats a large input."""
    best: tuple[Size, Size] | None = None
    axes = tensor.form.axes if isinstance(tensor.form, Strided) else ()
    for position, (repeats, stride) in enumerate(axes):
        if stride != 0:
            continue
        inner = axes[position + 1 :]
        input_bytes = product(extent for extent, step in inner if step != 0) * tensor.dtype.itemsize
        if input_bytes >= _FAR_REPEAT_BYTES and (best is None or repeats > best[0]):
            best = repeats, maximum(product(extent for extent, _ in inner) // block_elements, 1)
    if best is None:
        return []
    repeats, period = best
    group = repeats * period
    order = kernel.structure("Interleaving", [Divisor(group), Divisor(repeats), period, blocks - blocks % group])
    return [f"block = {order}(block);"]


def _add_tiles(kernel: Kernel, targets: Sequence[Target], rows: Size, columns: Size, lanes: int) -> None:
    """Gives each thread a square tile of `[outer, rows, columns]`, or one column of it if the rows are ragged."""
    items = max(lanes, 2)
    lanes = lanes if aligned(lanes, columns) else 1
    outer = targets[0].buffer.count // (rows * columns)
    row_tiles, column_tiles = ceiling_divide(rows, items), columns // lanes
    row_bits = minimum(log2_ceiling(row_tiles), 3)
    column_bits = minimum(log2_ceiling(column_tiles), maximum(3 if lanes > 1 else 4, 5 - row_bits))
    patch_rows, patch_columns = power_of_two(row_bits), power_of_two(column_bits)
    across, down = ceiling_divide(column_tiles, patch_columns), ceiling_divide(row_tiles, patch_rows)
    threads = outer * down * across * patch_rows * patch_columns
    kernel.covers(threads)
    grid = [column_bits, row_bits, Divisor(across), Divisor(down), outer, row_tiles, column_tiles]

    live = flag("at.live")
    row = axis("at.row", row_tiles) * items + unrolled_axis("i", items, BY_ITEM)
    if not aligned(items, rows):
        live, row = both(live, below(row, rows)), bounded(row, rows)
    column = axis("at.column", column_tiles)
    first = weighted_sum([(axis("at.outer", outer), rows * columns), (row, columns), (column, lanes)])
    lines = [f"const Tiles at(block, {kernel.structure('TileGrid', grid)});"]
    kernel.add("tiles", ceiling_divide(threads, THREADS), lines + _stores(kernel, targets, first, live, items, lanes))


def _vectors(kernel: Kernel, targets: Sequence[Target], first: Index, count: Size, items: int, lanes: int) -> list[str]:
    head = f"const Gather<{items}> at(block, {kernel.size(count)});"
    return [head, *_stores(kernel, targets, first, flag("at.live(i)", BY_ITEM), items, lanes)]


def _stores(kernel: Kernel, targets: Sequence[Target], first: Index, live: Scalar, items: int, lanes: int) -> list[str]:
    body = Body(kernel, items, lanes)
    values = _read(targets, first + lane_index(lanes), live)
    body.compute(values)
    for target, value in zip(targets, values, strict=True):
        body.store(target.buffer, first, value, live, streaming=_repeats_input(target.tensor))
    return body.lines


def _repeats_input(tensor: Lazy) -> bool:
    return isinstance(tensor.form, Strided) and any(stride == 0 for _, stride in tensor.form.axes)


def _read(targets: Sequence[Target], index: Index, when: Scalar | None) -> list[Scalar]:
    reader = Reader()
    return [reader.read(target.tensor, index, when) for target in targets]


def _transposed_plane(target: Target) -> tuple[Size, Size] | None:
    """The rows and columns of an output that runs across an input, which is contiguous down those rows."""
    count = target.buffer.count
    position = axis("position", count)
    loads = [node for node in reachable(_read([target], position, None)) if isinstance(node, Load)]
    planes = [(load.buffer.count, plane) for load in loads if (plane := _plane_of(load, position, count))]
    return max(planes, key=lambda pair: pair[0])[1] if planes else None


def _plane_of(load: Load, position: Index, count: Size) -> tuple[Size, Size] | None:
    digits = [(atom, step) for atom, step in load.index.terms if isinstance(atom, Digit) and atom.number is position]
    inner = next((atom for atom, step in digits if atom.divisor == 1 and not -2 <= step <= 2), None)
    if inner is None:
        return None
    down = next((atom for atom, step in digits if step == 1), None)
    rows, columns = (count // inner.extent, inner.extent) if down is None else (down.extent, down.divisor)
    return (rows, columns) if count % (rows * columns) == 0 else None
