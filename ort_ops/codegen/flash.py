"""Writes attention that stores no scores: a survey of the mask, the kernel itself, and a merge of shared rows."""

from typing import NamedTuple

from ort_ops.codegen.flash_glue import Operand, Score, store_function
from ort_ops.codegen.kernel import C_TYPES, Device, Divisor, Kernel, block
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Size, ceiling_divide, indicator, maximum, minimum, prefer, product, round_up
from ort_ops.ops.attention import Problem
from ort_ops.schedule import flash, tuning
from ort_ops.schedule.card import WARP, WARPS
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.flash import STRIP, Heads, Tiling

_MARK_BYTES = STRIP * 4 * 4  # Of one strip and tile.
_MERGE_THREADS = 64


class _Findings(NamedTuple):
    """As in heads.cuh."""

    kinds: Size = 0
    marks: Size = 0
    suspects: Size = 0
    tiles: Size = 0
    outer_step: Size = 0
    strip_step: Size = 0


_NO_FINDINGS = _Findings()


class Flash:
    """The launches of one problem."""

    def __init__(self, chooser: Chooser, problem: Problem, heads: Heads, tiling: Tiling) -> None:
        self._chooser, self._problem, self._heads, self._tiling = chooser, problem, heads, tiling
        self._keys, self._values = Operand(heads, problem.keys), Operand(heads, problem.values)
        self._score = Score(heads, problem, by_twos=tiling.key_warps == 1)  # A growing cache keeps its kernel.
        self._tiles = ceiling_divide(heads.keys, tiling.tile)

    def write(self, device: Device, caches: tuple[Buffer, Buffer] | None = None) -> None:
        """With `caches`, it also stores the keys and the values there."""
        heads, tiling, problem = self._heads, self._tiling, self._problem
        output = Buffer(heads.dtype, device.output(0, heads.dtype, problem.shape), product(problem.shape))
        findings = self._survey(device)
        kernel = Kernel(tiling.threads, tiling.resident, prefetches=True, cluster=tiling.cluster)
        kernel.include("mma", "wgmma", "cluster", "inbox", "heads", "flash_blocks", "flash_products", "flash_rows")

        share = flash.tiles_a_share(self._chooser, heads, tiling)
        own_tiles = ceiling_divide(self._tiles, tiling.cluster) if share is None else share
        shares = tiling.cluster if share is None else maximum(ceiling_divide(self._tiles, share), 1)
        partials = shared_bytes = tiling.shared_bytes(heads, own_tiles)
        shared_bytes += tiling.inbox_bytes(heads, minimum(heads.rows, tiling.rows))
        if share is not None:
            partials = device.scratch(maximum(self._partial_bytes(kernel, shares) * minimum(shares - 1, 1), 1))

        section = flash.units_a_section(heads, self._score.gate_by_query)
        row_tiles = ceiling_divide(heads.rows, tiling.rows)
        grid = [*self._fields(kernel), Divisor(shares), Divisor(section), Divisor(row_tiles), heads.units]
        grid += [self._tiles, own_tiles, partials]
        kernel.define(self._constants(findings is not _NO_FINDINGS, merges=share is not None, keeps=caches is not None))
        lines = [
            *Operand(heads, problem.queries, is_queries=True).fetch(kernel, "queries"),
            *self._keys.define(kernel, "keys", caches and caches[0]),
            *self._values.define(kernel, "values", caches and caches[1]),
            *self._score.open(kernel),
            *self._score.exact(kernel),
            *store_function(kernel, heads, problem, output),
            f"flash::attend(block, {kernel.structure('flash::Grid', grid)}, {kernel.structure('Findings', findings)},",
            "              fetch_queries, keys, values, open, exact, store_chunk);",
        ]
        kernel.add("flash", round_up(heads.units, section) * row_tiles * shares, lines, shared_bytes)
        kernel.launch(device)
        if share is not None:
            self._merge(device, output, partials, shares)

    def _fields(self, kernel: Kernel) -> list[Size | Divisor]:
        """Those of `Heads` in heads.cuh."""
        heads = self._heads
        for bound in (heads.units, heads.rows, heads.keys):
            kernel.covers(bound)
        return [Divisor(heads.heads), Divisor(heads.group), heads.rows, heads.keys]

    def _partial_bytes(self, kernel: Kernel, shares: Size) -> Size:
        size = self._heads.units * self._heads.rows * shares * flash.partial_bytes(self._tiling.width(self._heads))
        kernel.covers(size // 4)
        return size

    @property
    def _guard(self) -> int:
        """As heads.cuh numbers them."""
        return 1 if self._problem.guarded else 2 if self._problem.zeroes_shut_rows else 0

    def _constants(self, is_surveyed: bool, merges: bool, keeps: bool) -> list[str]:
        heads, tiling, parts = self._heads, self._tiling, self._score.parts
        numbers = {
            "SIZE": heads.size,
            "VALUE_SIZE": heads.value_size,
            "WIDTH": tiling.width(heads),
            "KEY_WARPS": tiling.key_warps,
            "KEYS": tiling.keys,
            "STAGES": tiling.stages,
            "IN_GROUPS": tiling.in_groups,
            "HOLDS": tiling.holds,
            "CLUSTER": tiling.cluster,
            "MERGES": merges,
            "KEEPS": keeps,
            "PLAIN": self._keys.is_plain and self._values.is_plain,
            "EXACT_COLUMNS": flash.exact_columns(self._chooser, heads, tiling),
            "GUARD": self._guard,
            "QUICKENS": is_surveyed or (parts.gate is None and flash.takes_short_cuts(self._chooser, heads, tiling)),
            "SURVEYED": is_surveyed,
            "PRESUMES": is_surveyed and tiling.stages == 2 and prefer(self._tiles <= WARP),
            "LINEAR": self._score.is_linear,
            # Where only rows of minus infinity give 0, a query that is NaN shows even in a row that is shut.
            "FINAL": parts.final and not self._problem.zeroes_shut_rows,
        }
        lines = [f"typedef {C_TYPES[heads.dtype]} T;", f"constexpr f32 FACTOR = {parts.factor:.9e}f;"]
        return block("namespace flash", lines + [f"constexpr u32 {name} = {int(n)};" for name, n in numbers.items()])

    def _survey(self, device: Device) -> _Findings:
        heads, score, tiles = self._heads, self._score, self._tiles
        wanted = 0 if score.parts.gate is None else flash.surveys(self._chooser, heads, self._tiling)
        if prefer(wanted == 0):
            return _NO_FINDINGS
        outer = heads.outer if score.gate_by_outer else 1
        queries = heads.queries if score.gate_by_query else 1
        strips = ceiling_divide(queries, STRIP)
        entries, unit_tiles = outer * strips * tiles * wanted, heads.units * tiles * wanted
        marked = indicator(heads.keys <= tuning.MOST_MARKED_KEYS) if score.gate_by_query else 1
        mark_bytes = entries * marked * _MARK_BYTES
        address = device.scratch(maximum(mark_bytes + entries + unit_tiles, 1))
        kinds = address + mark_bytes
        steps = strips * tiles * score.gate_by_outer, tiles * score.gate_by_query
        findings = _Findings(kinds * wanted, address * marked, kinds + entries, tiles, *steps)

        kernel, keys = Kernel(), self._tiling.keys
        kernel.include("heads")
        for bound in (mark_bytes // 4, entries, unit_tiles):
            kernel.covers(bound)
        found, by_tiles, gate = kernel.structure("Findings", findings), kernel.divisor(tiles), score.gate(kernel)
        sizes = f"{kernel.divisor(strips)}, {kernel.size(entries)}, {kernel.size(queries)}"
        call = f"survey_mask<{keys}>(block, {found}, {by_tiles}, {sizes}, gate);"
        kernel.add("survey", ceiling_divide(entries, WARPS), [*gate, call])
        sizes = f"{kernel.structure('Heads', self._fields(kernel))}, {by_tiles}, {kernel.size(strips)}"
        lines = [
            *gate,
            *self._keys.read(kernel, "read_keys"),
            *self._values.read(kernel, "read_values"),
            f"survey_operands<{C_TYPES[heads.dtype]}, {keys}, {heads.size}, {heads.value_size}>(block, {found},",
            f"    {sizes}, gate, read_keys, read_values);",
        ]
        kernel.add("survey", unit_tiles, lines)
        kernel.launch(device)
        return findings

    def _merge(self, device: Device, output: Buffer, partials: Size, shares: Size) -> None:
        heads, width, kernel = self._heads, self._tiling.width(self._heads), Kernel(_MERGE_THREADS)
        kernel.include("heads")
        rows = heads.units * heads.rows
        self._partial_bytes(kernel, shares)
        sizes = [
            kernel.structure("Heads", self._fields(kernel)),
            kernel.divisor(heads.rows),
            kernel.size(rows),
            kernel.size(shares),
        ]
        lines = [
            *store_function(kernel, heads, self._problem, output),
            f"merge<{C_TYPES[heads.dtype]}, {heads.value_size}, {width}, {self._guard}>(",
            f"    block, {', '.join(sizes)}, {kernel.pointer(partials, 'f32')}, store_chunk);",
        ]
        threads = rows * ceiling_divide(heads.value_size, heads.lanes) * minimum(shares - 1, 1)
        kernel.add("merge", ceiling_divide(threads, _MERGE_THREADS), lines)
        kernel.launch(device)
