"""Says which of our operators has the meaning of a standard Cast, Tile, Split, OneHot or NonZero node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.graph import patterns
from ort_ops.graph.damage import given_inputs, schema_fault, schema_of
from ort_ops.indexmap.algebra import MAX_RANK

if TYPE_CHECKING:
    from ort_ops.shapes import Facts

OLDEST_OPSET = 9
REPAIR_HINT = "paddle2onnx writes such nodes: use repair=True (--repair) to give them Paddle's meaning"

_JOINED = patterns.op("Split", patterns.ANY, patterns.maybe("Identity", patterns.op("Concat"), times=8))
_COORDINATES = patterns.op("NonZero") >> patterns.op("Transpose")


@dataclasses.dataclass(frozen=True)
class Lowered:
    op: ops.Op
    inputs: tuple[ir.Value | None, ...]
    """The node's own inputs, or the first few of them."""
    output_dtype: ir.DataType
    repaired: str | None = None
    """The fault that `op` mends. The original node is then no body for it."""
    invalid: str | None = None
    """The fault that `repair` would mend. `op` refuses to run, as the original does."""


@dataclasses.dataclass(frozen=True)
class Declined:
    reason: str


def is_candidate(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _RULES


def lower(node: ir.Node, facts: Facts, opset: int, repair: bool = False) -> Lowered | Declined:
    """The operator that means what `node` does at `opset`, or why there is none. Nothing is edited."""
    if not is_candidate(node):
        return Declined("it is not one of the five operators")
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        return Declined(f"opset {opset} is outside {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}")
    if reason := _misfit(node, facts, opset):
        return Declined(reason)
    try:
        return _RULES[node.op_type](node, facts, opset, repair)
    except InvalidInput as error:
        return Declined(f"it is invalid: {error}")


def _misfit(node: ir.Node, facts: Facts, opset: int) -> str | None:
    """What keeps the node from its schema, or from our element types. An invalid node is left to fail as before."""
    if fault := schema_fault(node, opset):
        return f"it is invalid: {fault}"
    if not all(value.name for value in node.outputs):
        return "one of its outputs has no name"
    for value, parameter in zip(given_inputs(node), schema_of(node.op_type, opset).inputs, strict=False):
        assert value is not None
        if reason := _type_misfit(facts.dtype(value), parameter, opset):
            return reason
        if (facts.rank(value) or 0) >= MAX_RANK:
            return f"an input has {MAX_RANK} axes or more"
    return None


def _type_misfit(dtype: ir.DataType | None, parameter: onnx.defs.OpSchema.FormalParameter, opset: int) -> str | None:
    if dtype is None:
        return "the type of an input is not known; add value_info for it"
    if dtype not in dtypes.BY_ONNX_CODE:
        return f"type {dtype.name.lower()} stays with ONNX Runtime"
    if f"tensor({dtype.name.lower()})" not in parameter.types:
        return f"it is invalid: opset {opset} does not allow {dtype.name.lower()} there"
    return None


def _operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def _dtype(node: ir.Node, facts: Facts, position: int) -> ir.DataType:
    dtype = facts.dtype(_operand(node, position))
    assert dtype is not None
    return dtype


def _cast(node: ir.Node, facts: Facts, opset: int, repair: bool) -> Lowered | Declined:
    code = node.attributes.get_int("to")
    if code not in list(ir.DataType):
        return Declined("it is invalid: `to` names no type")
    to = ir.DataType(code or 0)
    if reason := _type_misfit(to, schema_of("Cast", opset).outputs[0], opset):
        return Declined(reason)
    attributes = {"to": int(to), "saturate": int(bool(node.attributes.get_int("saturate", 1)))}
    return Lowered(ops.build("Cast", attributes, 1), given_inputs(node), to)


def _tile(node: ir.Node, facts: Facts, opset: int, repair: bool) -> Lowered:
    rank, shape = facts.rank(_operand(node, 0)), facts.shape(_operand(node, 1))
    count = shape[0] if shape is not None and len(shape) == 1 else None
    invalid = suspect = None
    if rank is None or not isinstance(count, int):
        suspect = "it may get more repeats than its input has axes"
    elif count > rank:
        invalid = "it has more repeats than its input has axes"
    repaired = (invalid or suspect) if repair else None
    op = ops.build("Tile", {"allow_zero": 1, "exact_rank": int(not repaired)}, 1)
    return Lowered(op, given_inputs(node), _dtype(node, facts, 0), repaired, None if repair else invalid)


def _split(node: ir.Node, facts: Facts, opset: int, repair: bool) -> Lowered | Declined:
    inputs, count, dtype = given_inputs(node), len(node.outputs), _dtype(node, facts, 0)
    attributes: dict[str, Any] = {"axis": node.attributes.get_int("axis", 0), "allow_inferred": 0}
    sections = tuple(node.attributes.get_ints("split") or ())
    parts = node.attributes.get_int("num_outputs")
    if opset >= 18 and (parts is None) == (len(inputs) == 1):
        return Declined("it is invalid: from opset 18, Split needs either `split` or `num_outputs`")
    if parts not in (None, count):
        return Declined("it is invalid: `num_outputs` is not the number of its outputs")
    if parts is not None:
        attributes["uneven"] = 1
    if sections:
        attributes["sections"] = sections

    fault = None
    if len(inputs) == 2:
        known = facts.constant(_operand(node, 1))
        if known is None:
            fault = "it may get a -1 section at run time" if repair else None
        elif known.size == 0:
            return Declined("it is invalid: `split` is empty")
        else:
            sections = tuple(known.ravel().tolist())
    if -1 in sections or _joins_minus_one(node, facts):
        fault = "it has a -1 section"

    if repair and count > 1 and sections == (*[0] * (count - 1), -1):
        # paddle2onnx divides the -1 that stands for a dynamic axis, and gives the last part the remainder.
        op = ops.build("Split", {"axis": attributes["axis"]}, count)
        return Lowered(op, inputs[:1], dtype, f"its sections {list(sections)} stand for equal parts")
    if repair and fault:
        return Lowered(ops.build("Split", {**attributes, "allow_inferred": 1}, count), inputs, dtype, fault)
    try:
        return Lowered(ops.build("Split", attributes, count), inputs, dtype, invalid=fault)
    except InvalidInput:
        if fault is None:
            raise
        return Declined(f"it is invalid: {fault}. {REPAIR_HINT}")


def _joins_minus_one(node: ir.Node, facts: Facts) -> bool:
    """Whether sections that are put together at run time have a constant -1 among them."""
    match = _JOINED.find(node, facts)
    parts = (facts.constant(value) for value in (match.nodes[0].inputs if match else ()) if value is not None)
    return any(part is not None and -1 in part for part in parts)


def _one_hot(node: ir.Node, facts: Facts, opset: int, repair: bool) -> Lowered:
    dtype = _dtype(node, facts, 2)
    attributes = {
        "dtype": int(dtype),
        "axis": node.attributes.get_int("axis", -1),
        "allow_out_of_range": 1,
        "wrap_negative": 1,
        "cast_indices": 1,
    }
    return Lowered(ops.build("OneHot", attributes, 1), given_inputs(node), dtype)


def _non_zero(node: ir.Node, facts: Facts, opset: int, repair: bool) -> Lowered:
    return Lowered(ops.build("WhereIndex", {"transposed": 1}, 1), given_inputs(node), ir.DataType.INT64)


def transpose_after(node: ir.Node, facts: Facts) -> ir.Node | None:
    """The Transpose that alone reads a NonZero's output. The two together are one plain WhereIndex."""
    for reader in node.outputs[0].consumers() if node.op_type == "NonZero" else ():
        if reader.graph is node.graph and _COORDINATES.find(reader, facts):
            return reader if tuple(reader.attributes.get_ints("perm", (1, 0))) == (1, 0) else None
    return None


_RULES: dict[str, Callable[[ir.Node, Facts, int, bool], Lowered | Declined]] = {
    "Cast": _cast,
    "Tile": _tile,
    "Split": _split,
    "OneHot": _one_hot,
    "NonZero": _non_zero,
}
