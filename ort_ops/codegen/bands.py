"""The schedules for outputs that are bands of one input's columns, as those of Split and Slice are."""

from collections.abc import Sequence

from ort_ops.codegen.kernel import UNIT_TYPES, VECTOR_BYTES, WARP, WARPS, Divisor, Kernel, aligned
from ort_ops.indexmap.lazy import Band
from ort_ops.indexmap.sizes import Size, ceiling_divide, log2_ceiling, maximum, minimum, power_of_two, round_up, total

MAX_BANDS = 512  # In one kernel, whose arguments hold their table.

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
    lines = [f"{function}<{UNIT_TYPES[unit]}, {each}>({arguments});"]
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
