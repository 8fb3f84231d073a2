"""The schedules for outputs that are plain copies of an input: bands of its columns, or a periodic pattern."""

from collections.abc import Sequence

from ort_ops.codegen.gather import Target, interleaving
from ort_ops.codegen.kernel import VECTOR_BYTES, WARP, WARPS, Divisor, Kernel, aligned
from ort_ops.indexmap.lazy import Axes, Band, Strided
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, maximum, minimum, power_of_two, round_up, total

MAX_BANDS = 512  # In one kernel, whose arguments hold their table.

_UNITS = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}
_FEW_BANDS = 64
# Each band costs its set-up once a tile, so more bands get a larger one.
_STAGE_BYTES, _LARGE_STAGE_BYTES = 16384, 41984
_LONGEST_STAGED_ROW_BYTES = 8192
# Bands narrower than this on average waste too much of each sector when they are read directly.
_NARROW_BAND_BYTES = 128
# Staging costs more for each byte when it has to pack them, so it is kept for narrower bands then.
_NARROW_PACKED_BAND_BYTES = 32
# A tile gives each band about this much, so that few warps have a partly filled chunk.
_DIRECT_SHARE_BYTES = 4096
_SPLICED_ITEMS = 2
# Items a thread, and the most steps for three axes, by pattern and unit. More steps cost locality in memory, and save
# set-up, of which more axes need more.
_PERIODIC_WORK = {("Shuffled", 1): (1, 8), ("Gathered", 1): (4, 24), ("Gathered", 2): (8, 6), ("Gathered", 4): (8, 4)}
# A periodic copy leaves its fast path once in this many elements, at the least.
_STRETCH = 16384


def add_bands(kernel: Kernel, bands: Sequence[tuple[Band, Size]]) -> None:
    """Copies bands of one matrix, each to its address."""
    matrix, itemsize = bands[0][0], bands[0][0].buffer.dtype.itemsize
    addresses = [matrix.buffer.address, *(address for _, address in bands)]
    offsets = [size * itemsize for band, _ in bands for size in (band.start, band.width)]
    row_bytes, copied_bytes = matrix.stride * itemsize, total(band.width for band, _ in bands) * itemsize
    units = (VECTOR_BYTES, max(itemsize, 4), itemsize)  # Each is a kernel to compile, and 8 gains little over 4.
    unit = next(size for size in units if size == itemsize or aligned(size, row_bytes, *offsets, *addresses))
    wide = aligned(VECTOR_BYTES, *addresses)
    limit = _NARROW_BAND_BYTES if unit >= 4 else _NARROW_PACKED_BAND_BYTES
    narrow = copied_bytes < (limit if len(bands) <= 2 * _FEW_BANDS else VECTOR_BYTES) * len(bands)
    staged = wide and narrow and row_bytes <= minimum(2 * copied_bytes, _LONGEST_STAGED_ROW_BYTES)

    tile_rows = round_up(ceiling_divide(_DIRECT_SHARE_BYTES * len(bands), copied_bytes), WARP)
    if staged:
        function, each = "stage_bands", max(4 // unit, 1)
        tile_rows, chunk = _staged_rows(row_bytes, len(bands), each), WARP * each
    elif wide and unit < 4:
        function, each, unit = "splice_bands", _SPLICED_ITEMS, 1
        chunk = WARP * each * VECTOR_BYTES
    else:
        function, each = "copy_bands", 4 if unit == VECTOR_BYTES else 8
        chunk = WARP * each
    tile_rows = minimum(tile_rows, matrix.rows)

    table: list[Size | Divisor] = []
    chunks: Size = 0
    for band, address in bands:
        width = band.width * itemsize // unit
        table += [address, chunks, band.start * itemsize // unit, Divisor(width)]
        chunks = chunks + ceiling_divide(tile_rows * width, chunk)
    # The table's length is rounded up, so that similar Splits share a kernel.
    table += [0] * 6 * (max(4, 1 << (len(bands) - 1).bit_length()) - len(bands))
    fields = [matrix.buffer.address, matrix.rows, row_bytes // unit, tile_rows, len(bands), Divisor(chunks)]
    first_band = f"&{kernel.structure('Band', table)}"
    first_band = f"through_data_cache({first_band})" if len(bands) > _FEW_BANDS else first_band
    arguments = f"block, {kernel.structure('Matrix', fields)}, {first_band}"
    lines = [f"{function}<{_UNITS[unit]}, {each}>({arguments});"]
    tiles = ceiling_divide(matrix.rows, tile_rows)
    kernel.covers(matrix.rows * row_bytes // unit)
    if staged:
        tile_bytes = tile_rows * row_bytes + 2 * VECTOR_BYTES
        kernel.add("bands", tiles, lines, tile_bytes + tile_bytes // 128 * max(unit, 4))
    else:
        kernel.add("bands", ceiling_divide(tiles * chunks, WARPS), lines)


def _staged_rows(row_bytes: Size, bands: int, lanes: int) -> Size:
    """As many as fit, in a round number, so that each band's share of a tile starts on a sector."""
    fitting = (_STAGE_BYTES if bands <= 16 else _LARGE_STAGE_BYTES) // row_bytes
    multiple = minimum(power_of_two(maximum(log2_ceiling(fitting + 1) - 3, 0)), WARP * lanes)
    return fitting - fitting % maximum(multiple, lanes)


def add_strided(kernel: Kernel, target: Target, form: Strided) -> bool:
    """Copies by the periodic schedule if that beats the vector gather, and says whether it does."""
    itemsize = form.buffer.dtype.itemsize
    if not form.axes or form.axes[-1][1] not in (0, 1):
        return False
    *outer, (run, step) = form.axes
    run_bytes, strides = run * itemsize, [stride * itemsize for _, stride in outer]
    unit = next(size for size in _UNITS if size == itemsize or aligned(size, run_bytes, *strides * (step == 1)))
    if unit >= 8 or (not outer and step == 0):
        return False
    if step == 0 or not aligned(unit, form.buffer.address):
        unit = itemsize
    if unit < 4 and aligned(8, form.buffer.address) and (axes := _repeated_short_runs(form.axes, itemsize)):
        _add_periodic(kernel, target, form.buffer, axes, 1, "Shuffled")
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
        kernel.pointer(target.buffer.address, _UNITS[unit]),
        kernel.pointer(source.address, _UNITS[unit]),
        kernel.structure(f"Layout<{len(axes)}>", layout),
        kernel.structure("Periods", [Divisor(period), Divisor(stretch), Divisor(warps), steps, count, inputs - 1]),
    ]
    lines.append(f"copy_periodic<{pattern}<{_UNITS[unit]}, {items}>>(block, {', '.join(arguments)});")
    kernel.add("periodic", blocks, lines)
