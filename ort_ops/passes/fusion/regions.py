"""Turns the chosen groups into Fused nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.bodies import Bodies, make_node
from ort_ops.ops.engine import View
from ort_ops.ops.fused import HOST_SLOTS, Fused, Program, Step
from ort_ops.passes import cost
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.units import Unit
from ort_ops.passes.report import FusedRegion
from ort_ops.passes.single_nodes import lowering, selection
from ort_ops.shapes import Facts


def worthwhile(groups: Sequence[Group], facts: Facts) -> list[Group]:
    """The groups that beat their stock nodes."""
    memberships = Counter(unit for group in groups for unit in group.units)
    return [group for group in groups if _gains(group, memberships) and not would_run_on_cpu(group, facts)]


def _kernels(group: Group) -> list[Unit]:
    return [unit for unit in group.units if not unit.is_alias]


def _gains(group: Group, memberships: Counter[Unit]) -> bool:
    kernels = _kernels(group)
    if len(kernels) != 1:
        return bool(kernels)
    (unit,) = kernels
    if memberships[unit] > 1 and len(unit.outputs) > 1:  # The stock node would copy the other parts too.
        return True
    # One of the five is judged later, and then becomes the domain's own node.
    return not lowering.is_candidate(unit.nodes[0]) and selection.judge_speed(unit.site, unit.form).take


def would_run_on_cpu(group: Group, facts: Facts) -> bool:
    """Whether ORT would take the Fused node for shape arithmetic, since it reads nothing that the GPU made."""
    sizes, tensors = group.inputs()
    if not all(value.is_graph_input() for value in sizes) or not any(facts[value].host for value in tensors):
        return False
    return all(facts.on_host(value) or value.is_graph_input() for value in tensors)


def replace(
    graph: ir.Graph, groups: Sequence[Group], facts: Facts, bodies: Bodies, *, name_sizes: bool
) -> list[FusedRegion]:
    """Adds a Fused node for each group, which takes over the readers of its outputs.

    The original nodes are left for a sweep, and the graph for a sort. `name_sizes` writes the names of dynamic sizes
    into `value_info`. ORT's optimiser needs them, but ORT then holds a buffer from the first tensor of a shape
    to the last, which raises peak memory.
    """
    order = {node: index for index, node in enumerate(graph)}
    regions = []
    outputs: list[tuple[ir.Value, ir.Value]] = []
    for group in groups:
        group.units = dict.fromkeys(sorted(group.units, key=lambda unit: order[unit.nodes[0]]))
        members = [node for unit in group.units for node in unit.nodes]
        sizes, tensors = group.inputs()
        inputs = [*sizes, *[None] * (HOST_SLOTS - len(sizes)), *tensors]
        is_view = not _kernels(group) and len(tensors) == len(group.written) == 1
        op = (View if is_view else Fused)(program(group).encode())
        node = make_node(op, inputs, len(group.written), bodies.names.node(f"{editing.label(members[-1])}/fused"))
        bodies.attach(node, members, inputs, group.written, constant=facts.constant)
        for old, new in zip(group.written, node.outputs, strict=True):
            new.name = bodies.names.value(f"{old.name}/unfused")
        graph.insert_after(members[-1], node)
        outputs += zip(group.written, node.outputs, strict=True)
        labels, op_types = zip(*((editing.label(member), member.op_type) for member in members), strict=True)
        regions.append(FusedRegion(str(node.name), labels, op_types, _bytes_saved(group, facts)))
    # Only now, since each body is copied from nodes that still read the original values.
    for old, new in outputs:
        hand_over(old, new, facts, name_sizes)
    return regions


def program(group: Group, order: Sequence[ir.Value] | None = None) -> Program:
    """`order` is that of its device inputs, if not the group's own."""
    sizes, tensors = group.inputs()
    tensors = list(order or tensors)
    units = [part for unit in group.units for part in unit.parts or [unit]]
    given = (each for unit in units for each in unit.form.operands)
    constants = {_key(each): each for each in given if isinstance(each, np.ndarray)}
    results = [each for unit in units for each in unit.outputs]
    on_host = {value: number for number, value in enumerate(sizes)}
    numbers = {key: number for number, key in enumerate([*tensors, *constants, *results], len(sizes))}
    steps = []
    for unit in units:
        as_data = dict(unit.tensors)
        operands: list[int | None] = []
        for position, each in enumerate(unit.form.operands):
            if isinstance(each, ir.Value):
                operands.append(numbers[each] if position in as_data else on_host[each])
            else:
                operands.append(None if each is None else numbers[_key(each)])
        steps.append(Step(unit.form.op_type, tuple(operands), unit.form.attributes, len(unit.outputs)))
    outputs = tuple(numbers[value] for value in group.written)
    return Program(len(sizes), len(tensors), tuple(constants.values()), tuple(steps), outputs)


def _key(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, array.tobytes()


def _bytes_saved(group: Group, facts: Facts) -> int:
    def traffic(reads: Sequence[ir.Value], writes: Sequence[ir.Value]) -> int:
        # A Gather or Slice reads no more than it writes.
        most = sum(facts.count(value) for value in writes) if group.row is None and not group.compacts else None
        read = (cost.value_bytes(facts, v) * min(1, most / max(facts.count(v), 1) if most else 1) for v in reads)
        return int(sum(read)) + sum(cost.value_bytes(facts, value) for value in writes)

    stock = sum(traffic([value for _, value in unit.tensors], unit.outputs) for unit in _kernels(group))
    return max(stock - traffic(group.inputs()[1], group.written), 0)


def hand_over(old: ir.Value, new: ir.Value, facts: Facts, name_sizes: bool) -> None:
    spare, shape = new.name, facts.declaration(old, named=name_sizes)
    new.type = ir.TensorType(facts.dtype(old) or ir.DataType.UNDEFINED)
    editing.take_over(old, new)
    old.name, new.shape = spare, shape
