"""The schedule for a strided copy along narrow or odd axes, as Tile's may be."""

from ort_ops.codegen.gather import Target, interleaving
from ort_ops.codegen.kernel import THREADS, UNIT_TYPES, VECTOR_BYTES, WARP, WARPS, Divisor, Kernel, aligned
from ort_ops.indexmap.lazy import Axes, Strided
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Size, ceiling_divide, maximum, minimum, round_up

# Items a thread, and the most steps for three axes, by pattern and unit. More steps cost locality in memory, and save
# set-up, of which more axes need more.
_PERIODIC_WORK = {("Shuffled", 1): (1, 8), ("Gathered", 1): (4, 24), ("Gathered", 2): (8, 6), ("Gathered", 4): (8, 4)}
# A periodic copy leaves its fast path once in this many elements, at the least.
_STRETCH = 16384
_SPLICED_ITEMS = 2
# A spliced copy leaves its fast path at both ends of the input, which a smaller one would reach too often.
_SMALLEST_SPLICED_BYTES = 32768


def add_strided(kernel: Kernel, target: Target, form: Strided) -> bool:
    """Copies by the periodic schedule if that beats the vector gather, and says whether it does."""
    itemsize = form.buffer.dtype.itemsize
    if not form.axes or form.axes[-1][1] not in (0, 1):
        return False
    *outer, (run, step) = form.axes
    run_bytes, strides = run * itemsize, [stride * itemsize for _, stride in outer]
    unit = next(size for size in UNIT_TYPES if size == itemsize or aligned(size, run_bytes, *strides * (step == 1)))
    if unit >= 8 or (not outer and step == 0):
        return False
    if step == 0 or not aligned(unit, form.buffer.address):
        unit = itemsize
    if unit < 4 and aligned(8, form.buffer.address) and (axes := _repeated_short_runs(form.axes, itemsize)):
        _add_periodic(kernel, target, form.buffer, axes, 1, "Shuffled")
    elif unit < 4 and step == 1 and outer and _can_splice(form.buffer, run_bytes):
        _add_spliced(kernel, target, form)
    elif unit == itemsize == 4 and len(form.axes) <= 3:
        return False
    else:
        axes = [(extent, stride * itemsize // unit) for extent, stride in outer] + [(run_bytes // unit, step)]
        _add_periodic(kernel, target, form.buffer, axes, unit, "Gathered")
    return True


def _repeated_short_runs(given: Axes, itemsize: int) -> list[tuple[Size, Size]] | None:
    """The axes in bytes, if for long stretches the output is consecutive runs of the input, each repeated."""
    axes = [(extent, stride * itemsize) for extent, stride in given]
    run: Size = axes.pop()[0] * itemsize if given[-1][1] == 1 else itemsize
    if not axes or run > VECTOR_BYTES or axes[-1][1] != 0:
        return None
    if len(axes) > 1 and (axes[-2][1] != run or (len(axes) > 2 and axes[-2][0] * axes[-1][0] * run < _STRETCH)):
        return None
    return [*axes, (run, 1)] if run > 1 else axes


def _can_splice(source: Buffer, run_bytes: Size) -> bool:
    is_large = source.count * source.dtype.itemsize >= _SMALLEST_SPLICED_BYTES
    return is_large and run_bytes >= VECTOR_BYTES and aligned(8, source.address)


def _add_spliced(kernel: Kernel, target: Target, form: Strided) -> None:
    *outer, (run, _) = form.axes
    itemsize, block_bytes = form.buffer.dtype.itemsize, THREADS * _SPLICED_ITEMS * VECTOR_BYTES
    count, inputs = target.buffer.count * itemsize, form.buffer.count * itemsize
    kernel.covers(count)
    kernel.covers(inputs)
    blocks = ceiling_divide(count, block_bytes)
    lines = interleaving(kernel, target.tensor, blocks, block_bytes // itemsize)
    starts = [field for extent, stride in reversed(outer) for field in (Divisor(extent), stride * itemsize)]
    arguments = [
        kernel.pointer(target.buffer.address, "u8"),
        kernel.pointer(form.buffer.address, "u8"),
        kernel.structure(f"Layout<{len(outer)}>", starts),
        kernel.structure("Runs", [Divisor(run * itemsize), count, inputs]),
    ]
    kernel.add("periodic", blocks, [*lines, f"copy_spliced<{_SPLICED_ITEMS}>(block, {', '.join(arguments)});"])


def _add_periodic(
    kernel: Kernel, target: Target, source: Buffer, axes: list[tuple[Size, Size]], unit: int, pattern: str
) -> None:
    count, inputs = (each.count * source.dtype.itemsize // unit for each in (target.buffer, source))
    period: Size = 1
    stretch: Size = 1
    for extent, _ in reversed(axes):
        period, stretch = stretch, stretch * extent
        if stretch >= _STRETCH:
            break
    items, most_steps = _PERIODIC_WORK[pattern, unit]
    chunk = items * WARP * (VECTOR_BYTES if pattern == "Shuffled" else 4 // unit)
    chunks = ceiling_divide(count, chunk)
    # Together the warps step by whole periods, to which a chunk, being a power of two, lends its factors.
    multiple = period
    for _ in range(chunk.bit_length() - 1):
        multiple = multiple // (2 - multiple % 2)
    warps = round_up(4 * WARPS, multiple)
    # Small tensors take fewer steps a warp, so that there are still enough warps to fill the GPU.
    steps = minimum(maximum(chunks // 8192, 1), most_steps * max(len(axes) - 2, 1))
    slabs = ceiling_divide(chunks, warps * steps)
    kernel.covers((slabs + 1) * warps * steps * chunk)
    kernel.covers(inputs)
    block_elements = WARPS * steps * chunk * unit // source.dtype.itemsize
    blocks = ceiling_divide(slabs * warps, WARPS)
    lines = interleaving(kernel, target.tensor, blocks, block_elements)
    layout = [field for extent, stride in reversed(axes) for field in (Divisor(extent), stride)]
    arguments = [
        kernel.pointer(target.buffer.address, UNIT_TYPES[unit]),
        kernel.pointer(source.address, UNIT_TYPES[unit]),
        kernel.structure(f"Layout<{len(axes)}>", layout),
        kernel.structure("Periods", [Divisor(period), Divisor(stretch), Divisor(warps), steps, count, inputs - 1]),
    ]
    lines.append(f"copy_periodic<{pattern}<{UNIT_TYPES[unit]}, {items}>>(block, {', '.join(arguments)});")
    kernel.add("periodic", blocks, lines)
