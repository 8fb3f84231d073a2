"""Decides, from the last node to the first, whether each value is written to memory or computed where it is read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Kind, Trait
from ort_ops.passes import cost
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.units import Unit
from ort_ops.schedule.tuning import LONGEST_HELD_ROW
from ort_ops.shapes import Facts

# The path of a value that is read at the position being written.
_IN_PLACE = 0
# These have kernels of their own.
_WRITTEN_WHOLE = (Kind.SCAN, Kind.SCATTER)


class _Read(NamedTuple):
    """How one region reads a value at one index."""

    group: Group
    path: int
    times: float
    # Each row that the region writes reads one row of the value, its own.
    by_row: bool
    # How often it is computed for each read: a Concat computes all its parts, and then picks one.
    repeats: float = 1
    # How often its code is written out, since windows are unrolled.
    taps: int = 1


class _Cone(NamedTuple):
    """What one element of a value costs, with all the steps before it that would come along."""

    instructions: float
    loaded_bytes: float
    # For a value with one element a row: the length of the rows that it was reduced from.
    reduced_row: int | None = None


def form_groups(graph: ir.Graph, units: Sequence[Unit], facts: Facts, once: Container[Unit]) -> list[Group]:
    """Groups for the units of one graph, in its order. Each writes the outputs of one unit.

    The units in `once` are computed by no group but their own.
    """
    return _Grouper(graph, units, facts, once).run()


class _Grouper:
    def __init__(self, graph: ir.Graph, units: Sequence[Unit], facts: Facts, once: Container[Unit]) -> None:
        self.units = units
        self.once = once
        self.facts = facts
        self.reads: dict[ir.Value, dict[tuple[Group, int], _Read]] = defaultdict(dict)
        self.paths: dict[Hashable, int] = {}
        self.cones: dict[ir.Value, _Cone] = {}
        # For each node, the number of stock kernels that run before it; for each value, that of its last reader.
        self.clock: dict[ir.Node | None, int] = {}
        self.last_read: dict[ir.Value | None, int] = {}
        members, kernels = {node for unit in units for node in unit.nodes}, 0
        for node in graph:
            self.clock[node] = kernels
            self.last_read.update(dict.fromkeys(node.inputs, kernels))
            kernels += node not in members and not all(map(facts.on_host, node.outputs))
        as_data = Counter(value for unit in units for _, value in unit.tensors)
        self.shared = {value for unit in units for value in unit.outputs if len(value.consumers()) > 1}
        # The values that something other than a region's kernel reads.
        self.stored = {
            value
            for unit in units
            for value in unit.outputs
            if value.is_graph_output() or editing.use_count(value) > as_data[value]
        }

    def run(self) -> list[Group]:
        for unit in self.units:
            self._estimate(unit)
        groups = [group for unit in reversed(self.units) if (group := self._place(unit))]
        return groups[::-1]

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.facts.guess(value) or ()

    def _last(self, value: ir.Value) -> int:
        return (1, *self._shape(value))[-1]

    def _count(self, value: ir.Value) -> int:
        return max(self.facts.count(value), 1)

    def _estimate(self, unit: Unit) -> None:
        for output in unit.outputs:
            instructions = float(unit.form.cost + unit.form.moves_last_axis * cost.STRIDED_READ_INSTRUCTIONS)
            loaded, row = 0.0, None
            for value in dict.fromkeys(value for _, value in unit.tensors):
                size, ratio = cost.item_bytes(self.facts, value), self._count(value) / self._count(output)
                cone = self.cones.get(value)
                if self._last(output) == 1:
                    row = row or (unit.row if unit.kind is Kind.REDUCTION else cone and cone.reduced_row)
                if cone is None or value in self.stored or value in self.shared:
                    cone = _Cone(0, size)
                weight = float(unit.form.taps if value is unit.form.operands[0] else 1)
                if unit.kind is Kind.JOIN or (unit.kind is Kind.REDUCTION and ratio > 1):
                    weight = ratio
                elif ratio < 1:  # Were it costly, it would be written at its own small size.
                    cone = _Cone(0, size * cost.CACHED_READ / (cost.LANES if self._last(value) == 1 else 1))
                instructions += cone.instructions * weight
                loaded += cone.loaded_bytes * weight
            if unit.kind in _WRITTEN_WHOLE:  # Its readers find it in memory.
                instructions, loaded, row = 0, cost.item_bytes(self.facts, output), None
            self.cones[output] = _Cone(instructions, loaded, row or None)

    def _place(self, unit: Unit) -> Group | None:
        """Adds the unit to the groups that compute its outputs on the spot. Returns a new group for the others."""
        written = []
        all_reads = {value: list(self.reads.pop(value, {}).values()) for value in unit.outputs}
        for value, reads in all_reads.items():
            # Even a broadcast that must be written is cheaper to make again than to read.
            may_inline = unit not in self.once and (value not in self.stored or unit.has(Trait.BROADCAST))
            inlined = may_inline and self._can_inline(unit, reads) and self._should_inline(unit, value, reads)
            for read in reads if inlined else ():
                self._join(unit, value, read)
            if value in self.stored or (reads and not inlined):
                written.append(value)
        # A region that holds a Split computes each part that it reads, even one that is written too.
        for value in written:
            for read in all_reads[value]:
                if unit in read.group.units:
                    self._join(unit, value, read)
        sources = [value for _, value in unit.tensors]
        is_dead = not any(map(editing.is_read, unit.outputs))
        # A stock reshape copies nothing, so its shared input is written in its stead.
        if is_dead or (written and unit.is_alias and any(editing.use_count(value) > 1 for value in sources)):
            self.stored.update(sources)
            return None
        if not written:
            return None
        group = Group(written, self._count(written[0]))
        for value in written:
            self._join(unit, value, _Read(group, _IN_PLACE, self._count(value), unit.kind is not Kind.COMPACTION))
        return group

    def _can_inline(self, unit: Unit, reads: list[_Read]) -> bool:
        paths = Counter(read.group for read in reads)
        if unit.kind is Kind.COMPACTION or max(paths.values(), default=0) > cost.MAX_PATHS:
            return False
        if not all(group.has_room([unit]) for group in paths):
            return False
        for read in reads:
            if read.taps > 1 and (unit.form.taps > 1 or read.taps * len(read.group.units) > cost.MAX_UNROLLED_STEPS):
                return False
        if unit.kind in _WRITTEN_WHOLE:  # Each region would run its kernels again.
            return len(paths) <= 1
        if unit.form.moves_last_axis:  # A reduction would read its rows across memory.
            return all(group.row is None for group in paths)
        if unit.kind is not Kind.REDUCTION or not reads:
            return True
        read, *others = reads
        group = read.group
        if others or unit.across or group.compacts or group.moves_last_axis or not unit.form.keeps_axes:
            return False
        # Reshapes leave each row of a norm where it was, whatever they make the last axis.
        counts = {self._count(value) for value in (*unit.outputs, *(value for _, value in unit.tensors[:1]))}
        if read.path == _IN_PLACE and counts == {group.count}:
            return group.row in (None, unit.row)
        return read.by_row and (group.row or self._last(group.written[0])) in (1, unit.row)

    def _should_inline(self, unit: Unit, value: ir.Value, reads: list[_Read]) -> bool:
        count, size, cone = self._count(value), cost.item_bytes(self.facts, value), self.cones[value]
        if self._holds_memory(unit, value, reads):
            return False
        if unit.kind in (Kind.RESHAPE, *_WRITTEN_WHOLE) or unit.has(Trait.VIEW | Trait.BROADCAST):
            return True
        computing = cone.instructions / cost.INSTRUCTIONS_PER_BYTE
        wasted = computing * sum(read.times * (read.repeats - 1) for read in reads)
        if sum(read.times for read in reads) <= count:
            return wasted <= cost.LAUNCH_BYTES + 2 * count * size
        is_trivial = unit.kind is Kind.POINTWISE and unit.form.cost <= cost.TRIVIAL_INSTRUCTIONS
        if is_trivial and sum(cost.item_bytes(self.facts, source) for _, source in unit.tensors) < size:
            return True

        times: dict[Group, float] = defaultdict(float)
        for read in reads:
            times[read.group] += read.times
        rides_along = any(group.count == count and value not in group.scattered for group in times)
        if rides_along and cone.loaded_bytes > size * cost.WORTH_KEEPING_RATIO:
            return False
        inline = sum(cost.read_bytes(each, count, cone.loaded_bytes) + each * computing for each in times.values())
        reading = sum(cost.read_bytes(each, count, size) for each in times.values())
        return inline + wasted <= cost.LAUNCH_BYTES + count * (cone.loaded_bytes + computing + size) + reading

    def _holds_memory(self, unit: Unit, value: ir.Value, reads: list[_Read]) -> bool:
        """Whether inlining would keep more bytes alive than `value` has, and for long."""
        until = max((self.clock[read.group.written[0].producer()] for read in reads), default=0)
        held = {
            source
            for _, source in unit.tensors
            if source.producer() in self.clock and until - self.last_read[source] > cost.MAX_HOLD_KERNELS
        }
        held_bytes = sum(cost.value_bytes(self.facts, each) for each in held)
        return held_bytes > cost.value_bytes(self.facts, value) + cost.MAX_HOLD_BYTES

    def _join(self, unit: Unit, output: ir.Value, read: _Read) -> None:
        """Makes `unit` a member of the group that reads its `output`, which then reads the unit's operands."""
        group = read.group
        group.units[unit] = None
        if unit.kind is Kind.REDUCTION:
            group.row = unit.row
        for position, value in unit.tensors:
            through = self._through(unit, output, position, value, read)
            share = self._count(value) / self._count(output) if unit.kind is Kind.JOIN else 1
            known = self.reads[value].get((group, through.path), through)
            times, repeats = max(known.times, through.times), max(known.repeats, read.repeats / share)
            taps = max(known.taps, read.taps * (unit.form.taps if position == 0 else 1))
            through = _Read(group, through.path, times, known.by_row and through.by_row, repeats, taps)
            self.reads[value][group, through.path] = through
            if through.path != _IN_PLACE:
                group.scattered.add(value)
            if not through.by_row:
                group.off_row.add(value)

    def _through(self, unit: Unit, output: ir.Value, position: int, value: ir.Value, read: _Read) -> _Read:
        """How `value` is read, as an operand of `unit`, when the unit's `output` is read in the given way."""
        group, path, times, by_row, *_ = read
        count, total = self._count(value), self._count(output)
        keeps_last_axis = self._last(value) == self._last(output)
        if unit.kind is Kind.COMPACTION:
            return _Read(group, path, count, False)
        if unit.kind in _WRITTEN_WHOLE:
            return _Read(group, self._path(output), count, False)
        if unit.kind is Kind.REDUCTION and position == 0:
            sweeps = cost.SWEEPS if (unit.across or unit.row > LONGEST_HELD_ROW) and count == total else 1
            return _Read(group, path, sweeps * times * count / total, by_row and not unit.across)
        if unit.kind is Kind.RESHAPE:
            return _Read(group, path, times, by_row and keeps_last_axis)
        if unit.kind in (Kind.POINTWISE, Kind.REDUCTION):
            if count == total:
                return read
            if self._last(value) == 1 and not keeps_last_axis:
                cone = self.cones.get(value)
                if by_row and cone and cone.reduced_row == self._last(output) and count * cone.reduced_row == total:
                    return _Read(group, path, times * count / total, True)
                times = max(times / cost.LANES, times * count / total)
            return _Read(group, self._path(path, self._shape(value), self._shape(output)), times, False)
        if unit.kind is Kind.JOIN:
            times = times * count / total
        elif unit.kind is Kind.GATHER and position == 1:
            times = max(times / cost.LANES, times * count / total)
        elif position == 0:
            times *= unit.form.taps
        by_row = by_row and unit.form.moves_rows and keeps_last_axis
        return _Read(group, self._path(path, output, position), times, by_row)

    def _path(self, *key: Hashable) -> int:
        return self.paths.setdefault(key, len(self.paths) + 1)
