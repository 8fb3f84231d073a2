"""Lets a matrix product do the part of a Transpose that moves the last axis, such as that of attention's keys."""

from collections.abc import Container

import onnx_ir as ir

from ort_ops import stock_ort
from ort_ops.graph import editing
from ort_ops.graph.patterns import ANY, maybe, op
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, attribute

# In older releases, a product with a transposed operand may fail on an empty batch, and leaves a sum of no terms unset.
RIGHT_WHEN_EMPTY = stock_ort.is_at_least("1.32")

_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)

_MATRICES = ANY.where(lambda value, match: (match.facts.rank(value) or 0) >= 2 and match.facts.dtype(value) in _DTYPES)
_FACTOR = ANY.where(lambda value, match: match.facts[value].dims in ((), (1,)))
_KEYS = op("Transpose") >> maybe("Mul|Div", _FACTOR, times=8)
_PRODUCT = op(f"MatMul|{CONTRIB}::FusedMatMul", _MATRICES, _KEYS.private())


def absorb_transposes(model: ir.Model, facts: Facts, leave: Container[ir.Node]) -> None:
    """What is left of each Transpose reads and writes whole rows. For models that may hold ORT's contrib operators."""
    for match in filter(None, (_PRODUCT.find(node, facts) for node in editing.all_nodes(model.graph))):
        transpose, *scales, product = match.nodes
        perm = list(attribute(transpose, "perm", ()))
        if len(perm) < 3 or perm[-2] != len(perm) - 1 or any(attribute(product, f"transBatch{side}") for side in "AB"):
            continue
        if any(node in leave for node in match.nodes) or not (RIGHT_WHEN_EMPTY or _has_terms(product, facts)):
            continue
        transpose.attributes.add(ir.AttrInt64s("perm", [*perm[:-2], perm[-1], perm[-2]]))
        for node in (transpose, *scales):
            node.outputs[0].shape = None
        product.attributes.add(ir.AttrInt64("transB", int(not attribute(product, "transB"))))
        product.domain, product.op_type = CONTRIB, "FusedMatMul"
        model.opset_imports.setdefault(CONTRIB, 1)


def _has_terms(product: ir.Node, facts: Facts) -> bool:
    left = product.inputs[0]
    dims = facts[left].dims if left else None
    inner = dims[-2 if attribute(product, "transA") else -1] if dims else None
    return isinstance(inner, int) and inner > 0
