"""Writes the schedule for running sums. Both of its launches have the same source."""

from ort_ops.codegen.body import Body
from ort_ops.codegen.kernel import C_TYPES, Divisor, Kernel, block
from ort_ops.indexmap.sizes import Size, ceiling_divide, minimum, power_of_two
from ort_ops.schedule.card import THREADS, aligned
from ort_ops.schedule.scans import RunningSums


def add_running_sums(kernel: Kernel, part: RunningSums) -> None:
    scan, buffer = part.scan, part.buffer
    body = Body(kernel, part.items, part.lanes)
    (value,) = body.compute([part.element()])
    constants, *statements = body.lines
    groups = ceiling_divide(part.columns, power_of_two(part.column_bits))
    fields: list[Size | Divisor] = [Divisor(groups), Divisor(part.pieces), part.outer, part.steps, part.columns]
    fields += [part.piece_steps, part.column_bits, part.member_bits, part.totals, int(part.only_totals)]
    flags = ", ".join(str(flag).lower() for flag in (part.along, scan.exclusive, scan.reverse))
    grid, to = kernel.structure("ScanGrid", fields), kernel.pointer(buffer.address, C_TYPES[buffer.dtype])
    vector_bytes = part.lanes * buffer.dtype.itemsize
    store_bytes = vector_bytes if part.lanes > 1 and aligned(vector_bytes, buffer.address) else buffer.dtype.itemsize
    sweep = [*statements, f"at.sweep<{store_bytes}>({to}, [&](u32 i, u32 l) {{ return {value}; }});"]
    lines = [
        constants,
        f"Scan<{C_TYPES[scan.operand.dtype]}, ITEMS, LANES, {flags}> at(block, {grid});",
        *block("do", sweep, " while (at.next_sweep());"),
        "at.finish();",
    ]
    threads = part.outer * part.pieces * groups * power_of_two(part.column_bits + part.member_bits)
    for bound in (buffer.count, threads, part.pieces * part.piece_steps):
        kernel.covers(bound)
    blocks = ceiling_divide(threads, THREADS)
    kernel.add("scan", blocks * minimum(part.pieces - 1, 1) if part.only_totals else blocks, lines)
