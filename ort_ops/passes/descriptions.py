"""Describes the inputs of our nodes from shape facts, for their general plans."""

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops, shapes
from ort_ops.errors import InvalidInput
from ort_ops.graph import editing
from ort_ops.ops.base import MAX_HOST_ELEMENTS, HostValue
from ort_ops.plan.description import Description, Descriptions, normalised
from ort_ops.shapes import Facts
from ort_ops.shapes.user_operators import attributes_of
from ort_ops.symbolic.dims import Dims


def described_nodes(model: ir.Model, facts: Facts) -> list[tuple[str, ops.Op, Descriptions]]:
    """The name, the operator and the inputs of each native node of a rewritten model. `facts` is refreshed.

    Nodes of like inputs get equal descriptions. One that is malformed, or whose inputs cannot be told, is left out.
    """
    nodes = [node for node in editing.all_nodes(model.graph) if node.domain == ops.DOMAIN]
    if nodes:
        shapes.refresh(model, facts)
    found = []
    for node in nodes:
        with contextlib.suppress(InvalidInput):
            op = ops.build(node.op_type, attributes_of(node), len(node.outputs))
            if (inputs := _describe_all(op, node.inputs, facts)) is not None:
                found.append((node.name or "", op, inputs))
    return found


def _describe_all(op: ops.Op, inputs: Sequence[ir.Value | None], facts: Facts) -> Descriptions | None:
    described = []
    for position, value in enumerate(inputs):
        each = None if value is None else _describe(value, position in op.host_inputs, facts)
        if value is not None and each is None:
            return None
        described.append(each)
    return normalised(described)


def _describe(value: ir.Value, on_host: bool, facts: Facts) -> Description | None:
    fact = facts[value]
    if fact.guess is None or fact.dtype is None or fact.dtype not in dtypes.ONNX_CODE.values():
        return None
    dtype = dtypes.from_onnx(fact.dtype)
    if not on_host:
        return Description(dtype, fact.dims or tuple(map(facts.symbols.fresh, fact.guess)))
    return (
        Description(dtype, fact.guess, _words(value, dtype, facts)) if facts.count(value) <= MAX_HOST_ELEMENTS else None
    )


def _words(value: ir.Value, dtype: dtypes.DType, facts: Facts) -> Dims:
    fact, count = facts[value], facts.count(value)
    if fact.constant is not None:
        return tuple(map(int, HostValue.of(fact.constant.astype(dtype)).words))  # type: ignore[arg-type]  # They are ints.
    if fact.contents is not None and dtype.kind == "i":
        return tuple(int(each) if isinstance(each, np.integer) else each for each in fact.contents.ravel())
    typical = fact.typical_contents
    typical = typical.astype(dtype) if typical is not None and typical.size == count else np.ones(count, dtype)
    return tuple(facts.symbols.fresh(int(word), signed=True) for word in HostValue.of(typical).words)  # type: ignore[arg-type]  # They are ints.
