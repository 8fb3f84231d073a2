"""Finds the runs of our nodes that no stock node has to come between."""

import contextlib
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.graph import editing
from ort_ops.graph.bodies import op_of
from ort_ops.ops.engine import HOST_SLOTS, View
from ort_ops.passes.engines.formulas import Formulas
from ort_ops.shapes import Facts


class Member(NamedTuple):
    """A node that can be a stage, with its inputs by position."""

    node: ir.Node
    op: ops.Op
    on_device: dict[int, ir.Value]
    on_host: dict[int, ir.Value]
    computed: dict[int, np.ndarray]
    measured: list[ir.Value]
    """The tensors from whose sizes those are computed."""


def stretches(graph: ir.Graph, facts: Facts, formulas: Formulas) -> list[list[Member]]:
    """A stock node runs before the stretch that it lies in, or after it if it needs one of its results."""
    found: list[list[Member]] = [[]]
    inside: set[ir.Value] = set()
    after: set[ir.Value] = set()
    on_host: set[ir.Value] = set()
    for node in graph:
        if (member := _member(node, facts, formulas)) is None:
            if any(value in inside or value in after for value in editing.values_read(node)):
                after.update(node.outputs)
            continue
        hosts = set(member.on_host.values())
        waits = not after.isdisjoint([*member.on_device.values(), *member.measured, *hosts])
        if waits or not inside.isdisjoint(hosts) or len(on_host | hosts) > HOST_SLOTS:
            found.append([])
            inside, after, on_host = set(), set(), set()
        found[-1].append(member)
        inside.update(node.outputs)
        on_host |= hosts
    return list(filter(None, map(_without_last_views, found)))


def _member(node: ir.Node, facts: Facts, formulas: Formulas) -> Member | None:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if node.domain != ops.DOMAIN or not all(facts.dtype(value) in dtypes.BY_ONNX_CODE for value in values):
        return None
    with contextlib.suppress(InvalidInput):
        member = Member(node, op_of(node), {}, {}, {}, [])
        for position, value in enumerate(node.inputs):
            if value is None:
                continue
            if position not in member.op.host_inputs:
                member.on_device[position] = value
            elif (terms := formulas.of(value)) is None:
                member.on_host[position] = value
            else:
                member.computed[position] = terms
                member.measured.extend(formulas.measured(value))
        return None if member.op.waits or len(set(member.on_host.values())) > HOST_SLOTS else member
    return None


def _without_last_views(stretch: list[Member]) -> list[Member]:
    """An engine would copy a view that it gives out, where a stock reshape copies only for the graph's outputs."""
    kept: list[Member] = []
    read: set[ir.Value] = set()
    for member in reversed(stretch):
        result = member.node.outputs[0]
        if not isinstance(member.op, View) or result in read or result.is_graph_output():
            kept.append(member)
            read.update(member.on_device.values(), member.measured)
    return [] if all(isinstance(member.op, View) for member in kept) else kept[::-1]
