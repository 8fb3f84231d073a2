"""Lets a matrix product do the part of a Transpose that moves the last axis, such as that of attention's keys."""

import onnx_ir as ir

from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, attribute

_PRODUCTS = (("", "MatMul"), (CONTRIB, "FusedMatMul"))
_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def absorb_transposes(model: ir.Model, facts: Facts) -> None:
    """What is left of each Transpose reads and writes whole rows. For models that may hold ORT's contrib operators."""
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) not in _PRODUCTS or facts.dtype(node.outputs[0]) not in _DTYPES:
            continue
        if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0):
            continue
        left, right = node.inputs
        chain = _back_to_transpose(right, facts)
        if left is None or (facts.rank(left) or 0) < 2 or not chain:
            continue
        perm = list(attribute(chain[-1], "perm", ()))
        if len(perm) < 3 or perm[-2] != len(perm) - 1:
            continue
        chain[-1].attributes.add(ir.AttrInt64s("perm", [*perm[:-2], perm[-1], perm[-2]]))
        for each in chain:
            each.outputs[0].shape = None
        node.attributes.add(ir.AttrInt64("transB", 1 - attribute(node, "transB", 0)))
        node.domain, node.op_type = CONTRIB, "FusedMatMul"
        model.opset_imports.setdefault(CONTRIB, 1)


def _back_to_transpose(value: ir.Value | None, facts: Facts) -> list[ir.Node]:
    """The nodes from `value` back to a Transpose, if they only scale it and nothing else reads them."""
    chain: list[ir.Node] = []
    while value is not None and len(value.uses()) == 1 and not value.is_graph_output():
        node = value.producer()
        if node is None or node.domain:
            break
        chain.append(node)
        if node.op_type == "Transpose":
            return chain
        factor = node.inputs[1] if node.op_type in ("Mul", "Div") else None
        if factor is None or facts[factor].dims not in ((), (1,)):
            break
        value = node.inputs[0]
    return []
