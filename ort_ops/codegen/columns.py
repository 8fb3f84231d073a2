"""The schedule for reductions across memory, such as a mean over the height and width of channels-last images."""

from ort_ops.codegen.body import Body, is_vectorised, lane_index
from ort_ops.codegen.gather import large_loads
from ort_ops.codegen.kernel import C_TYPES, THREADS, VECTOR_BYTES, Divisor, Kernel, aligned, block
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Reader, Reduction, Row
from ort_ops.indexmap.nodes import BY_ITEM
from ort_ops.indexmap.scalar import Buffer, Load, Scalar
from ort_ops.indexmap.sizes import Size, ceiling_divide, maximum, minimum

_ENOUGH_THREADS = 1 << 16
# A thread takes at least this many columns, which keeps the partial results small beside the input, and at most that
# many, which keeps a sum's rounding errors small.
_SHORTEST_PART, _LONGEST_PART = 32, 1024
_SECTOR_BYTES = 32


def runs_across(reduction: Reduction) -> bool:
    """Whether it is neighbouring rows that lie together in memory, and not a row's own elements.

    Raises `NotInRegisters` if the operand needs another reduction to be stored first.
    """

    def is_across(load: Load) -> bool:
        runs = (atom.extent for atom, step in load.index.terms if not atom.varies and step == 1)
        # A run of all the rows goes on in the next column, which the next threads take.
        return bool(load.varies) and any(
            run * load.dtype.itemsize >= _SECTOR_BYTES or 1 < run == reduction.rows for run in runs
        )

    return any(map(is_across, large_loads([_element(reduction, 1)], reduction.operand.count)))


class Columns:
    """Reduces each row to `parts` values."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        loads = large_loads([_element(reduction, 1)], reduction.operand.count)
        widest = VECTOR_BYTES // max(load.dtype.itemsize for load in loads)
        self._lanes = widest if aligned(widest, reduction.rows) and is_vectorised([_element(reduction, widest)]) else 1
        self._vectors, length = reduction.rows // self._lanes, reduction.length
        narrow = 2 if self._lanes == 1 else 1  # Narrow loads need more items and more threads to keep memory busy.
        self._items = 4 * narrow
        wanted = minimum(_ENOUGH_THREADS * narrow // self._vectors, length // _SHORTEST_PART)
        self.parts: Size = maximum(wanted, ceiling_divide(length, _LONGEST_PART))

    def add(self, kernel: Kernel, buffer: Buffer) -> None:
        reduction, c_type = self._reduction, C_TYPES[buffer.dtype]
        fold, threads = f"Fold_{reduction.function}", self._vectors * self.parts
        body = Body(kernel, self._items, self._lanes)
        (value,) = body.compute([_element(reduction, self._lanes)])
        constants, *statements = body.lines
        grid = kernel.structure("ColumnGrid", [Divisor(self._vectors), self.parts, reduction.length])
        to = kernel.pointer(buffer.address, c_type)
        sweep = [*statements, f"at.fold<{fold}, LANES>(own, [&](u32 i, u32 l) {{ return {value}; }});"]
        lines = [
            constants,
            f"Columns<ITEMS> at(block, {grid});",
            "if (at.part >= at.parts) return;",
            f"{c_type} own[LANES]; EACH_LANE own[l] = {fold}::identity<{c_type}>();",
            *block("do", sweep, " while (at.next_sweep());"),
            f"EACH_LANE {to}[(at.vector * LANES + l) * at.parts + at.part] = own[l];",
        ]
        kernel.covers(reduction.operand.count + self._items * self.parts)
        kernel.add("columns", ceiling_divide(threads, THREADS), lines)


def _element(reduction: Reduction, lanes: int) -> Scalar:
    length = reduction.length
    row = axis("at.vector", reduction.rows // lanes) * lanes + lane_index(lanes)
    column = axis("at.column(i)", length, BY_ITEM)
    return Reader(Row(length, column)).read(reduction.operand, row * length + column, None)
