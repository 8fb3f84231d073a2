"""Reads each kind of product node as a MatMul with steps around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_ops.errors import InvalidInput
from ort_ops.ops import table
from ort_ops.ops.product import FACTOR_TYPES
from ort_ops.ops.table import Kind, Step
from ort_ops.symbolic.site import Site, Unknown, attributes_of


class Unfit(Exception):
    """The node stays stock. The message says why."""


class Link(NamedTuple):
    """A step on the result of the one before it. `others` are its further operands."""

    op_type: str
    others: tuple[np.ndarray, ...] = ()
    attributes: Mapping[str, Any] = {}


@dataclass(eq=False)
class Multiplication:
    """`after(scale * before[0](left) @ before[1](right) + beta * addend)`"""

    node: ir.Node
    left: ir.Value
    right: ir.Value
    before: tuple[list[Link], list[Link]] = field(default_factory=lambda: ([], []))
    scale: float = 1.0
    addend: ir.Value | None = None
    beta: float = 1.0
    after: list[Link] = field(default_factory=list)

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]


def multiplication(site: Site) -> Multiplication | None:
    """None for a node that is no product."""
    node = site.node
    if site.op not in _READERS or node.overload or any(each.is_ref() for each in node.attributes.values()):
        return None
    if len(node.outputs) != 1 or not site.has(0) or not site.has(1):
        return None
    try:
        dtype = table.input_dtype(site)
        if dtype not in FACTOR_TYPES or any(fact.dtype not in (None, site.inputs[0].dtype) for fact in site.inputs):
            raise Unfit("its type is none of float32, float16 and bfloat16")
        found = Multiplication(node, *node.inputs[:2])  # type: ignore[arg-type]  # Both are there.
        _READERS[site.op](site, found)
    except Unknown:
        raise Unfit("the type or the rank of a factor is not known") from None
    return found


def _transpose(order: Sequence[int]) -> list[Link]:
    return [] if list(order) == sorted(order) else [Link("Transpose", (), {"perm": tuple(order)})]


def _fused_matmul(site: Site, found: Multiplication) -> None:
    found.scale = site.attribute("alpha", 1.0)
    for position, letter in enumerate("AB"):
        swaps, moves_batch = site.attribute(f"trans{letter}", 0), site.attribute(f"transBatch{letter}", 0)
        order = list(range(len(site.dims(position)))) if swaps or moves_batch else []
        if moves_batch:
            if len(order) < 3 or len(site.dims(1 - position)) != len(order):
                raise Unfit("its ranks do not allow a transposed batch")
            order = [*order[1:-1], order[0], order[-1]]
        found.before[position].extend(_transpose([*order[:-2], *order[:-3:-1]] if swaps else order))


def _gemm(site: Site, found: Multiplication) -> None:
    if len(site.dims(0)) != 2 or len(site.dims(1)) != 2 or (site.has(2) and len(site.dims(2)) > 2):
        raise Unfit("its operands are no matrices")
    _fused_matmul(site, found)
    found.beta = site.attribute("beta", 1.0)
    found.addend = site.node.inputs[2] if site.has(2) else None
    if found.addend and not found.beta:
        raise Unfit("it has an addend that it multiplies by 0")
    if name := site.attribute("activation"):
        given = attributes_of(site.node).items()
        attributes = {key.removeprefix("activation_"): value for key, value in given if key.startswith("activation_")}
        try:
            table.meaning(name).bind(Step(name, (0,), attributes))
        except InvalidInput:
            raise Unfit("its activation is not known") from None
        if table.OPERATORS[name].kind is not Kind.POINTWISE:
            raise Unfit("its activation is not known")
        found.after.append(Link(name, (), attributes))


def _einsum(site: Site, found: Multiplication) -> None:
    left, right, result = _labels(site)
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]
    is_plain = sorted(left) == sorted(batch + rows + inner) and sorted(right) == sorted(batch + inner + columns)
    if not (is_plain and rows and columns and inner) or any(
        len(set(each)) < len(each) for each in (left, right, result)
    ):
        raise Unfit("its equation is no plain product")
    sizes = dict(zip(right, site.dims(1), strict=True))
    # Einsum broadcasts even the axes that it sums.
    if any(site.dims(0)[left.index(label)] != sizes[label] for label in inner):
        raise Unfit("the sizes that it sums over are not known to be equal")

    first, second = found.before
    first += _transpose([left.index(label) for label in batch + rows + inner])
    second += _transpose([right.index(label) for label in batch + inner + columns])
    if len(inner) > 1 or len(columns) > 1:
        known = [size for label in inner + columns if isinstance(size := sizes[label], int) and size > 0]
        if len(known) < len(inner + columns):
            raise Unfit("it joins axes of free sizes")
        depth, widths, kept = math.prod(known[: len(inner)]), known[len(inner) :], [0] * len(batch + rows)
        first.append(Link("Reshape", (np.array([*kept, depth]),)))
        second.append(Link("Reshape", (np.array([*[0] * len(batch), depth, math.prod(widths)]),)))
        found.after.append(Link("Reshape", (np.array(kept + widths),)))
    if batch and len(rows) > 1:
        second.append(Link("Unsqueeze", (np.arange(len(batch), len(batch + rows) - 1),)))
    found.after += _transpose([(batch + rows + columns).index(label) for label in result])


def _labels(site: Site) -> list[list[str]]:
    """Of the two operands and of the result. The axes of an ellipsis are numbered."""
    operands, arrow, result = site.attribute("equation", "").replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow or len(terms) != 2 or len(site.node.inputs) != 2:
        raise Unfit("its equation is no plain product")
    ranks = [len(site.dims(position)) for position in range(2)]
    hidden = {rank - len(term) + 3 for term, rank in zip(terms, ranks, strict=True) if "..." in term}
    numbered = list(map(str, range(max(hidden, default=0))))
    labels = []
    for term in (*terms, result):
        head, dots, tail = term.partition("...")
        labels.append([*head, *(numbered if dots else ()), *tail])
    letters = f"{operands},{result}".replace("...", "").replace(",", "")
    if not (letters.isascii() and letters.isalpha()) or [len(each) for each in labels[:2]] != ranks:
        raise Unfit("its equation is no plain product")
    return labels


_READERS: dict[str, Callable[[Site, Multiplication], None]] = {
    "MatMul": lambda site, found: None,
    "FusedMatMul": _fused_matmul,
    "Gemm": _gemm,
    "FusedGemm": _gemm,
    "Einsum": _einsum,
}
