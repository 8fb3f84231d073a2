"""Writes the schedules for a one-hot output, and the check of its indices."""

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import C_TYPES, Divisor, Kernel, block
from ort_ops.indexmap.index import axis, constant_index
from ort_ops.indexmap.lazy import Reader
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.sizes import ceiling_divide, power_of_two
from ort_ops.schedule.card import THREADS, VECTOR_BYTES, WARPS
from ort_ops.schedule.outputs import HOT_SLOT_BYTES
from ort_ops.schedule.parts import OneHot, RangeCheck

_STRETCH_BYTES = 8192  # As in one_hot.cuh.


def add_one_hot(kernel: Kernel, part: OneHot) -> None:
    hot, dtype, count = part.hot, part.target.buffer.dtype, part.target.buffer.count
    values = Body(kernel, part.items, 1)
    off, on = values.compute([Reader().read(each, constant_index(0), None) for each in (hot.off, hot.on)])
    indices = Body(kernel, part.items, 1)
    position = axis("at.position(i)", hot.indices.count, BY_ITEM)
    (index,) = indices.compute([Reader().read(hot.indices, position, flag("at.live(i)", BY_ITEM))])
    kernel.covers(count)
    if part.class_bits is None:
        tiles, blocks, shared_bytes = "stretch", ceiling_divide(count, _STRETCH_BYTES // dtype.itemsize), _STRETCH_BYTES
        layout = kernel.structure("HotLayout", [Divisor(hot.depth * hot.inner), Divisor(hot.inner), hot.depth, count])
    else:
        classes, slot = power_of_two(part.class_bits), HOT_SLOT_BYTES // dtype.itemsize
        across, down = ceiling_divide(hot.inner, WARPS * slot // classes), ceiling_divide(hot.depth, classes)
        far = ceiling_divide(across, part.near_tiles)
        near = ceiling_divide(across, far)
        tiles, blocks = "classes", hot.indices.count // hot.inner * near * down * far
        shared_bytes = WARPS * (HOT_SLOT_BYTES + VECTOR_BYTES)
        layout = kernel.structure("HotGrid", [part.class_bits, hot.depth, hot.inner, *map(Divisor, (near, down, far))])
    out = kernel.pointer(part.target.buffer.address, C_TYPES[dtype])
    head = f"one_hot_{tiles}<ITEMS>(block, {out}, {layout}, {off}, {on}, [&](const Candidates& at, i64* indices)"
    lines = values.lines + block(head, [*indices.lines, f"EACH_ITEM indices[i] = {index};"], ");")
    kernel.add("one_hot", blocks, lines, shared_bytes)


def add_range_check(kernel: Kernel, part: RangeCheck) -> None:
    count, body = part.indices.count, Body(kernel, part.items, 1)
    position = axis("at.vector(i)", count, BY_ITEM)
    (index,) = body.compute([Reader().read(part.indices, position, flag("at.live(i)", BY_ITEM))])
    kernel.covers(count)
    lines = [
        f"const Vectors<{part.items}> at(block, {kernel.size(count)});",
        *body.lines,
        f"i64* mail = {kernel.pointer(part.mailbox, 'i64')};",
        f"EACH_ITEM if (at.live(i) && !op::inside({index}, {kernel.word(part.depth)})) mail[0] = 1, mail[1] = {index};",
    ]
    kernel.add("vectors", ceiling_divide(count, THREADS * part.items), lines)
