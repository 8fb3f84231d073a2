"""Chooses between cuBLASLt and the tiles of many_rows.cuh, by estimates of their nanoseconds.

A product whose largest tiles take several waves of blocks is bound by arithmetic, and a smaller one mostly by latency.
Each kind has its own tiles and estimates.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

from ort_ops.indexmap.sizes import Size, assume, ceiling_divide, maximum, minimum, value_of
from ort_ops.schedule import tuning
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.many_rows import PANEL, ManyRows, Tile

_LIBRARY = "library"
_TILES_IN_WAVES = [Tile(2, panels) for panels in tuning.STAGE_NANOSECONDS]
_TILES_IN_ONE_WAVE = [*(Tile(*each) for each in tuning.LONE_STAGE_NANOSECONDS), Tile(1, 1, cluster=2)]


def best_tiling(chooser: Chooser, largest: ManyRows, finished: Collection[int]) -> ManyRows | None:
    """None where the library is the better choice. It would make the outputs of the `finished` products by itself."""
    is_one_wave = largest.shares <= largest.card.multiprocessors
    tiles = _TILES_IN_ONE_WAVE if is_one_wave else _TILES_IN_WAVES
    tilings = {str(tile): replace(largest, tile=tile) for tile in tiles if tile.panels % largest.members == 0}
    own, library = (_in_one_wave, _library_in_one_wave) if is_one_wave else (_in_waves, _library_in_waves)
    costs = {name: own(tiling) for name, tiling in tilings.items()} | {_LIBRARY: library(largest, finished)}
    ranked = sorted(costs, key=lambda each: value_of(costs[each]))
    rivals = [each for each in ranked if value_of(costs[each]) <= value_of(costs[ranked[0]]) * tuning.PLAUSIBLE_COST]
    if not is_one_wave and len(largest.rights) == len(finished) == 1:
        rivals = [_LIBRARY, ranked[0]]  # One call has more shapes of tile to choose from, and is seldom slower.
    else:  # The plan serves all the rows for which its choice is about the best.
        least = functools.reduce(minimum, costs.values())
        assume(costs[ranked[0]] <= least + least // 32)
    return tilings.get(chooser.pick("many_rows.tile", rivals))


def _in_waves(tiling: ManyRows) -> Size:
    panels = tiling.tile.panels
    tile = tiling.depth // PANEL * tuning.STAGE_NANOSECONDS[panels] + panels * tuning.PANEL_NANOSECONDS
    return ceiling_divide(tiling.shares, tiling.card.multiprocessors) * tile + tuning.MANY_ROWS_START_NANOSECONDS


def _in_one_wave(tiling: ManyRows) -> Size:
    """A tiling that would need more pays its start again for each."""
    tile, multiprocessors = tiling.tile, tiling.card.multiprocessors
    wave_bytes = minimum(tiling.shares, multiprocessors) * tiling.stage_bytes
    crowded = wave_bytes // (tuning.L2_BYTES_A_NANOSECOND * multiprocessors)
    stage = maximum(tuning.LONE_STAGE_NANOSECONDS[tile.teams, tile.panels], crowded)
    ends = tuning.WAVE_NANOSECONDS + tile.summed_panels * tuning.PANEL_NANOSECONDS
    return ceiling_divide(tiling.shares, multiprocessors) * (tiling.depth // PANEL * stage + ends)


def _library_in_waves(tiling: ManyRows, finished: Collection[int]) -> Size:
    columns, moved = _library_columns(tiling, finished)
    sums = tiling.rows * columns * (tiling.inner + tuning.LIBRARY_STORE_TERMS)
    launches = len(tiling.rights) + (moved > 0)
    multiplying = sums // (tuning.LIBRARY_TERMS_A_NANOSECOND * tiling.card.multiprocessors)
    return launches * tuning.LAUNCH_NANOSECONDS + multiplying + tiling.rows * moved // tuning.HALVES_A_NANOSECOND


def _library_in_one_wave(tiling: ManyRows, finished: Collection[int]) -> Size:
    columns, moved = _library_columns(tiling, finished)
    calls = len(tiling.rights) * (tuning.LONE_CALL_NANOSECONDS + min(tiling.inner, tuning.LIBRARY_UNCUT_DEPTH))
    terms = (tiling.rows + tuning.LIBRARY_WEIGHT_ROWS) * columns * tiling.inner
    after = tuning.PASS_NANOSECONDS + tiling.rows * moved // tuning.CACHED_HALVES_A_NANOSECOND if moved else 0
    return calls + terms // (tuning.LONE_TERMS_A_NANOSECOND * tiling.card.multiprocessors) + after


def _library_columns(tiling: ManyRows, finished: Collection[int]) -> tuple[int, int]:
    """Those that the calls make, and those that a kernel moves to finish the rest."""
    columns = sum(group.columns * len(group.members) for group in tiling.groups)
    moved = sum(g.columns * (len(g.members) + len(g.outputs)) for g in tiling.groups if g.members[0] not in finished)
    return columns, moved
