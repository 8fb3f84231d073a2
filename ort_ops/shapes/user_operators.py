"""The outputs of the nodes of users' operators, by what their `outputs=` says."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.custom import tracing
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.symbolic.facts import Fact, Facts
from ort_ops.symbolic.site import TYPICAL_SIZE, attributes_of


def described_inputs(op: CustomOp, node: ir.Node, facts: Facts) -> list[Any] | None:
    """The inputs as `tracing.static_outputs` takes them, or None if a dtype is not known."""
    inputs: list[Any] = []
    for position, value in enumerate(node.inputs):
        fact = facts[value]
        if value is None:
            inputs.append(None)
        elif fact.dtype is None:
            return None
        elif position in op.signature.host_inputs and fact.constant is not None:
            inputs.append(fact.constant)
        else:
            shape: Any = None if fact.dims is None else tuple(map(facts.name, fact.dims))
            inputs.append(Spec(shape, dtypes.from_onnx(fact.dtype)))
    return inputs


def output_facts(op: CustomOp, node: ir.Node, facts: Facts) -> list[Fact]:
    """Raises `OrtOpsError` if the operator refuses the node, or the sizes that stand in for those not known."""
    inputs = described_inputs(op, node, facts)
    if inputs is None:
        return []
    attributes = op.signature.attributes(attributes_of(node))
    outputs = tracing.static_outputs(op.signature, inputs, attributes)
    named = {facts.name(dim): dim for value in node.inputs for dim in facts[value].dims or ()}

    def dim(size: int | str | None) -> Any:
        return size if isinstance(size, int) else named[size] if size else facts.symbols.fresh(TYPICAL_SIZE)

    return [
        Fact(ir.DataType(dtypes.ONNX_CODE[dtype]), None if shape is None else tuple(map(dim, shape)))
        for shape, dtype in outputs
    ]
