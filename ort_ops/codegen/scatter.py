"""Writes the schedule for the updates of a scatter."""

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.kernel import C_TYPES, Kernel
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Reader
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.sizes import ceiling_divide
from ort_ops.schedule.card import THREADS
from ort_ops.schedule.parts import Updates


def add_updates(kernel: Kernel, part: Updates) -> None:
    scatter, buffer, count = part.scatter, part.buffer, part.scatter.updates.count
    body, reader = Body(kernel, part.items, 1), Reader()
    position, live = axis("at.vector(i)", count, BY_ITEM), flag("at.live(i)", BY_ITEM)
    place, value = body.compute([reader.read(each, position, live) for each in (scatter.places, scatter.updates)])
    kernel.covers(count)
    kernel.include("vectors")
    to = f"{kernel.pointer(buffer.address, C_TYPES[buffer.dtype])} + {place}"
    write = f"*({to}) = {value}" if scatter.function is None else f"combine<Fold_{scatter.function}>({to}, {value})"
    lines = [
        f"const Vectors<{part.items}> at(block, {kernel.size(count)});",
        *body.lines,
        f"EACH_ITEM if (at.live(i) && op::inside({place}, {kernel.word(buffer.count)})) {write};",
    ]
    kernel.add("scatter", ceiling_divide(count, THREADS * part.items), lines)
