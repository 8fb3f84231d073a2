"""Takes the groups that would not pay alone, where a stock node in their place would cut an engine."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from ort_ops import ops
from ort_ops.passes.fusion import regions
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.units import Unit
from ort_ops.shapes import Facts


def for_engine(graph: ir.Graph, units: Sequence[Unit], groups: Sequence[Group], facts: Facts) -> list[Group]:
    """Groups are joined by what they read and write. Those joined to a stage, or to enough of each other, are taken."""
    every = [*groups, *_lone_reshapes(units, groups, facts)]
    links: dict[Hashable, list[Hashable]] = {}
    for group in every:
        for value in (*group.written, *(value for value in group.inputs()[1] if value.producer())):
            links.setdefault(value, []).append(group)
            links.setdefault(group, []).append(value)
    stages = [node for node in graph if node.domain == ops.DOMAIN]
    anchors = {*regions.worthwhile(groups, facts), *(x for node in stages for x in (*node.inputs, *node.outputs))}
    taken: set[Hashable] = set()
    while links:
        joined = _take_joined(links)
        launches = sum(isinstance(each, Group) and not all(unit.is_alias for unit in each.units) for each in joined)
        if launches > 1 or not joined.isdisjoint(anchors):
            taken |= joined
    return [group for group in every if group in taken and not regions.would_run_on_cpu(group, facts)]


def _take_joined(links: dict[Hashable, list[Hashable]]) -> set[Hashable]:
    """Removes one connected part."""
    first, pending = links.popitem()
    joined = {first}
    while pending:
        joined.add(each := pending.pop())
        pending += links.pop(each, ())
    return joined


def _lone_reshapes(units: Sequence[Unit], groups: Sequence[Group], facts: Facts) -> list[Group]:
    """Those that grouping has left to stock, where they cost nothing."""
    members = {node for unit in units for node in unit.nodes}
    written = {value for group in groups for value in group.written}
    read = {value for group in groups for value in group.inputs()[1]}
    found = []
    for unit in reversed(units):
        value = unit.outputs[0]
        is_read = value in read or value.is_graph_output() or not members.issuperset(value.consumers())
        if unit.is_alias and is_read and value not in written:
            found.append(Group([value], facts.count(value), units={unit: None}))
            read.update(source for _, source in unit.tensors)
    return found[::-1]
