"""Checks a standard Cast, Tile, Split, OneHot or NonZero node, and gives the domain's operator that has its meaning."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.graph import patterns
from ort_ops.indexmap.algebra import MAX_RANK
from ort_ops.ops.table import Form, Trait, has_trait, translated
from ort_ops.storage.damage import schema_fault, schema_of
from ort_ops.symbolic.site import Site, given_inputs

if TYPE_CHECKING:
    from ort_ops.shapes import Facts

OLDEST_OPSET = 9
REPAIR_HINT = "paddle2onnx writes such nodes: use repair=True (--repair) to give them Paddle's meaning"

_JOINED = patterns.op("Split", patterns.ANY, patterns.maybe("Identity", patterns.op("Concat"), times=8))
_COORDINATES = patterns.op("Transpose", patterns.op("NonZero"))


@dataclass(frozen=True)
class Lowered:
    op: ops.Op
    form: Form
    inputs: tuple[ir.Value | None, ...]
    """The node's own inputs, or the first few of them."""
    output_dtype: ir.DataType
    repaired: str | None = None
    """The fault that `op` mends. The original node is then no body for it."""
    invalid: str | None = None
    """The fault that `repair` would mend. `op` refuses to run, as the original does."""


@dataclass(frozen=True)
class Declined:
    reason: str


def is_candidate(node: ir.Node) -> bool:
    return node.domain == "" and has_trait(node, Trait.OWN_NODE)


def lower(site: Site, repair: bool = False) -> Lowered | Declined:
    """The operator that means what a candidate does, or why there is none. Nothing is edited."""
    node, newest = site.node, onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= site.opset <= newest:
        return Declined(f"opset {site.opset} is outside {OLDEST_OPSET} to {newest}")
    if reason := _misfit(node, site.facts, site.opset):
        return Declined(reason)
    dtype = site.facts.dtype(node.outputs[0])
    if dtype and (reason := _type_misfit(dtype, schema_of(node.op_type, site.opset).outputs[0], site.opset)):
        return Declined(reason)
    try:
        form = translated(site)
        op = ops.build(form.op_type, form.attributes, len(node.outputs))
    except InvalidInput as error:
        return Declined(f"it is invalid: {error}")
    lowered = Lowered(op, form, given_inputs(node), dtype or ir.DataType.UNDEFINED)
    if isinstance(op, ops.Tile):
        return _checked_tile(site, lowered, op, repair)
    return _checked_split(site, lowered, op, repair) if isinstance(op, ops.Split) else lowered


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


def _checked_tile(site: Site, lowered: Lowered, op: ops.Tile, repair: bool) -> Lowered:
    dims, repeats = (fact.dims for fact in site.inputs[:2])
    count = repeats[0] if repeats is not None and len(repeats) == 1 else None
    if dims is None or not isinstance(count, int):
        fault = "it may get more repeats than its input has axes" if repair else None
    else:
        fault = "it has more repeats than its input has axes" if count > len(dims) else None
    if repair and fault:
        return replace(lowered, op=replace(op, exact_rank=False), repaired=fault)
    return replace(lowered, invalid=fault)


def _checked_split(site: Site, lowered: Lowered, op: ops.Split, repair: bool) -> Lowered:
    known = site.inputs[1].constant if site.has(1) else None
    sections = (op.sections or ()) if known is None else tuple(known.ravel().tolist())
    fault = "it may get a -1 section at run time" if repair and site.has(1) and known is None else None
    if -1 in sections or _joins_minus_one(site.node, site.facts):
        fault = "it has a -1 section"
    if repair and op.count > 1 and sections == (*[0] * (op.count - 1), -1):
        # paddle2onnx divides the -1 that stands for a dynamic axis, and gives the last part the remainder.
        fault = f"its sections {list(sections)} stand for equal parts"
        return replace(lowered, op=ops.Split(op.count, op.axis), inputs=lowered.inputs[:1], repaired=fault)
    if repair and fault:
        return replace(lowered, op=replace(op, allow_inferred=True), repaired=fault)
    return replace(lowered, invalid=fault)


def _joins_minus_one(node: ir.Node, facts: Facts) -> bool:
    """Whether sections that are put together at run time have a constant -1 among them."""
    match = _JOINED.find(node, facts)
    parts = (facts.constant(value) for value in (match.nodes[0].inputs if match else ()) if value is not None)
    return any(part is not None and -1 in part for part in parts)


def gives_coordinates(node: ir.Node, facts: Facts) -> bool:
    """Whether it is a Transpose that turns a NonZero's output into that of a plain WhereIndex."""
    match = _COORDINATES.find(node, facts)
    is_beside = match is not None and match.nodes[0].graph is node.graph
    return is_beside and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)


def transpose_after(node: ir.Node, facts: Facts) -> ir.Node | None:
    """The Transpose that alone reads a NonZero's output. The two together are one plain WhereIndex."""
    readers = node.outputs[0].consumers() if patterns.has_one_use(node.outputs[0]) else ()
    return next((reader for reader in readers if gives_coordinates(reader, facts)), None)
