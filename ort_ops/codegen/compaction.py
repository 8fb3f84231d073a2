"""Writes the schedule for WhereIndex."""

from ort_ops import dtypes
from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import Device, Divisor, Kernel, block
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Reader
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.scalar import Call, Load, Scalar
from ort_ops.indexmap.sizes import (
    Size,
    as_extent,
    ceiling_divide,
    log2_ceiling,
    maximum,
    minimum,
    power_of_two,
    round_up,
)
from ort_ops.schedule.card import THREADS, VECTOR_BYTES, WARPS
from ort_ops.schedule.parts import Compact, lane_index

# As in compact.cuh.
_SPAN = THREADS * 64
_GROUP = THREADS * 4
_BITS_BYTES = _SPAN // 8
_SLOT_BYTES = _SPAN // 4
_SUMS_BYTES = 12 * WARPS
_PARTS = 2 * WARPS
_LIST_BYTES = _SPAN + _SPAN // 32


def run_compaction(device: Device, part: Compact) -> None:
    """Allocates and writes the coordinates, and the count too if their size is fixed."""
    compaction, mask = part.compaction, part.compaction.mask
    count, rank = mask.count, len(mask.shape)
    spans = maximum(ceiling_divide(count, _SPAN), 1)
    counts = spans * _SLOT_BYTES
    parts = counts + round_up(4 * spans, VECTOR_BYTES)
    offsets = parts + 2 * _PARTS * spans
    scratch = device.scratch(offsets + 8 * (spans + 1))
    # The host is sent one more than the total, since it takes a word that is still 0 for no answer.
    total = [device.mailbox(), 1] if compaction.size is None else [device.output(1, dtypes.INT64, ()), 0]
    fields = [scratch, scratch + counts, scratch + parts, scratch + offsets, count, spans, *total]

    def kernel_with_marks() -> tuple[Kernel, str]:
        kernel = Kernel()
        kernel.covers(count)
        return kernel, kernel.structure("Marks", fields)

    kernel, marks = kernel_with_marks()
    _add_mark(kernel, marks, part, spans)
    kernel.launch(device)

    kernel, marks = kernel_with_marks()
    groups = ceiling_divide(spans, _GROUP) * minimum(spans - 1, 1)
    kernel.add("compact", groups, [f"scan(block, {marks});"], _SUMS_BYTES)
    kernel.launch(device)

    capacity = maximum(device.wait(until_mail=True)[0] - 1, 0) if compaction.size is None else compaction.size
    address = device.output(0, dtypes.INT64, (rank, capacity) if compaction.transposed else (capacity, rank))
    if rank == 0:
        return
    kernel, marks = kernel_with_marks()
    extents = kernel.structure("Divisor", [Divisor(maximum(size, 1)) for size in mask.shape[1:]])
    layout = f"Coordinates<{rank}, {str(compaction.transposed).lower()}>"
    output = f"{layout}{{{kernel.pointer(address, 'i64')}, {kernel.word(capacity)}, &{extents}}}"
    halves = 2 * spans
    wanted = minimum(part.hits * halves // maximum(capacity, 1), halves // part.enough_blocks)
    shift = log2_ceiling(maximum(minimum(wanted, _PARTS), 1))
    blocks = ceiling_divide(halves, power_of_two(shift)) * minimum(capacity, 1)
    kernel.add("compact", blocks, [f"expand(block, {marks}, {kernel.word(shift)}, {output});"], _LIST_BYTES)
    if compaction.size is not None:
        fill = kernel.word(compaction.fill)
        kernel.add("compact", ceiling_divide(capacity, _SPAN), [f"pad(block, {marks}, {fill}, {output});"])
    kernel.launch(device)


def _add_mark(kernel: Kernel, marks: str, part: Compact, spans: Size) -> None:
    mask, items, lanes = part.compaction.mask, part.items, part.lanes
    live = flag("at.live(i)", BY_ITEM)
    single = Reader().read(mask, axis("at.vector(i)", mask.count, BY_ITEM), live)
    vectors = axis("at.vector(i)", as_extent(mask.count // lanes), BY_ITEM)
    vector = Reader().read(mask, vectors * lanes + lane_index(lanes), live)
    loaded = _loaded_bytes(vector)
    lines = [
        *_reader(kernel, "vectors", loaded or vector, items, lanes),
        *_reader(kernel, "singles", single, 1, 1),
        f"mark<{items}, {lanes}, {str(loaded is not None).lower()}>(block, {marks}, vectors, singles);",
    ]
    kernel.add("compact", spans, lines, _BITS_BYTES + _SLOT_BYTES + _SUMS_BYTES)


def _loaded_bytes(flags: Scalar) -> Scalar | None:
    """The load of bytes that are not 0 just where `flags` is true, if it is no more than that."""
    value = flags.arguments[0] if isinstance(flags, Call) and flags.function == "cast" else flags
    return value if isinstance(value, Load) and value.dtype.itemsize == 1 and value.dtype not in dtypes.FLOATS else None


def _reader(kernel: Kernel, name: str, value: Scalar, items: int, lanes: int) -> list[str]:
    body = Body(kernel, items, lanes)
    (text,) = body.compute([value])
    head = f"const auto {name} = [&](const Stripe& at, b8 (*flags)[{lanes}])"
    return block(head, [*body.lines, f"EACH_ITEM EACH_LANE flags[i][l] = b8{{to_bits({text})}};"], ";")
