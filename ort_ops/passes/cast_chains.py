"""Keeps ONNX Runtime from merging one of our Cast nodes with its neighbour, where that would change the result.

Even with its optimiser off, it drops the first of two nodes named Cast, of any domain, if the type between them is
wider than the first type or the last. 300.0 to int32 to uint8 then saturates to 255, where it should wrap to 44.
It leaves alone a `Fused` node of one step, which runs the same kernel.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.dtypes import DType
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import Bodies, make_node
from ort_ops.ops.fused import HOST_SLOTS, Program, Step


def protect(model: ir.Model, type_of: Callable[[ir.Value], ir.DataType | None] = lambda value: None) -> None:
    """Turns each native Cast that is at risk into a `Fused` node. `type_of` tells the types that values lack."""
    # For the output of a Cast: its node, and every type that merges could leave as that node's input.
    chains: dict[ir.Value | None, tuple[ir.Node, set[DType]]] = {}
    at_risk: dict[ir.Node, None] = {}
    for node in model.graph.all_nodes():
        if len(node.inputs) != 1 or len(node.outputs) != 1 or (source := node.inputs[0]) is None:
            continue
        if node.op_identifier() == ("", "Identity", "") and source in chains:  # The optimiser removes it first.
            chains[node.outputs[0]] = chains[source]
        if node.op_type != "Cast" or node.domain not in ("", ops.DOMAIN):
            continue
        middle, last = (dtypes.BY_ONNX_CODE.get(v.dtype or type_of(v) or 0) for v in (source, node.outputs[0]))
        if middle is None or last is None:
            continue
        earlier, firsts = chains.get(source, (None, set()))
        if earlier in at_risk:
            firsts = set()
        elif any(_may_merge(first, middle, last) and not _is_harmless(first, middle, last) for first in firsts):
            at_risk.update((each, None) for each in (earlier, node) if each and each.domain == ops.DOMAIN)
        chains[node.outputs[0]] = node, {middle, *(first for first in firsts if _may_merge(first, middle, last))}
    if at_risk:
        bodies = Bodies(model)
        for node in at_risk:
            _make_fused(node, bodies)
        inlining.drop_unused_functions(model, [key for key in model.functions if key[:2] == (ops.DOMAIN, "Cast")])


def is_lone_cast(node: ir.Node) -> bool:
    """Whether a `Fused` node stands for one Cast. As its body, it would be merged after all."""
    return [step.op_type for step in Program.decode(node.attributes.get_string("program", "")).steps] == ["Cast"]


def _may_merge(first: DType, middle: DType, last: DType) -> bool:
    return first == dtypes.BOOL or _is_wider(middle, first) or (last != dtypes.BOOL and _is_wider(middle, last))


def _is_wider(wide: DType, narrow: DType) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and (wide in dtypes.FLOATS or narrow in dtypes.INTEGERS))


def _is_harmless(first: DType, middle: DType, last: DType) -> bool:
    """Whether a cast straight from `first` to `last` gives the same values, whichever kernel makes it."""
    if first == dtypes.BOOL:
        return True
    if {first, middle, last} <= dtypes.INTEGERS:
        return middle.itemsize >= last.itemsize or np.can_cast(first, middle)
    if last in dtypes.INTEGERS:
        return False  # Floats saturate and integers wrap, and a stock kernel does neither for a float.
    if middle == dtypes.FLOAT32 and last in (dtypes.FLOAT16, dtypes.BFLOAT16):
        return True  # Every type reaches these through float32.
    return _is_wider(middle, first) and (middle in dtypes.FLOATS or np.can_cast(first, middle))


def _make_fused(cast: ir.Node, bodies: Bodies) -> None:
    step = Step("Cast", (0,), {name: attribute.value for name, attribute in cast.attributes.items()})
    op, slots = ops.Fused(Program(0, 1, (), (step,), (1,)).encode()), [None] * HOST_SLOTS
    fused = make_node(op, [*slots, *cast.inputs], 1, cast.name or bodies.names.node(editing.label(cast)))
    if (body := bodies.model.functions.get(cast.op_identifier())) is not None:
        bodies.attach(fused, list(body), [*slots, *body.inputs], body.outputs)
    fused.doc_string = cast.doc_string
    fused.metadata_props.clear()
    fused.metadata_props.update(cast.metadata_props)
    editing.splice([cast], [fused], cast.outputs, fused.outputs)
