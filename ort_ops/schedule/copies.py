"""Chooses among the schedules for plain copies: bands of a matrix, as Split makes, and strided copies, as Tile's."""

from collections.abc import Sequence
from functools import partial

from ort_ops.indexmap.lazy import Axes, Band, Strided
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import (
    Size,
    as_extent,
    ceiling_divide,
    is_free,
    log2_ceiling,
    maximum,
    minimum,
    power_of_two,
    prefer,
    round_up,
    total,
    typically,
)
from ort_ops.schedule import tuning
from ort_ops.schedule.card import SECTOR_BYTES, VECTOR_BYTES, WARP, WARPS, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Bands, Part, Periodic, Spliced, Target
from ort_ops.schedule.pointwise import far_repeat

_MAX_BANDS = 512  # In one kernel, whose arguments hold their table.


def bands(chooser: Chooser, targets: Sequence[Target]) -> list[Part]:
    """If all the targets are bands of one matrix, the parts that copy them. Each needs a kernel of its own."""
    found = tuple((each.tensor.form, each.buffer.address) for each in targets if isinstance(each.tensor.form, Band))
    if not found or len(found) < len(targets):
        return []
    first = found[0][0]
    if not all(band.buffer is first.buffer and prefer(band.stride == first.stride) for band, _ in found):
        return []
    return [_bands(chooser, found[start : start + _MAX_BANDS]) for start in range(0, len(found), _MAX_BANDS)]


def _bands(chooser: Chooser, bands: tuple[tuple[Band, Size], ...]) -> Bands:
    matrix, itemsize, count = bands[0][0], bands[0][0].buffer.dtype.itemsize, len(bands)
    addresses = [matrix.buffer.address, *(address for _, address in bands)]
    offsets = [size * itemsize for band, _ in bands for size in (band.start, band.width)]
    row_bytes, copied_bytes = matrix.stride * itemsize, total(band.width for band, _ in bands) * itemsize
    units = (VECTOR_BYTES, max(itemsize, 4), itemsize)  # Each is a kernel to compile, and 8 gains little over 4.
    unit = next(size for size in units if size == itemsize or aligned(size, row_bytes, *offsets, *addresses))
    wide = aligned(VECTOR_BYTES, *addresses)
    limit = tuning.NARROW_BAND_BYTES if unit >= 4 else tuning.NARROW_PACKED_BAND_BYTES
    narrow = typically(copied_bytes < (limit if count <= 2 * tuning.FEW_BANDS else VECTOR_BYTES) * count)
    staged = wide and narrow and prefer(row_bytes <= minimum(2 * copied_bytes, tuning.LONGEST_STAGED_ROW_BYTES))

    def tile(rows: Size) -> Size:
        return maximum(minimum(rows, matrix.rows), 1)

    part = partial(Bands, bands, long_table=count > tuning.FEW_BANDS)
    few_units = typically(copied_bytes < tuning.DEALT_BAND_UNITS * min(unit, 4) * count)
    dealt = wide and count > tuning.BANDS_OF_A_SMALL_STAGE and few_units
    dealt = dealt and prefer(row_bytes <= minimum(2 * copied_bytes, tuning.LONGEST_STAGED_ROW_BYTES))
    dealt = dealt and prefer(copied_bytes <= row_bytes)
    method = chooser.pick("bands", [*["dealt"] * dealt, *["staged"] * staged, "direct"])
    if method == "dealt":
        return _dealt(chooser, bands, unit, row_bytes)
    if method == "staged":
        lanes = max(4 // unit, 1)
        return part("stage", unit, lanes, tile(_staged_rows(row_bytes, count, lanes)))
    rows = tile(round_up(ceiling_divide(tuning.DIRECT_SHARE_BYTES * count, as_extent(copied_bytes)), WARP))
    if wide and unit < 4:
        return part("splice", 1, chooser.pick("bands.items", tuning.SPLICED_ITEMS), rows)
    items = tuning.DIRECT_VECTORS if unit == VECTOR_BYTES else tuning.DIRECT_WORDS
    return part("copy", unit, chooser.pick("bands.items", [items, items // 2]), rows)


def _dealt(chooser: Chooser, bands: tuple[tuple[Band, Size], ...], unit: int, row_bytes: Size) -> Bands:
    # With this many rows, each band's share of a tile starts on a sector. A small stage lets more blocks run at once.
    sector, rooms = SECTOR_BYTES // unit, tuning.DEALT_STAGE_BYTES
    least = next((room for room in rooms if prefer(sector * row_bytes <= room)), rooms[-1])
    room = min(chooser.pick("bands.room", [least, *rooms]), chooser.card.shared_bytes // 2)
    lanes = next((n for n in (16, 8, 4, 2) if n * unit <= VECTOR_BYTES and prefer(n * row_bytes <= room)), 1)
    fitting = maximum(room // as_extent(row_bytes), lanes)
    rows = fitting - fitting % maximum(minimum(fitting // sector, 1) * sector, lanes)
    # Padding costs a third of the instructions, and only a round length or many rows bring a column into one bank.
    padded = unit >= 4 or aligned(VECTOR_BYTES, row_bytes) or (aligned(4, row_bytes) and prefer(rows >= 2 * sector))
    return Bands(bands, "deal", unit, lanes, rows, long_table=True, padded=padded)


def _staged_rows(row_bytes: Size, bands: int, lanes: int) -> Size:
    """As many as fit, in a round number, so that each band's share of a tile starts on a sector."""
    fitting = (tuning.STAGE_BYTES if bands <= tuning.BANDS_OF_A_SMALL_STAGE else tuning.LARGE_STAGE_BYTES) // row_bytes
    multiple = minimum(power_of_two(maximum(log2_ceiling(fitting + 1) - 3, 0)), WARP * lanes)
    return fitting - fitting % maximum(multiple, lanes)


def strided(chooser: Chooser, target: Target, form: Strided) -> Part | None:
    """A copy along narrow or odd axes, if that beats pointwise work. It needs to know their sizes."""
    itemsize = form.buffer.dtype.itemsize
    if not form.axes or any(is_free(size) for each in form.axes for size in each) or form.axes[-1][1] not in (0, 1):
        return None
    *outer, (run, step) = form.axes
    run_bytes, strides = run * itemsize, [stride * itemsize for _, stride in outer]
    steps = strides if step == 1 else []
    unit = next(size for size in (16, 8, 4, 2, 1) if size == itemsize or aligned(size, run_bytes, *steps))
    if unit >= 8 or (not outer and step == 0):
        return None
    if step == 0 or not aligned(unit, form.buffer.address):
        unit = itemsize
    short_runs = unit < 4 and aligned(8, form.buffer.address) and _repeated_short_runs(form.axes, itemsize)
    if (unit == itemsize == 4 and (len(form.axes) <= 3 or run_bytes >= tuning.LONG_RUN_BYTES)) or chooser.pick(
        "copy", ["strided", "vectors"]
    ) == "vectors":
        return None
    if short_runs:
        return _periodic(chooser, target, form.buffer, short_runs, 1, "Shuffled")
    if unit < 4 and step == 1 and outer and _can_splice(form.buffer, run_bytes):
        return Spliced(target, form, chooser.pick("spliced.items", tuning.SPLICED_ITEMS), far_repeat(target.tensor))
    axes = (*((extent, stride * itemsize // unit) for extent, stride in outer), (run_bytes // unit, step))
    return _periodic(chooser, target, form.buffer, axes, unit, "Gathered")


def _repeated_short_runs(given: Axes, itemsize: int) -> Axes | None:
    """The axes in bytes, if for long stretches the output is consecutive runs of the input, each repeated."""
    axes = [(extent, stride * itemsize) for extent, stride in given]
    run: Size = axes.pop()[0] * itemsize if given[-1][1] == 1 else itemsize
    if not axes or run > VECTOR_BYTES or axes[-1][1] != 0:
        return None
    if len(axes) > 1 and (axes[-2][1] != run or (len(axes) > 2 and axes[-2][0] * axes[-1][0] * run < tuning.STRETCH)):
        return None
    return (*axes, (run, 1)) if run > 1 else tuple(axes)


def _can_splice(source: Buffer, run_bytes: Size) -> bool:
    is_large = prefer(source.count * source.dtype.itemsize >= tuning.SMALLEST_SPLICED_BYTES)
    return is_large and prefer(run_bytes >= VECTOR_BYTES) and aligned(8, source.address)


def _periodic(chooser: Chooser, target: Target, source: Buffer, axes: Axes, unit: int, pattern: str) -> Periodic:
    period: Size = 1
    stretch: Size = 1
    for extent, _ in reversed(axes):
        period, stretch = stretch, stretch * extent
        if stretch >= tuning.STRETCH:
            break
    items, most_steps = tuning.PERIODIC_WORK[pattern, unit]
    most_steps = chooser.pick("periodic.steps", [most_steps, most_steps // 2, most_steps * 2])
    chunk = items * WARP * (VECTOR_BYTES if pattern == "Shuffled" else 4 // unit)
    chunks = ceiling_divide(target.buffer.count * source.dtype.itemsize // unit, chunk)
    # Together the warps step by whole periods, to which a chunk, being a power of two, lends its factors.
    multiple = period
    for _ in range(chunk.bit_length() - 1):
        multiple = multiple // (2 - multiple % 2)
    enough = tuning.filling(chooser.card, tuning.ENOUGH_WARPS)
    steps = minimum(maximum(chunks // enough, 1), most_steps * max(len(axes) - 2, 1))
    warps, repeat = round_up(4 * WARPS, multiple), far_repeat(target.tensor)
    return Periodic(target, source, axes, pattern, unit, items, chunk, period, stretch, warps, steps, repeat)
