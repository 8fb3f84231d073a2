"""The outputs of custom nodes: of the domain's five operators, and of users' by what their `outputs=` says."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import onnx_ir as ir

from ort_ops import dtypes, ops
from ort_ops.custom import definition, tracing
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.graph.bodies import op_of
from ort_ops.graph.schemas import output_specs
from ort_ops.symbolic.facts import Fact, Facts
from ort_ops.symbolic.site import TYPICAL_SIZE, attributes_of


def described_inputs(op: CustomOp, node: ir.Node, facts: Facts) -> list[Any] | None:
    """The inputs as `tracing.static_outputs` takes them, or None if a dtype is not known."""
    return _described(op.signature.host_inputs, node, facts)


def _described(host_inputs: Container[int], node: ir.Node, facts: Facts) -> list[Any] | None:
    inputs: list[Any] = []
    for position, value in enumerate(node.inputs):
        fact = facts[value]
        if value is None:
            inputs.append(None)
        elif fact.dtype is None:
            return None
        elif position in host_inputs and fact.constant is not None:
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
    return _facts_of(tracing.static_outputs(op.signature, inputs, attributes), node, facts)


def custom_facts(node: ir.Node, facts: Facts) -> list[Fact]:
    """Empty for any other node. Raises `OrtOpsError` if the operator refuses this one."""
    if users := definition.find(node.domain, node.op_type):
        return output_facts(users, node, facts)
    if node.domain != ops.DOMAIN or node.op_type == "Fused" or node.op_type not in ops.OPS or not node.inputs:
        return []
    op = op_of(node)
    if (inputs := _described(op.host_inputs, node, facts)) is None:
        return []
    return _facts_of(((spec.shape, spec.dtype) for spec in output_specs(op, inputs)), node, facts)


def _facts_of(outputs: Iterable[tuple[Any, dtypes.DType]], node: ir.Node, facts: Facts) -> list[Fact]:
    named = {facts.name(dim): dim for value in node.inputs for dim in facts[value].dims or ()}

    def dim(size: int | str | None) -> Any:
        return size if isinstance(size, int) else named[size] if size else facts.symbols.fresh(TYPICAL_SIZE)

    return [
        Fact(ir.DataType(dtypes.ONNX_CODE[dtype]), None if shape is None else tuple(map(dim, shape)))
        for shape, dtype in outputs
    ]
