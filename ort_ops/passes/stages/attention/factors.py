"""Reads MatMul, FusedMatMul and Einsum nodes as one kind of product."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ort_ops.ops.base import Ints
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, attribute

_MATMULS = [("", "MatMul", ""), (CONTRIB, "FusedMatMul", "")]
_EINSUM = ("", "Einsum", "")


class Factor(NamedTuple):
    """A value with its axes in another order."""

    value: ir.Value
    order: Ints

    @property
    def is_plain(self) -> bool:
        return list(self.order) == sorted(self.order)

    def flipped(self) -> Factor:
        return Factor(self.value, (*self.order[:-2], self.order[-1], self.order[-2]))


class Product(NamedTuple):
    """The node gives `scale * MatMul(left, right)`, with its axes in the order of `result`."""

    node: ir.Node
    left: Factor
    right: Factor
    result: Factor
    scale: float = 1.0
    # Whether it may broadcast along the axis that it sums over, as an Einsum does.
    spreads: bool = False

    def flipped(self) -> Product:
        """The same, by way of its transpose."""
        last = len(self.result.order) - 1
        order = tuple({last: last - 1, last - 1: last}.get(axis, axis) for axis in self.result.order)
        return self._replace(
            left=self.right.flipped(), right=self.left.flipped(), result=Factor(self.result.value, order)
        )


def is_product(node: ir.Node | None) -> bool:
    return node is not None and node.op_identifier() in (*_MATMULS, _EINSUM)


def product_of(node: ir.Node, facts: Facts) -> Product | None:
    """None unless both operands are known to be stacks of matrices."""
    values = [value for value in node.inputs if value is not None]
    ranks = [facts.rank(value) or 0 for value in values]
    if not is_product(node) or len(values) != 2 or min(ranks) < 2:
        return None
    if node.op_identifier() == _EINSUM:
        return _einsum(node, values, ranks, facts)
    factors = []
    for value, rank, side in zip(values, ranks, "AB", strict=True):
        order = (*range(1, rank - 1), 0, rank - 1) if attribute(node, f"transBatch{side}") else tuple(range(rank))
        factors.append(Factor(value, order).flipped() if attribute(node, f"trans{side}") else Factor(value, order))
    result = Factor(node.outputs[0], tuple(range(max(ranks))))
    return Product(node, factors[0], factors[1], result, attribute(node, "alpha", 1.0))


def _einsum(node: ir.Node, values: list[ir.Value], ranks: list[int], facts: Facts) -> Product | None:
    """One that sums over one axis, and in which each operand has one axis of its own."""
    operands, arrow, output = str(attribute(node, "equation", "")).replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow or len(terms) != 2:
        return None
    # Digits stand for the axes of an ellipsis.
    dots = "".join(map(str, range(ranks[0] - len(terms[0].replace("...", "")))))
    left, right, output = (term.replace("...", dots) for term in (*terms, output))
    if [len(left), len(right)] != ranks or any(len(set(term)) != len(term) for term in (left, right, output)):
        return None
    batch = [label for label in left if label in right and label in output]
    kinds = [set(left) - set(right), set(left) & set(right) - set(output), set(right) - set(left)]
    if any(len(labels) != 1 for labels in kinds):
        return None
    (row,), (inner,), (column,) = kinds
    if {*batch, row, column} != set(output):
        return None
    if set(output[:-2]) == set(batch):
        batch = list(output[:-2])
    return Product(
        node,
        Factor(values[0], tuple(map(left.index, [*batch, row, inner]))),
        Factor(values[1], tuple(map(right.index, [*batch, inner, column]))),
        Factor(node.outputs[0], tuple(map([*batch, row, column].index, output))),
        spreads=(facts[values[0]].dims or ())[left.index(inner)] != (facts[values[1]].dims or ())[right.index(inner)],
    )
