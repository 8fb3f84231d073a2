"""Finds the steps that regions would compute again only after an output has overwritten their input's buffer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import chain

from ort_ops.graph import editing
from ort_ops.passes.bindings import Bindings, spread, union
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.units import Unit


def exposed(bindings: Bindings, units: Iterable[Unit]) -> set[Unit]:
    """The units that read an input which an output could overwrite."""
    return {unit for unit in units if bindings.awaiting(unit.nodes[0])}


def late_reads(bindings: Bindings, groups: Sequence[Group]) -> set[Unit]:
    """The units that some group computes again, with nothing to make it run before such an output is written."""
    memberships = Counter(unit for group in groups for unit in group.units)
    if not (repeated := exposed(bindings, (unit for unit, count in memberships.items() if count > 1))):
        return set()
    members = {node for unit in memberships for node in unit.nodes}
    waiting = bindings.own.copy()
    for node in bindings.graph:
        if node not in members:
            spread(waiting, union(bindings.dependents, node.outputs), editing.values_read(node))
    reads = {group: list(chain(*group.inputs())) for group in groups}
    writers = {value: group for group in groups for value in group.written}
    order = TopologicalSorter({group: [writers[v] for v in reads[group] if v in writers] for group in groups})
    late = set()
    for group in reversed(list(order.static_order())):
        later = union(waiting, group.written)
        spread(waiting, later, reads[group])
        late |= {unit for unit in group.units if unit in repeated and bindings.awaiting(unit.nodes[0]) & ~later}
    return late
