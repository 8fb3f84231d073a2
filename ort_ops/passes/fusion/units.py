"""Translates a node, at any opset, into the step that a region runs for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.ops import table
from ort_ops.ops.fused import MAX_INLINE_ELEMENTS
from ort_ops.ops.table import Form, Kind, Step, Trait
from ort_ops.passes import cost
from ort_ops.passes.single_nodes import lowering
from ort_ops.shapes import Facts, placement
from ort_ops.symbolic.site import CONTRIB, Site

Operand = ir.Value | np.ndarray | None

WRAPPED = "ort_ops.wrapped"
"""In the `meta` of a Transpose that only one node reads, whose result only the inverse Transpose reads."""


@dataclass(frozen=True, eq=False)
class Unit:
    """One step, and the nodes that it stands for: one, or a NonZero with its Transpose."""

    nodes: tuple[ir.Node, ...]
    site: Site
    operator: table.Operator
    form: Form
    # The operands that are read on the host, and those in device memory with their positions. Arrays are neither.
    sizes: tuple[ir.Value, ...]
    tensors: tuple[tuple[int, ir.Value], ...]
    outputs: tuple[ir.Value, ...]
    # For a reduction: the typical length of a row.
    row: int = 1
    # Whether that row's elements lie apart in memory. Such a reduction has kernels of its own.
    across: bool = False
    # For a wrapped node: its three steps. The Transposes cancel, so it costs what the one in the middle does.
    parts: tuple[Unit, ...] = ()

    @property
    def kind(self) -> Kind:
        return self.form.kind

    @property
    def is_alias(self) -> bool:
        """Whether the stock node launches no kernel."""
        return self.operator.kind is Kind.RESHAPE

    def has(self, traits: Trait) -> bool:
        """Whether it has any of them."""
        return bool(self.operator.traits & traits)


def translate(node: ir.Node, facts: Facts, opset: int, *, allow_contrib: bool) -> Unit | None:
    """The unit for `node`, or None if no region can hold it."""
    if node.meta.get(WRAPPED):
        (inner,) = node.outputs[0].consumers()
        nodes = (node, inner, *inner.outputs[0].consumers())
        parts = [unit for each in nodes if (unit := _unit(each, facts, opset, allow_contrib))]
        if len(parts) == len(nodes) == 3 and parts[1].kind is not Kind.REDUCTION:
            tensors = (*parts[0].tensors, *parts[1].tensors[1:])
            return replace(parts[1], nodes=nodes, tensors=tensors, outputs=parts[2].outputs, parts=tuple(parts))
    return _unit(node, facts, opset, allow_contrib)


def _unit(node: ir.Node, facts: Facts, opset: int, allow_contrib: bool) -> Unit | None:
    site, operator, nodes = Site(node, facts, opset), table.entry(node), [node]
    form = table.form_of(site)
    if form is None or not _is_known(node, operator, opset, allow_contrib) or placement.guards_feed(site):
        return None
    if Trait.NEVER_STORED in table.OPERATORS[form.op_type].traits and not allow_contrib:
        return None
    if lowering.is_candidate(node):
        lowered = lowering.lower(site)
        if isinstance(lowered, lowering.Declined) or lowered.invalid:
            return None
        if transpose := lowering.transpose_after(node, facts):
            nodes, form.attributes = [node, transpose], {}

    outputs = tuple(nodes[-1].outputs)
    values = [operand for operand in (*form.operands, *outputs) if isinstance(operand, ir.Value)]
    if not all(_is_described(value, facts) for value in values) or not all(value.name for value in outputs):
        return None
    if max(len(form.operands), len(outputs)) > cost.MAX_PARTS:
        return None
    meaning = table.meaning(form.op_type)
    numbered = tuple(None if operand is None else position for position, operand in enumerate(form.operands))
    try:
        meaning.bind(Step(form.op_type, numbered, form.attributes, len(outputs)))
        table.check_dtypes(form.op_type, [_dtype(operand, facts) for operand in form.operands])
    except InvalidInput:
        return None

    row, across = 1, False
    if form.kind is Kind.REDUCTION:
        shape = facts[node.inputs[0]].guess or (1,)
        row = math.prod(shape[axis] for axis in form.folded_axes)
        across = math.prod(shape[form.folded_axes[0] :]) > row
    return Unit(tuple(nodes), site, operator, form, *_sort_operands(form, meaning, facts), outputs, row, across)


def _sort_operands(
    form: Form, meaning: table.Meaning, facts: Facts
) -> tuple[tuple[ir.Value, ...], tuple[tuple[int, ir.Value], ...]]:
    """A unit's `sizes` and `tensors`. The constants that a program can hold become arrays in `form`."""
    sizes, tensors = [], []
    for position, operand in enumerate(form.operands):
        if isinstance(operand, ir.Value):
            fact, on_host = facts[operand], position in meaning.host_inputs
            is_short = fact.dims == fact.guess and facts.count(operand) <= MAX_INLINE_ELEMENTS
            if fact.constant is not None and (on_host or fact.constant.size == 1):
                form.operands[position] = fact.constant
            elif on_host or (fact.host and is_short and not facts.host_reads_feed):  # See `placement` for why.
                sizes.append(operand)
            else:
                tensors.append((position, operand))
    return tuple(sizes), tuple(tensors)


def _is_known(node: ir.Node, operator: table.Operator, opset: int, allow_contrib: bool) -> bool:
    if node.overload or any(found.is_ref() for found in node.attributes.values()):
        return False
    if node.domain == CONTRIB:
        return allow_contrib and Trait.CONTRIB in operator.traits
    unlisted = allow_contrib and Trait.UNLISTED in operator.traits
    return node.domain == "" and (unlisted or onnx.defs.has(node.op_type, opset))


def _is_described(value: ir.Value, facts: Facts) -> bool:
    """A guessed rank is enough: a step that depends on the rank has asked for a proven one in `form_of`."""
    shape = facts.guess(value)
    return facts.dtype(value) in dtypes.BY_ONNX_CODE and shape is not None and len(shape) <= cost.MAX_RANK


def _dtype(operand: Operand, facts: Facts) -> dtypes.DType | None:
    if isinstance(operand, ir.Value):
        return dtypes.from_onnx(facts.dtype(operand) or 0)
    return None if operand is None else operand.dtype
