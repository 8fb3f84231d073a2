"""Writes the schedules for outputs that are bands of one input's columns, as those of Split and Slice are."""

from ort_ops.codegen.kernel import UNIT_TYPES, Divisor, Kernel
from ort_ops.indexmap.sizes import Size, ceiling_divide, round_up
from ort_ops.schedule.card import VECTOR_BYTES, WARP, WARPS
from ort_ops.schedule.parts import Bands

_ENTRY_BYTES = 24  # As in bands.cuh.


def add_bands(kernel: Kernel, part: Bands) -> None:
    bands, unit, tile_rows = part.bands, part.unit, part.tile_rows
    matrix, itemsize = bands[0][0], bands[0][0].buffer.dtype.itemsize
    row_bytes = matrix.stride * itemsize
    chunk = part.items * {"deal": 1, "splice": WARP * VECTOR_BYTES}.get(part.method, WARP)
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
    first_band = f"through_data_cache({first_band})" if part.long_table else first_band
    arguments = f"block, {kernel.structure('Matrix', fields)}, {first_band}"
    template, tiles = f"{UNIT_TYPES[unit]}, {part.items}", ceiling_divide(matrix.rows, tile_rows)
    kernel.covers(matrix.rows * row_bytes // unit)
    blocks, shared_bytes = tiles, tile_rows * row_bytes + 2 * VECTOR_BYTES
    shared_bytes = round_up(shared_bytes + shared_bytes // 128 * max(unit, 4), VECTOR_BYTES)
    if part.method == "deal":
        template += f", {str(part.padded).lower()}"
        arguments += f", {kernel.word(shared_bytes)}"
        shared_bytes = shared_bytes + _ENTRY_BYTES * len(bands) + 2 * (chunks * chunk // tile_rows)
    elif part.method != "stage":
        blocks, shared_bytes = ceiling_divide(tiles * chunks, WARPS), 0
    kernel.add("bands", blocks, [f"{part.method}_bands<{template}>({arguments});"], shared_bytes)
