"""Counts in integers where a model counts up to a size in floats, as a detector does for its anchors."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.patterns import ANY, SCALAR, Match, op
from ort_ops.passes.state import State


def _is_whole(value: ir.Value, match: Match) -> bool:
    constant = match.facts.constant(value)
    return constant is not None and constant.dtype.kind == "f" and bool(abs(constant) < 2**16 and constant % 1 == 0)


_SIZE = ANY.where(lambda value, match: match.facts[value].host and match.facts[value].dtype == ir.DataType.INT64)
_WHOLE = SCALAR.where(_is_whole)
_RANGE = op("Range", _WHOLE.named("start"), op("Cast", _SIZE.named("limit")), _WHOLE.named("delta"))


def count_in_integers(state: State, leave: Container[ir.Node]) -> bool:
    facts, changed = state.facts, False
    for node in list(editing.all_nodes(state.model.graph)):
        match = _RANGE.find(node, facts) if node.op_type == "Range" and node not in leave else None
        if match is None or (dtype := facts.dtype(node.outputs[0])) not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            continue
        start, delta = (int(np.asarray(facts.constant(match.values[name])).item()) for name in ("start", "delta"))
        write = editing.NodeWriter()
        result = write("Cast", write("Range", start, match.values["limit"], delta), to=dtype)
        write.name_after(node, state.bodies.names)
        editing.splice([node], write.nodes, node.outputs, [result])
        changed = True
    return changed
