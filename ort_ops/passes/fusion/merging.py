"""Joins groups into kernels with several outputs: a value with its reader, and siblings with each other.

Every node and group has a position, and positions stay in topological order. Two groups merge only if one position
lies after all that they read and before all that reads them, so no cycle can arise.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Kind
from ort_ops.passes import cost
from ort_ops.passes.fusion.groups import Group
from ort_ops.shapes import Facts

# How far behind its inputs a host node stands.
_JUST_AFTER = 1e-3


def merge(graph: ir.Graph, groups: Sequence[Group], facts: Facts) -> list[Group]:
    """The groups that remain. Each now writes only what is read outside it."""
    return _Merger(graph, groups, facts).run()


class _Merger:
    def __init__(self, graph: ir.Graph, groups: Sequence[Group], facts: Facts) -> None:
        self.groups = groups
        self.facts = facts
        self.position: dict[Group | ir.Node, float] = {}
        self.writer: dict[ir.Value, Group | ir.Node] = {}
        self.readers: dict[ir.Value, set[Group | ir.Node]] = defaultdict(set)
        # The bytes written at each of the original positions.
        self.written_bytes: list[int] = []

        members = {node for group in groups for unit in group.units for node in unit.nodes}
        roots: Mapping[ir.Node | None, Group] = {group.written[0].producer(): group for group in groups}
        for index, node in enumerate(graph):
            self.written_bytes.append(0)
            if node in roots:
                self._enter(roots[node], index, self._reads(roots[node]), roots[node].written)
            elif node not in members:
                self._enter(node, index, list(editing.values_read(node)), node.outputs)
                if all(facts.on_host(value) for value in node.outputs):
                    self.position[node] = min(index, self._ready(list(editing.values_read(node))) + _JUST_AFTER)

    def _enter(self, item: Group | ir.Node, index: int, reads: list[ir.Value], writes: Sequence[ir.Value]) -> None:
        self.position[item] = index
        self.writer.update(dict.fromkeys(writes, item))
        self.written_bytes[index] = sum(cost.value_bytes(self.facts, value) for value in writes)
        for value in reads:
            self.readers[value].add(item)

    def _reads(self, group: Group) -> list[ir.Value]:
        sizes, tensors = group.inputs()
        return [*sizes, *tensors]

    def _ready(self, values: Sequence[ir.Value]) -> float:
        return max((self.position[self.writer[value]] for value in values if value in self.writer), default=-1)

    def run(self) -> list[Group]:
        last_reader: dict[ir.Value, Group] = {}
        previous = None
        for group in self.groups:
            if group.compacts or all(unit.kind is Kind.RESHAPE for unit in group.units):
                continue
            tensors = group.inputs()[1]
            candidates = [*map(self.writer.get, tensors), *map(last_reader.get, tensors), previous]
            for other in dict.fromkeys(candidates):
                if isinstance(other, Group) and other is not group and other in self.position:
                    self._try(other, group)
            last_reader.update(dict.fromkeys(group.inputs()[1], group))
            previous = group
        return [group for group in self.groups if group in self.position]

    def _try(self, other: Group, group: Group) -> None:
        """Moves `other` into `group`, if that is possible and pays."""
        pair, values = (other, group), [*other.written, *group.written]
        if other.compacts or any(len(self.readers[value]) > cost.MAX_MERGE_READERS for value in values):
            return
        written = [value for value in values if value.is_graph_output() or self.readers[value].difference(pair)]
        if len(written) > cost.MAX_OUTPUTS or not self._suit(other, group) or not group.has_room(other.units):
            return
        reads = [value for each in pair for value in self._reads(each)]
        if any(value in values for each in pair for value in each.inputs()[0]):
            return
        earliest = self._ready([value for value in reads if value not in values])
        outside = (reader for value in written for reader in self.readers[value] if reader not in pair)
        latest = min((self.position[reader] for reader in outside), default=math.inf)
        # As late as both allow, but no later than the later one was.
        wished = max(self.position[other], self.position[group])
        position = wished if wished < latest else (max(earliest, latest - 1) + latest) / 2
        if not earliest < position < latest or self._raises_peak(other, group, position):
            return

        group.units.update(other.units)
        group.written, group.row = written, group.row or other.row
        group.scattered |= other.scattered
        group.off_row |= other.off_row
        del self.position[other]
        self.position[group] = position
        self.writer.update(dict.fromkeys(values, group))
        for value in reads:
            self.readers[value].difference_update(pair)
        for value in self._reads(group):
            self.readers[value].add(group)

    def _suit(self, a: Group, b: Group) -> bool:
        """Whether one kernel does the work of both at least as fast."""
        passed = [(reader, value) for writer, reader in ((a, b), (b, a)) for value in self._passed(writer, reader)]
        if a.row is not None or b.row is not None:
            if a.moves_last_axis or b.moves_last_axis:  # The rows would be read across memory.
                return False
            if not passed or (a.row and b.row and a.row != b.row):
                return False
            if any(value in reader.off_row for reader, value in passed if (a if reader is b else b).row is not None):
                return False
        if passed:
            in_place = (
                value not in reader.scattered and self.facts.count(value) == a.count for reader, value in passed
            )
            return a.count == b.count and all(in_place)

        size = max(self._bytes(a.written), self._bytes(b.written))
        if size <= cost.SMALL_BYTES:
            return True
        if a.moves_last_axis != b.moves_last_axis:
            return False
        if any(len(unit.outputs) > 1 and unit in b.units for unit in a.units):
            return True
        if self._shared_bytes(a, b) >= size // 2:
            return a.count == b.count
        return size <= cost.UNRELATED_MERGE_BYTES and self._extents(a) == self._extents(b)

    def _extents(self, group: Group) -> list[int]:
        """Counts that are equal by chance need not be in a real run. Equal extents mostly are."""
        return sorted(size for size in self.facts.guess(group.written[0]) or () if size != 1)

    def _passed(self, writer: Group, reader: Group) -> list[ir.Value]:
        return [value for value in writer.written if reader in self.readers[value]]

    def _bytes(self, values: Sequence[ir.Value]) -> int:
        return sum(cost.value_bytes(self.facts, value) for value in values)

    def _shared_bytes(self, a: Group, b: Group) -> int:
        return self._bytes([value for value in a.inputs()[1] if b in self.readers[value]])

    def _raises_peak(self, a: Group, b: Group, position: float) -> bool:
        """Whether a tensor would newly be alive while a larger one is made, which is where memory peaks."""
        for group, partner in ((a, b), (b, a)):
            start, stop = sorted((self.position[group], position))
            tensors = group.inputs()[1]
            # Moving earlier holds the outputs longer and may free the inputs; moving later does the reverse.
            freed = self._bytes([value for value in tensors if self._dies_by(value, start, (group, partner))])
            growth = self._bytes(group.written) - freed
            growth = growth if position < self.position[group] else -growth
            if growth <= cost.SMALL_BYTES:
                continue
            if stop - start > cost.MAX_MERGE_DISTANCE:
                return True
            between = self.written_bytes[math.floor(start) + 1 : math.ceil(stop)]
            if max(between, default=0) > self._bytes(group.written):
                return True
        return False

    def _dies_by(self, value: ir.Value, position: float, pair: tuple[Group, Group]) -> bool:
        """Whether `value` is freed at `position`, but for the pair's reads."""
        readers = self.readers[value]
        if value not in self.writer or len(readers) > cost.MAX_MERGE_READERS:
            return False
        return all(reader in pair or self.position[reader] <= position + 1 for reader in readers)
