"""The schedules for outputs that are plain copies of an input: bands of its columns, or a periodic pattern."""

from collections.abc import Sequence

from ort_ops import dtypes
from ort_ops.codegen.gather import Target, interleaved
from ort_ops.codegen.kernel import C_TYPES, VECTOR_BYTES, WARP, WARPS, Divisor, Kernel, aligned
from ort_ops.indexmap.lazy import Band, Strided
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, maximum, minimum, power_of_two, round_up, total

MAX_BANDS = 512  # In one kernel, whose arguments hold their table.

_UNITS = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}
_STAGE_BYTES = 16384
_LONGEST_STAGED_ROW_BYTES = 8192
# Bands narrower than this on average waste too much of each sector when they are read directly.
_NARROW_BAND_BYTES = 128
# A tile gives each band about this much, so that few warps have a partly filled chunk.
_DIRECT_SHARE_BYTES = 16384
# A periodic copy leaves its fast path once in this many elements, at the least.
_STRETCH = 16384


def add_bands(kernel: Kernel, bands: Sequence[tuple[Band, Size]]) -> None:
    """Copies bands of one matrix, each to its address."""
    matrix, itemsize = bands[0][0], bands[0][0].buffer.dtype.itemsize
    addresses = [address for _, address in bands]
    offsets = [size * itemsize for band, _ in bands for size in (band.start, band.width)]
    offsets += [matrix.stride * itemsize, matrix.buffer.address, *addresses]
    unit = next(size for size in _UNITS if size == itemsize or aligned(size, *offsets))
    lanes = 4 // unit if unit < 4 and aligned(4, *addresses) else 1

    def units(size: Size) -> Size:
        return size * itemsize // unit

    row_bytes = matrix.stride * itemsize
    copied_bytes = total(band.width for band, _ in bands) * itemsize
    staged = (
        copied_bytes < _NARROW_BAND_BYTES * len(bands)
        and row_bytes <= minimum(2 * copied_bytes, _LONGEST_STAGED_ROW_BYTES)
        and aligned(VECTOR_BYTES, matrix.buffer.address)
    )
    if staged:
        items, fitting = 1 if len(bands) > 16 else 2, _STAGE_BYTES * (2 if len(bands) > 16 else 1) // row_bytes
        multiple = minimum(power_of_two(log2_ceiling(fitting + 1) - 1), WARP * lanes)
        tile_rows = round_up(fitting - fitting % multiple, lanes)
    else:
        items = 8 if unit in (4, 8) else 4
        tile_rows = round_up(ceiling_divide(_DIRECT_SHARE_BYTES * len(bands), copied_bytes), WARP)
    tile_rows = minimum(tile_rows, matrix.rows)

    table: list[Size | Divisor] = []
    chunks: Size = 0
    for band, address in bands:
        table += [address, chunks, units(band.start), Divisor(units(band.width))]
        chunks = chunks + ceiling_divide(tile_rows * units(band.width), items * WARP * lanes)
    # The table's length is rounded up, so that similar Splits share a kernel.
    table += [0] * 6 * (max(4, 1 << (len(bands) - 1).bit_length()) - len(bands))
    fields = [matrix.buffer.address, matrix.rows, units(matrix.stride), tile_rows, len(bands), Divisor(chunks)]
    arguments = f"block, {kernel.structure('Matrix', fields)}, &{kernel.structure('Band', table)}"
    tiles = ceiling_divide(matrix.rows, tile_rows)
    kernel.covers(units(matrix.buffer.count))
    if staged:
        tile_bytes = tile_rows * row_bytes + 2 * VECTOR_BYTES
        shared_bytes = tile_bytes + tile_bytes // 128 * max(unit, 4)
        kernel.add("bands", tiles, [f"stage_bands<{_UNITS[unit]}, {items}, {lanes}>({arguments});"], shared_bytes)
    else:
        blocks = ceiling_divide(tiles * chunks, WARPS)
        kernel.add("bands", blocks, [f"copy_bands<{_UNITS[unit]}, {items}, {lanes}>({arguments});"])


def add_periodic(kernel: Kernel, target: Target, form: Strided) -> None:
    dtype, count = dtypes.bits_of(target.buffer.dtype), target.buffer.count
    period: Size = 1
    stretch: Size = 1
    for extent, _ in reversed(form.axes):
        period, stretch = stretch, stretch * extent
        if stretch >= _STRETCH:
            break
    chunk = 4 * WARP * max(4 // dtype.itemsize, 1)
    chunks = ceiling_divide(count, chunk)
    warps = round_up(4 * WARPS, period)
    # Small tensors take fewer steps a warp, so that there are still enough warps to fill the GPU.
    steps = minimum(maximum(chunks // 16384, 1), 16)
    slabs = ceiling_divide(chunks, warps * steps)
    kernel.covers(slabs * warps * (steps + 1) * chunk)
    kernel.covers(form.buffer.count)
    blocks, lines = interleaved(kernel, target.tensor, ceiling_divide(slabs * warps, WARPS), WARPS * steps * chunk)
    axes = [field for extent, stride in reversed(form.axes) for field in (Divisor(extent), stride)]
    arguments = [
        kernel.pointer(target.buffer.address, C_TYPES[dtype]),
        kernel.pointer(form.buffer.address, C_TYPES[dtype]),
        kernel.structure(f"Layout<{len(form.axes)}>", axes),
        kernel.structure("Periods", [Divisor(period), Divisor(stretch), Divisor(warps), steps, count]),
    ]
    kernel.add("periodic", blocks, [*lines, f"copy_periodic(block, {', '.join(arguments)});"])
