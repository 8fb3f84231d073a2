"""Scalar expressions: what one element of a tensor is made of."""

from collections.abc import Iterable
from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.index import Index, split_vector
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, Node, make
from ort_ops.indexmap.sizes import Size

_FORGETS_NAN_BITS = frozenset({"add", "subtract", "multiply", "divide"})


@dataclass(frozen=True, eq=False)
class Buffer:
    """`count` elements of device memory."""

    dtype: DType
    address: Size
    count: Size


@dataclass(frozen=True, eq=False)
class Argument:
    """A word that is passed to the kernel. It is compared by identity, so a chance equality adds no guard."""

    word: Size


class Scalar(Node):
    dtype: DType


@dataclass(eq=False)
class Word(Scalar):
    """A value by its bits."""

    dtype: DType
    bits: int | Argument


@dataclass(eq=False)
class Flag(Scalar):
    """A condition that a schedule provides, as C text."""

    text: str
    variation: int
    dtype = dtypes.BOOL

    def own_variation(self) -> int:
        return self.variation


@dataclass(eq=False)
class Given(Scalar):
    """A value that a schedule has in a register, as C text."""

    dtype: DType
    text: str
    variation: int

    def own_variation(self) -> int:
        return self.variation


@dataclass(eq=False)
class Position(Scalar):
    index: Index
    dtype = dtypes.INT64

    def operands(self) -> Iterable[Node]:
        return (self.index,)


@dataclass(eq=False)
class Below(Scalar):
    index: Index
    bound: Size
    dtype = dtypes.BOOL

    def operands(self) -> Iterable[Node]:
        return (self.index,)


@dataclass(eq=False)
class Load(Scalar):
    """Gives 0, and touches no memory, unless `when` holds."""

    dtype: DType
    buffer: Buffer
    index: Index
    when: Scalar | None

    def operands(self) -> Iterable[Node]:
        return (self.index,) if self.when is None else (self.index, self.when)


@dataclass(eq=False)
class Call(Scalar):
    """A function of scalar.cuh."""

    dtype: DType
    function: str
    arguments: tuple[Scalar, ...]

    def operands(self) -> Iterable[Node]:
        return self.arguments


@dataclass(eq=False)
class Fold(Scalar):
    """Combines `value` over the row that a group of threads holds."""

    dtype: DType
    function: str
    value: Scalar

    def operands(self) -> Iterable[Node]:
        return (self.value,)

    def own_variation(self) -> int:
        return self.value.varies & ~(BY_ITEM | BY_LANE)


def call(dtype: DType, function: str, *arguments: Scalar) -> Scalar:
    if function in _FORGETS_NAN_BITS:
        arguments = tuple(map(_with_any_nan, arguments))
    return make(Call, dtype, function, arguments)


def _with_any_nan(value: Scalar) -> Scalar:
    """Without the work that the casts which end `value` do to give a NaN certain bits."""
    conversions = []
    while isinstance(value, Call) and value.function in ("cast", "convert"):
        conversions.append(value.dtype)
        (value,) = value.arguments
    for dtype in reversed(conversions):
        value = make(Call, dtype, "convert", (value,))
    return value


def below(index: Index, bound: Size) -> Scalar:
    """`index < bound`, for an index that is not negative. It is tested once a vector where that is enough."""
    if vector := split_vector(index, bound):
        return below(vector[0], bound // vector[1])
    return make(Below, index, bound)


def both(first: Scalar | None, second: Scalar) -> Scalar:
    return second if first is None else call(dtypes.BOOL, "bit_and", first, second)
