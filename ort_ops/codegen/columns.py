"""Writes the schedule for reductions across memory, such as a mean over the pixels of channels-last images."""

from ort_ops.codegen.body import Body
from ort_ops.codegen.kernel import C_TYPES, Divisor, Kernel, block
from ort_ops.indexmap.sizes import ceiling_divide
from ort_ops.schedule.card import THREADS
from ort_ops.schedule.parts import Columns, column_element


def add_columns(kernel: Kernel, part: Columns) -> None:
    reduction, c_type = part.reduction, C_TYPES[part.buffer.dtype]
    fold, vectors = f"Fold_{reduction.function}", reduction.rows // part.lanes
    body = Body(kernel, part.items, part.lanes)
    (value,) = body.compute([column_element(reduction, part.lanes)])
    constants, *statements = body.lines
    grid = kernel.structure("ColumnGrid", [Divisor(vectors), part.parts, reduction.length])
    to = kernel.pointer(part.buffer.address, c_type)
    sweep = [*statements, f"at.fold<{fold}, LANES>(own, [&](u32 i, u32 l) {{ return {value}; }});"]
    lines = [
        constants,
        f"Columns<ITEMS> at(block, {grid});",
        "if (at.part >= at.parts) return;",
        f"{c_type} own[LANES]; EACH_LANE own[l] = {fold}::identity<{c_type}>();",
        *block("do", sweep, " while (at.next_sweep());"),
        f"EACH_LANE {to}[(at.vector * LANES + l) * at.parts + at.part] = own[l];",
    ]
    kernel.covers(reduction.operand.count + part.items * part.parts)
    kernel.add("columns", ceiling_divide(vectors * part.parts, THREADS), lines)
