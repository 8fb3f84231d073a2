"""Undoes the detour by which PyTorch's exporter transposes attention's keys: through three axes, and back.

Its -1 and its sizes that may be 0 hide from shape inference that the keys keep their sizes.
"""

from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.patterns import ANY, op
from ort_ops.passes.state import State
from ort_ops.symbolic.site import attribute

_DETOUR = op("Reshape", ANY.named("keys"), ANY.named("flat")) >> op("Transpose") >> op("Reshape", ANY.named("back"))


def straighten(state: State, leave: Container[ir.Node]) -> bool:
    facts, changed = state.facts, False
    for node in list(editing.all_nodes(state.model.graph)):
        match = _DETOUR.find(node, facts)
        if match is None or any(each in leave or each.graph is not node.graph for each in match.nodes):
            continue
        keys, flat, back = (match.values[name] for name in ("keys", "flat", "back"))
        dims, targets = facts[keys].dims or (), [facts[each].contents for each in (flat, back)]
        given = [None if each is None else tuple(each.ravel().tolist()) for each in targets]
        is_swap = tuple(attribute(match.nodes[1], "perm", ())) == (0, 2, 1)
        if len(dims) > 2 and is_swap and given == [(-1, *dims[-2:]), (*dims[:-2], dims[-1], dims[-2])]:
            last = len(dims) - 1
            write = editing.NodeWriter()
            swapped = write("Transpose", keys, perm=[*range(last - 1), last, last - 1])
            write.name_after(node, state.bodies.names)
            editing.splice(match.nodes, write.nodes, node.outputs, [swapped])
            facts[swapped] = facts[node.outputs[0]]
            changed = True
    return changed
