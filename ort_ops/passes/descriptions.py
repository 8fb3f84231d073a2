"""Describes the inputs of our nodes from shape facts, for their general plans."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops, shapes
from ort_ops.errors import InvalidInput
from ort_ops.graph import editing
from ort_ops.graph.bodies import op_of
from ort_ops.indexmap.sizes import pinned
from ort_ops.ops.base import HostValue
from ort_ops.plan.description import Description, Descriptions, normalised
from ort_ops.shapes import Facts
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.facts import Fact


def described_nodes(model: ir.Model, facts: Facts) -> list[tuple[str, ops.Op, Descriptions]]:
    """The name, the operator and the inputs of each native node of a rewritten model. `facts` is refreshed.

    A node finds its plans by its name, so one that has none of its own is given one.
    Nodes of like inputs get equal descriptions. One that is malformed, or whose inputs cannot be told, is left out.
    """
    nodes = [node for node in editing.all_nodes(model.graph) if node.domain == ops.DOMAIN]
    if nodes:
        shapes.refresh(model, facts)
    found, names, seen = [], editing.Names(model), {""}
    for node in nodes:
        if (node.name or "") in seen:
            node.name = names.node(editing.label(node))
        seen.add(node.name or "")
        with contextlib.suppress(InvalidInput):
            op = op_of(node)
            if (inputs := _describe_all(op, node.inputs, facts)) is not None:
                found.append((node.name or "", op, inputs))
    return found


def _describe_all(op: ops.Op, inputs: Sequence[ir.Value | None], facts: Facts) -> Descriptions | None:
    described: list[Description | None] = []
    for position, value in enumerate(inputs):
        fact = facts[value]
        if value is None:
            described.append(None)
            continue
        if fact.guess is None or fact.dtype is None or fact.dtype not in dtypes.ONNX_CODE.values():
            return None
        dtype, shape = dtypes.from_onnx(fact.dtype), fact.guess
        if position not in op.host_inputs:
            described.append(Description(dtype, fact.dims or tuple(map(facts.symbols.fresh, shape))))
            continue
        if len(shape) == 1 and shape != fact.dims and not isinstance(op, ops.Fused):
            shape = (_usual_length(op, position, len(facts[inputs[0]].guess or ())),)
        HostValue.check_size(shape)
        described.append(Description(dtype, shape, _words(fact, dtype, math.prod(shape), facts)))
    return normalised(described)


def _usual_length(op: ops.Op, position: int, rank: int) -> int:
    """Of a list whose length the model leaves open."""
    return rank if isinstance(op, ops.Tile) else op.count if isinstance(op, ops.Split) and position == 1 else 1


def _words(fact: Fact, dtype: dtypes.DType, count: int, facts: Facts) -> Dims:
    if fact.constant is not None:
        return tuple(map(pinned, HostValue.of(fact.constant.astype(dtype)).words))
    if fact.contents is not None and dtype.kind == "i":
        return tuple(int(each) if isinstance(each, np.integer) else each for each in fact.contents.ravel())
    typical = fact.typical_contents
    typical = typical.astype(dtype) if typical is not None and typical.size == count else np.ones(count, dtype)
    return tuple(facts.symbols.fresh(pinned(word), signed=True) for word in HostValue.of(typical).words)
