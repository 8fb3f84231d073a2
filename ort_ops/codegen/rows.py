"""Writes the schedules for reductions along memory: rows held in registers, or swept once for each reduction."""

from collections.abc import Sequence

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import C_TYPES, Kernel, block
from ort_ops.indexmap.nodes import BY_ITEM, make
from ort_ops.indexmap.scalar import Buffer, Fold
from ort_ops.indexmap.sizes import ceiling_divide, pinned, power_of_two
from ort_ops.schedule.card import THREADS, VECTOR_BYTES, WARPS, aligned
from ort_ops.schedule.parts import HeldRows, RowLayout, SweptRows


def add_held_rows(kernel: Kernel, part: HeldRows) -> None:
    layout = part.layout
    values = layout.read([each.tensor for each in part.whole], [each.tensor for each in part.per_row])
    body = Body(kernel, layout.items, layout.lanes)
    texts = body.compute(values)
    first, shared_bytes = layout.row * layout.length + layout.first_column, 0
    for target, value, text in zip(part.whole, values, texts, strict=False):
        buffer = target.buffer
        if part.stores_together and aligned(VECTOR_BYTES, buffer.address):
            arguments = f"{kernel.pointer(buffer.address, C_TYPES[buffer.dtype])}, {kernel.size(layout.rows)}, block"
            body.lines.append(f"at.store_together({arguments}, [&](u32 i, u32 l) {{ return {text}; }});")
            shared_bytes = max(shared_bytes, layout.items * THREADS * buffer.dtype.itemsize)
        else:
            body.store(buffer, first, value, flag("at.live(i)", BY_ITEM))
    for target, text in zip(part.per_row, texts[len(part.whole) :], strict=True):
        body.lines.append(_store_for_row(kernel, target.buffer, text))
    _add_rows(kernel, layout, body.lines, shared_bytes)


def add_swept_rows(kernel: Kernel, part: SweptRows) -> None:
    layout, function, dtype = part.layout, part.reduction.function, part.buffer.dtype
    (value,) = layout.read([part.reduction.operand])
    body = Body(kernel, layout.items, layout.lanes)
    body.compute([value])
    fold, own = f"Fold_{function}", body.fold_own(make(Fold, dtype, function, value))
    lines = [
        f"{C_TYPES[dtype]} own = {fold}::identity<{C_TYPES[dtype]}>();",
        *block("do", [*body.lines, f"own = {fold}::apply(own, {own});"], " while (at.next_sweep());"),
        f"own = at.fold_across<{fold}>(own);",
        _store_for_row(kernel, part.buffer, "own"),
    ]
    _add_rows(kernel, layout, lines)


def _add_rows(kernel: Kernel, layout: RowLayout, lines: Sequence[str], shared_bytes: int = 0) -> None:
    kernel.covers(layout.rows * layout.length)
    threads = power_of_two(layout.thread_bits)
    sizes = [kernel.size(layout.rows), kernel.size(layout.length // layout.lanes)]
    if layout.exact:
        kernel.covers(1 << 32)  # Wide indices cannot wrap around, so the items' offsets become part of their loads.
    sizes += [str(pinned(each)) if layout.exact else kernel.size(each) for each in (layout.thread_bits, threads)]
    head = f"Rows<{layout.items}, {(layout.items - 1) * layout.exact}> at(block, {', '.join(sizes)});"
    kernel.add("rows", ceiling_divide(layout.rows * threads, THREADS), [head, *lines], max(shared_bytes, 8 * WARPS))


def _store_for_row(kernel: Kernel, buffer: Buffer, value: str) -> str:
    return f"if (at.leads()) {kernel.pointer(buffer.address, C_TYPES[buffer.dtype])}[at.row] = {value};"
