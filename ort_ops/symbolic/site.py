"""One node as the inference rules see it: its operands' facts, whether given as inputs or as attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ort_ops import dtypes
from ort_ops.symbolic.dims import Dim, Dims, guess

# The operators' table imports this module, and must load without ONNX.
if TYPE_CHECKING:
    import onnx_ir as ir

    from ort_ops.symbolic.facts import Facts

# The guess for a size about which nothing at all is known.
TYPICAL_SIZE = 512
# The most elements of a computed tensor whose contents are tracked. ORT's own limit for the CPU is 100.
MAX_TRACKED = 64

_INT32, _INT64 = dtypes.ONNX_CODE[dtypes.INT32], dtypes.ONNX_CODE[dtypes.INT64]

CONTRIB = "com.microsoft"


class Unknown(Exception):
    """A rule needs a fact that is missing."""


# What a rule raises on a node that lacks a fact or is invalid. Reporting an invalid node is left to ORT.
NO_ANSWER = (Unknown, ArithmeticError, AttributeError, IndexError, TypeError, ValueError)


def operator(node: ir.Node) -> str:
    """The node's type if it is one of ONNX's or ORT's own, and otherwise a name that no table holds."""
    return node.op_type if node.domain in ("", "ai.onnx", CONTRIB) else f"{node.domain}::{node.op_type}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def given_inputs(node: ir.Node) -> tuple[ir.Value | None, ...]:
    """Without the absent ones at the end."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return tuple(inputs)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown
    return axis % rank


class Site:
    """Methods raise `Unknown` where a fact is missing."""

    def __init__(self, node: ir.Node, facts: Facts, opset: int) -> None:
        self.node = node
        self.op = operator(node)
        self.facts = facts
        self.symbols = facts.symbols
        self.opset = opset
        self.inputs = [facts[value] for value in node.inputs]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.node.inputs[position] is not None

    def dims(self, position: int = 0, rank: int | None = None) -> Dims:
        """The shape of an input. Give `rank` if the operator fails on any other: it then need not be known."""
        fact = self.inputs[position]
        if fact.dims is None and rank is not None:
            typical = fact.guess if fact.guess and len(fact.guess) == rank else (TYPICAL_SIZE,) * rank
            value = self.node.inputs[position]
            return tuple(self.symbols.fresh(size, key=(value, rank, axis)) for axis, size in enumerate(typical))
        if fact.dims is None or rank not in (None, len(fact.dims)):
            raise Unknown
        return fact.dims

    def size(self, dim: Dim) -> Dim:
        """`dim`, for an operator that fails if it is negative."""
        if isinstance(dim, int) and dim < 0:
            raise Unknown
        return self.symbols.maximum(dim, 0)

    def some_size(self, like: Dim = TYPICAL_SIZE) -> Dim:
        """A size of which nothing is proven."""
        return self.symbols.fresh(guess(like))

    def broadcast(self, *shapes: Dims) -> Dims:
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, dim in enumerate(shape, rank - len(shape)):
                result[axis] = self.symbols.broadcast(result[axis], dim)
        return tuple(result)

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, as an axis of the first input."""
        return normal_axis(self.attribute("axis", default), len(self.dims()))

    def is_last_axis(self, default: int) -> bool:
        """Whether the `axis` attribute names it. For -1, that holds at any rank."""
        return self.attribute("axis", default) == -1 or self.axis(default) == len(self.dims()) - 1

    def constant(self, position: int) -> np.ndarray:
        if (constant := self.inputs[position].constant) is None:
            raise Unknown
        return constant

    def wrapped(self, items: Sequence[Dim], dtype: int | None = None) -> np.ndarray:
        """Exact results as the ONNX type `dtype` holds them, by default the first input's."""
        bits = 32 if (dtype or self.inputs[0].dtype) == _INT32 else 64
        return np.array([self.symbols.wrapped(item, bits) for item in items], dtype=object)

    def contents(self, position: int) -> np.ndarray:
        """The elements of an input. Those of a short integer tensor that are not known get a symbol each."""
        fact = self.inputs[position]
        if fact.contents is not None:
            return fact.contents
        shape = [dim for dim in self.dims(position) if isinstance(dim, int)]
        if fact.dtype not in (_INT32, _INT64) or shape != list(self.dims(position)):
            raise Unknown
        if len(shape) > 1 or sum(shape) > MAX_TRACKED:
            raise Unknown
        value = self.node.inputs[position]
        typical = np.full(shape, TYPICAL_SIZE) if fact.guessed_contents is None else fact.guessed_contents
        items = [self.symbols.fresh(int(item), key=(value, i), signed=True) for i, item in enumerate(typical.flat)]
        return np.array(items, dtype=object).reshape(shape)

    def sizes(self, position: int, name: str = "") -> list[Dim] | None:
        """A list operand, from the attribute `name` of older opsets or from an input. None if it is absent."""
        if name in self.node.attributes:
            return list(self.attribute(name))
        if not self.has(position):
            return None
        contents = self.contents(position)
        if contents.dtype.kind not in "iuO":
            raise Unknown
        return list(contents.ravel().tolist())

    def numbers(self, position: int, name: str = "") -> list[int] | None:
        """Like `sizes`, for an operand that must be constant."""
        sizes = self.sizes(position, name)
        if sizes is None:
            return None
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) != len(sizes):
            raise Unknown
        return numbers

    def required(self, position: int, name: str = "") -> list[Dim]:
        sizes = self.sizes(position, name)
        if sizes is None:
            raise Unknown
        return sizes


# Gives the shapes that ORT's kernels give the leading outputs, in every run that succeeds. None is one that is unknown.
ShapeRule = Callable[[Site], Sequence[Dims | None]]


def same_shape(site: Site) -> list[Dims]:
    return [site.dims()]


def broadcasting(site: Site) -> list[Dims]:
    if site.attribute("broadcast"):  # Before opset 7.
        return [site.dims()]
    return [site.broadcast(*map(site.dims, range(len(site.inputs))))]


def same_rank(site: Site) -> list[Dims]:
    return [tuple(map(site.some_size, site.dims())) for _ in site.node.outputs]


def or_same_rank(rule: ShapeRule) -> ShapeRule:
    """For an operator whose outputs have the rank of its first input, even where `rule` proves no more."""

    def lenient(site: Site) -> Sequence[Dims | None]:
        try:
            return rule(site)
        except Unknown:
            return same_rank(site)

    return lenient
