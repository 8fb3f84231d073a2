"""Writes the schedules for a strided copy along narrow or odd axes, as Tile's may be."""

from ort_ops.codegen.kernel import UNIT_TYPES, Divisor, Kernel
from ort_ops.codegen.pointwise import interleaving
from ort_ops.indexmap.sizes import ceiling_divide
from ort_ops.schedule.card import THREADS, VECTOR_BYTES, WARPS
from ort_ops.schedule.parts import Periodic, Spliced


def add_spliced(kernel: Kernel, part: Spliced) -> None:
    target, source = part.target.buffer, part.form.buffer
    *outer, (run, _) = part.form.axes
    itemsize, block_bytes = source.dtype.itemsize, THREADS * part.items * VECTOR_BYTES
    count, inputs = target.count * itemsize, source.count * itemsize
    kernel.covers(count)
    kernel.covers(inputs)
    blocks = ceiling_divide(count, block_bytes)
    lines = interleaving(kernel, part.repeat, blocks, block_bytes // itemsize)
    starts = [field for extent, stride in reversed(outer) for field in (Divisor(extent), stride * itemsize)]
    arguments = [
        kernel.pointer(target.address, "u8"),
        kernel.pointer(source.address, "u8"),
        kernel.structure(f"Layout<{len(outer)}>", starts),
        kernel.structure("Runs", [Divisor(run * itemsize), count, inputs]),
    ]
    kernel.add("periodic", blocks, [*lines, f"copy_spliced<{part.items}>(block, {', '.join(arguments)});"])


def add_periodic(kernel: Kernel, part: Periodic) -> None:
    target, source, warps, steps, chunk = part.target.buffer, part.source, part.warps, part.steps, part.chunk
    itemsize, c_type = source.dtype.itemsize, UNIT_TYPES[part.unit]
    count, inputs = (each.count * itemsize // part.unit for each in (target, source))
    slabs = ceiling_divide(ceiling_divide(count, chunk), warps * steps)
    kernel.covers((slabs + 1) * warps * steps * chunk)
    kernel.covers(inputs)
    blocks = ceiling_divide(slabs * warps, WARPS)
    lines = interleaving(kernel, part.repeat, blocks, WARPS * steps * chunk * part.unit // itemsize)
    layout = [field for extent, stride in reversed(part.axes) for field in (Divisor(extent), stride)]
    arguments = [
        kernel.pointer(target.address, c_type),
        kernel.pointer(source.address, c_type),
        kernel.structure(f"Layout<{len(part.axes)}>", layout),
        kernel.structure("Periods", [*map(Divisor, (part.period, part.stretch, warps)), steps, count, inputs - 1]),
    ]
    lines.append(f"copy_periodic<{part.pattern}<{c_type}, {part.items}>>(block, {', '.join(arguments)});")
    kernel.add("periodic", blocks, lines)
