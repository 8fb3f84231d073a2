"""Arithmetic on tensors with Python's operators, carried out in float32 for the 16-bit floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, common_dtype
from ort_ops.indexmap.sizes import Size
from ort_ops.ops.base import constant

Operand: TypeAlias = "Term | float"


@dataclass(frozen=True)
class Term:
    t: Algebra
    tensor: Tensor
    rough: bool = False  # It came from float16 and goes back there, so the rough functions will do.

    def call(self, function: str, *others: Operand) -> "Term":
        operands = (self.like(other).tensor for other in others)
        return Term(self.t, self.t.map(function, self.tensor, *operands), self.rough)

    def like(self, value: Operand) -> "Term":
        """`value`, with a number turned into this term's dtype."""
        return value if isinstance(value, Term) else Term(self.t, constant(self.t, value, self.tensor.dtype))

    def where(self, condition: "Term", other: Operand) -> "Term":
        return condition.call("select", self, self.like(other))

    def clipped(self, low: "Operand | None", high: "Operand | None") -> "Term":
        """NaN stays NaN, and `high` wins if the bounds cross."""
        result = self if low is None else self.like(low).where(self < low, self)
        return result if high is None else self.like(high).where(result > high, result)

    def reduced(self, function: str) -> "Term":
        return Term(self.t, self.t.reduce(function, self.tensor))

    def to(self, dtype: DType) -> Tensor:
        return self.t.convert(self.tensor, dtype)

    def __add__(self, other: Operand) -> "Term":
        return self.call("add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self.call("subtract", other)

    def __mul__(self, other: Operand) -> "Term":
        return self.call("multiply", other)

    def __truediv__(self, other: Operand) -> "Term":
        return self.call("divide", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        return self.call("negate")

    def __lt__(self, other: Operand) -> "Term":
        return self.call("less", other)

    def __gt__(self, other: Operand) -> "Term":
        return self.like(other) < self


def term(t: Algebra, x: Tensor) -> Term:
    widened = t.convert(x, dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x
    return Term(t, widened, rough=x.dtype == dtypes.FLOAT16)


def terms(t: Algebra, *operands: Tensor) -> list[Term]:
    """The terms of operands that must share a dtype."""
    common_dtype(operands)
    return [term(t, operand) for operand in operands]


def number(t: Algebra, size: Size) -> Term:
    """A size, as an int64."""
    return Term(t, t.size(size))


def check_narrow_axes(sizes: Sequence[Size]) -> None:
    """Places in an image are int32, which halves their arithmetic. They may lie a little outside it."""
    if any(size > 2**30 for size in sizes):
        raise InvalidInput(f"an image of {tuple(sizes)} has an axis above the limit of {2**30}.")


def narrow_number(t: Algebra, size: Size) -> Term:
    """A size, as an int32."""
    return Term(t, t.convert(t.size(size), dtypes.INT32))


def places_along(t: Algebra, count: Size, later_axes: int) -> Term:
    """0 to `count - 1` as int32, shaped to broadcast along an axis that has so many after it."""
    return Term(t, t.reshape(t.convert(t.iota(count), dtypes.INT32), (count, *[1] * later_axes)))
