"""Writes the schedule for WhereIndex."""

from ort_ops import dtypes
from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import Device, Divisor, Kernel, block
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Reader
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.scalar import Scalar
from ort_ops.indexmap.sizes import Size, as_extent, ceiling_divide, maximum, minimum, round_up
from ort_ops.schedule.card import THREADS, VECTOR_BYTES, WARPS
from ort_ops.schedule.parts import Compact, lane_index

# As in compact.cuh.
_SPAN = THREADS * 64
_GROUP = 64
_SUMS_BYTES = 4 * WARPS
_LIST_BYTES = 2 * (_SPAN + _SPAN // 32)


def run_compaction(device: Device, part: Compact) -> None:
    """Allocates and writes the coordinates, and the count too if their size is fixed."""
    compaction, mask = part.compaction, part.compaction.mask
    count, rank = mask.count, len(mask.shape)
    blocks = maximum(ceiling_divide(count, _SPAN), 1)
    counts_bytes, bits_bytes = round_up(4 * blocks, VECTOR_BYTES), 8 * ceiling_divide(count, 64)
    scratch = device.scratch(counts_bytes + bits_bytes + 8 * ceiling_divide(blocks, _GROUP))
    total = device.mailbox() if compaction.size is None else device.output(1, dtypes.INT64, ())
    fields = [scratch, scratch + counts_bytes, scratch + counts_bytes + bits_bytes, count, blocks, total]

    def kernel_with_marks() -> tuple[Kernel, str]:
        kernel = Kernel()
        kernel.covers(count)
        return kernel, kernel.structure("Marks", fields)

    kernel, marks = kernel_with_marks()
    _add_mark(kernel, marks, part, blocks)
    kernel.launch(device)

    kernel, marks = kernel_with_marks()
    kernel.add("compact", minimum(blocks - 1, 1), [f"scan({marks});"], _SUMS_BYTES)
    kernel.launch(device)

    capacity = device.wait()[0] if compaction.size is None else compaction.size
    address = device.output(0, dtypes.INT64, (rank, capacity) if compaction.transposed else (capacity, rank))
    if rank == 0:
        return
    kernel, marks = kernel_with_marks()
    layout = f"<{rank}, {str(compaction.transposed).lower()}>"
    arguments = f"block, {marks}, {kernel.pointer(address, 'i64')}, {kernel.word(capacity)}"
    extents = kernel.structure("Divisor", [Divisor(maximum(size, 1)) for size in mask.shape[1:]])
    wanted = minimum(part.hits * blocks // maximum(capacity, 1), blocks // part.enough_blocks)
    spans = maximum(minimum(wanted, part.most_spans), 1)
    expand = f"expand{layout}({arguments}, {kernel.word(spans)}, &{extents});"
    kernel.add("compact", ceiling_divide(blocks, spans) * minimum(capacity, 1), [expand], _SUMS_BYTES + _LIST_BYTES)
    if compaction.size is not None:
        fill = kernel.word(compaction.fill)
        kernel.add("compact", ceiling_divide(capacity, _SPAN), [f"pad{layout}({arguments}, {fill});"])
    kernel.launch(device)


def _add_mark(kernel: Kernel, marks: str, part: Compact, blocks: Size) -> None:
    mask, items, lanes = part.compaction.mask, part.items, part.lanes
    single = Reader().read(mask, axis("at.vector(i)", mask.count, BY_ITEM), flag("at.live(i)", BY_ITEM))
    vectors = axis("at.vector(i)", as_extent(mask.count // lanes), BY_ITEM)
    vector = Reader().read(mask, vectors * lanes + lane_index(lanes), None)
    lines = [
        *_reader(kernel, "vectors", vector, items, lanes),
        *_reader(kernel, "singles", single, 8, 1),
        f"mark<{items}, {lanes}>(block, {marks}, vectors, singles);",
    ]
    kernel.add("compact", blocks, lines, _SUMS_BYTES)


def _reader(kernel: Kernel, name: str, value: Scalar, items: int, lanes: int) -> list[str]:
    body = Body(kernel, items, lanes)
    (text,) = body.compute([value])
    head = f"const auto {name} = [&](const Stripe& at, b8 (*flags)[{lanes}])"
    return block(head, [*body.lines, f"EACH_ITEM EACH_LANE flags[i][l] = {text};"], ";")
