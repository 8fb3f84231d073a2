"""The schedules for a one-hot output, and the check of its indices."""

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.gather import Target
from ort_ops.codegen.kernel import C_TYPES, THREADS, VECTOR_BYTES, WARPS, Divisor, Kernel, block
from ort_ops.indexmap.index import axis, constant_index
from ort_ops.indexmap.lazy import Hot, Lazy, Reader
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, minimum, power_of_two

# As in scatter.cuh.
_STRETCH_BYTES = 8192
_SLOT_BYTES = 2048

_ITEMS = 4
_NEAR_TILES = 64


def add_one_hot(kernel: Kernel, target: Target, hot: Hot) -> None:
    dtype, count = target.buffer.dtype, target.buffer.count
    stretch, slot = _STRETCH_BYTES // dtype.itemsize, _SLOT_BYTES // dtype.itemsize
    values = Body(kernel, _ITEMS, 1)
    off, on = values.compute([Reader().read(each, constant_index(0), None) for each in (hot.off, hot.on)])
    indices = Body(kernel, _ITEMS, 1)
    position = axis("at.position(i)", hot.indices.count, BY_ITEM)
    (index,) = indices.compute([Reader().read(hot.indices, position, flag("at.live(i)", BY_ITEM))])
    kernel.covers(count)
    if hot.inner < slot:
        function, blocks, shared_bytes = "scatter_stretch", ceiling_divide(count, stretch), _STRETCH_BYTES
        layout = kernel.structure("HotLayout", [Divisor(hot.depth * hot.inner), Divisor(hot.inner), hot.depth, count])
    else:
        # A stretch would hold too little of the output for the indices that it has to read.
        class_bits = minimum(log2_ceiling(hot.depth), log2_ceiling(WARPS))
        classes = power_of_two(class_bits)
        across, down = ceiling_divide(hot.inner, WARPS * slot // classes), ceiling_divide(hot.depth, classes)
        far = ceiling_divide(across, _NEAR_TILES)
        near = ceiling_divide(across, far)
        function, blocks = "scatter_classes", hot.indices.count // hot.inner * near * down * far
        shared_bytes = WARPS * (_SLOT_BYTES + VECTOR_BYTES)
        layout = kernel.structure("HotGrid", [class_bits, hot.depth, hot.inner, *map(Divisor, (near, down, far))])
    out = kernel.pointer(target.buffer.address, C_TYPES[dtype])
    head = f"{function}<ITEMS>(block, {out}, {layout}, {off}, {on}, [&](const Candidates& at, i64* indices)"
    lines = values.lines + block(head, [*indices.lines, f"EACH_ITEM indices[i] = {index};"], ");")
    kernel.add("scatter", blocks, lines, shared_bytes)


def add_range_check(kernel: Kernel, indices: Lazy, depth: Size, mailbox: Size) -> None:
    """If an index is out of `[0, depth)`, puts 1 and that index into the mailbox."""
    body = Body(kernel, _ITEMS, 1)
    position = axis("at.vector(i)", indices.count, BY_ITEM)
    (index,) = body.compute([Reader().read(indices, position, flag("at.live(i)", BY_ITEM))])
    kernel.covers(indices.count)
    lines = [
        f"const Gather<{_ITEMS}> at(block, {kernel.size(indices.count)});",
        *body.lines,
        f"i64* mail = {kernel.pointer(mailbox, 'i64')};",
        f"EACH_ITEM if (at.live(i) && !op::inside({index}, {kernel.word(depth)})) mail[0] = 1, mail[1] = {index};",
    ]
    kernel.add("gather", ceiling_divide(indices.count, THREADS * _ITEMS), lines)
