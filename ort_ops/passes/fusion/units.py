"""Translates a node, at any opset, into the steps that a region runs for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.ops import steps
from ort_ops.ops.fused import MAX_INLINE_ELEMENTS
from ort_ops.ops.steps import STEPS, Kind, Step
from ort_ops.passes import lowering
from ort_ops.passes.fusion import cost, recipes
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, REDUCTIONS, Site, attribute

MAX_RANK = 8

Operand = ir.Value | np.ndarray | None

_CONTRIB_STEPS = frozenset(["Gelu", "BiasGelu", "FastGelu", "QuickGelu", "SwiGLU"])
# The integer lists that older opsets give as attributes, in the order of the inputs that they became.
_FORMER_ATTRIBUTES = {
    **dict.fromkeys(["Squeeze", "Unsqueeze", *REDUCTIONS], ("axes",)),
    "Slice": ("starts", "ends", "axes"),
    "Pad": ("pads",),
}
_CHEAP_POWERS = (2, 3)


@dataclass(frozen=True, eq=False)
class Unit:
    """One step or recipe, and the nodes that it stands for: one, or a NonZero with its Transpose."""

    nodes: tuple[ir.Node, ...]
    op_type: str
    attributes: dict[str, Any]
    operands: tuple[Operand, ...]
    # The operands that are read on the host, and those in device memory with their positions. Arrays are neither.
    sizes: tuple[ir.Value, ...]
    tensors: tuple[tuple[int, ir.Value], ...]
    outputs: tuple[ir.Value, ...]
    instructions: int
    # A Transpose of axes of size 1 counts as a reshape.
    kind: Kind
    moves_last_axis: bool
    # For a reduction: the typical length of a row.
    row: int = 1
    # Whether that row's elements lie apart in memory. Such a reduction has kernels of its own.
    across: bool = False
    # The steps of a recipe, in order. Their inputs are positions among `operands`.
    parts: tuple[recipes.Part, ...] = ()


def translate(node: ir.Node, facts: Facts, opset: int, *, allow_contrib: bool) -> Unit | None:
    """The unit for `node`, or None if no region can hold it."""
    nodes = [node]
    if not node.domain and (recipe := recipes.find(Site(node, facts, opset))):
        return _recipe_unit(node, recipe, facts) if _is_known(node, opset, allow_contrib) else None
    if lowering.is_candidate(node):
        lowered = lowering.lower(node, facts, opset)
        if isinstance(lowered, lowering.Declined) or lowered.invalid:
            return None
        op_type, attributes = type(lowered.op).__name__, dict(lowered.op.attributes())
        operands: list[Operand] = list(lowered.inputs)
        if node.op_type == "NonZero" and (transpose := lowering.transpose_after(node)):
            nodes, attributes = [node, transpose], {}
    elif node.op_type in STEPS and _is_known(node, opset, allow_contrib):
        op_type, operands = node.op_type, list(node.inputs)
        attributes = {name: _plain(found.value) for name, found in node.attributes.items()}
        if not _modernise(node, operands, attributes, facts, opset):
            return None
    else:
        return None

    outputs = tuple(nodes[-1].outputs)
    values = [operand for operand in (*operands, *outputs) if isinstance(operand, ir.Value)]
    if not all(_is_described(value, facts) for value in values) or not all(value.name for value in outputs):
        return None
    if len(operands) > cost.MAX_CONCAT_INPUTS or len(outputs) > cost.MAX_SPLIT_OUTPUTS:
        return None
    numbered = tuple(None if operand is None else position for position, operand in enumerate(operands))
    if steps.check(Step(op_type, numbered, attributes, len(outputs)), [_dtype(each, facts) for each in operands]):
        return None
    return _unit(nodes, op_type, attributes, operands, facts)


def _recipe_unit(node: ir.Node, recipe: recipes.Recipe, facts: Facts) -> Unit | None:
    given, outputs = node.inputs[: recipe.input_count], tuple(node.outputs)
    if not all(value and value.name and _is_described(value, facts) for value in (*given, *outputs)):
        return None
    shape = facts[given[0]].guess or (1,)
    row = math.prod(shape[axis] for axis in recipe.folded_axes)
    across = math.prod(shape[recipe.folded_axes[0] :]) > row
    attributes = {"keepdims": attribute(node, "keepdims", 1)}
    return Unit(
        (node,), node.op_type, attributes, *_sorted_operands(given, (), facts), outputs, recipe.instructions,
        recipe.kind, False, row, across, tuple(recipe.parts()),
    )  # fmt: skip


def _sorted_operands(
    given: Sequence[Operand], host_inputs: Sequence[int], facts: Facts
) -> tuple[tuple[Operand, ...], tuple[ir.Value, ...], tuple[tuple[int, ir.Value], ...]]:
    """A unit's `operands`, `sizes` and `tensors`."""
    operands, sizes, tensors = [], [], []
    for position, operand in enumerate(given):
        if isinstance(operand, ir.Value):
            fact, on_host = facts[operand], position in host_inputs
            is_short = all(isinstance(d, int) for d in fact.dims or ()) and facts.count(operand) <= MAX_INLINE_ELEMENTS
            if fact.constant is not None and (on_host or fact.constant.size == 1):
                operand = fact.constant
            elif on_host or (fact.host and is_short):
                sizes.append(operand)
            else:
                tensors.append((position, operand))
        operands.append(operand)
    return tuple(operands), tuple(sizes), tuple(tensors)


def _unit(nodes: list[ir.Node], op_type: str, attributes: dict[str, Any], given: list[Operand], facts: Facts) -> Unit:
    step = STEPS[op_type]
    operands, sizes, tensors = _sorted_operands(given, step.host_inputs, facts)
    kind, instructions, moves_last_axis = step.kind, step.cost, False
    if op_type == "Pow" and isinstance(operands[1], np.ndarray) and operands[1].item() in _CHEAP_POWERS:
        instructions = 2
    if op_type == "Reshape":
        instructions = cost.RESHAPE_INSTRUCTIONS
    if op_type == "Transpose":
        dims = facts[nodes[0].inputs[0]].dims or ()
        order = [axis for axis in attributes.get("perm", range(len(dims))[::-1]) if dims[axis] != 1]
        kind = Kind.RESHAPE if order == sorted(order) else kind
        moves_last_axis = bool(order) and order[-1] != max(order)
    outputs, row = tuple(nodes[-1].outputs), (facts[nodes[0].inputs[0]].guess or (1,))[-1]
    return Unit(
        tuple(nodes), op_type, attributes, operands, sizes, tensors, outputs, instructions, kind, moves_last_axis, row
    )  # fmt: skip


def _is_known(node: ir.Node, opset: int, allow_contrib: bool) -> bool:
    if node.overload or any(found.is_ref() for found in node.attributes.values()):
        return False
    if node.domain == CONTRIB:
        return allow_contrib and node.op_type in _CONTRIB_STEPS
    # ORT keeps some operators of its own in ONNX's domain.
    own = node.op_type in ("LayerNormalization", "SimplifiedLayerNormalization")
    return node.domain == "" and (onnx.defs.has(node.op_type, opset) or (allow_contrib and own))


def _is_described(value: ir.Value, facts: Facts) -> bool:
    rank = facts.rank(value)
    return facts.dtype(value) in dtypes.BY_ONNX_CODE and rank is not None and rank <= MAX_RANK


def _dtype(operand: Operand, facts: Facts) -> dtypes.DType | None:
    if isinstance(operand, ir.Value):
        return dtypes.from_onnx(facts.dtype(operand) or 0)
    return None if operand is None else operand.dtype


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else value


def _modernise(node: ir.Node, operands: list[Operand], attributes: dict[str, Any], facts: Facts, opset: int) -> bool:
    """Edits `operands` and `attributes` into the newest form. Returns whether a step has that meaning."""
    source = node.inputs[0] if node.inputs else None
    first = facts[source]
    if source is None or first.dtype not in dtypes.BY_ONNX_CODE or first.dims is None:
        return False
    op_type, rank, dtype = node.op_type, len(first.dims), dtypes.from_onnx(first.dtype or 0)
    for name in _FORMER_ATTRIBUTES.get(op_type, ()):
        if name in attributes:
            operands.append(np.array(attributes.pop(name), np.int64))
    if op_type == "Pad" and "value" in attributes:
        operands.append(np.array(attributes.pop("value"), dtype))
    if op_type == "Clip" and opset < 11:
        if dtype.kind != "f" or attributes.keys() != {"min", "max"}:
            return False
        operands += [np.array(attributes.pop(name), np.float32).astype(dtype) for name in ("min", "max")]
    if op_type == "ConstantOfShape" and "value" in attributes:
        operands.append(np.array(attributes.pop("value").numpy()))
    if op_type == "Transpose" and sorted(attributes.get("perm", range(rank))) != list(range(rank)):
        return False
    if op_type == "Mod" and dtype.kind in "iu":
        # The stock kernel raises an error for a divisor of zero, which a region cannot do without waiting.
        divisor = facts[node.inputs[-1]].constant
        return divisor is not None and bool(divisor.all())
    if op_type in ("Softmax", "LogSoftmax") and opset < 13:
        attributes["axis"] = attribute(node, "axis", 1)
    while operands and operands[-1] is None:
        operands.pop()

    if STEPS[op_type].kind is not Kind.REDUCTION:
        return True
    axes = [attributes.get("axis", -1)]
    if op_type in REDUCTIONS:
        given = operands[1] if len(operands) > 1 else None
        array = facts.constant(given) if isinstance(given, ir.Value) else given
        axes = [] if array is None else array.ravel().tolist()
    return rank > 0 and axes in ([-1], [rank - 1])
