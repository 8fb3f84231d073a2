"""The few tensor primitives that every operator is written in, and the shape rules that they share.

There are two implementations: index maps, from which kernels are generated, and NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.sizes import Shape, Size, assume, indicator, maximum, prefer, product, typically

# An array of the algebra at hand: anything with `shape` and `dtype`.
Tensor = Any

MAX_RANK = 32
MAX_BYTES = 1 << 48

_REALS: dtypes.Types = dtypes.Types({dtypes.FLOAT32, dtypes.FLOAT64})
_NUMBERS = _REALS | dtypes.INTEGERS
_BITS = dtypes.INTEGERS | {dtypes.BOOL}

# The scalar functions of `Algebra.map`, and the dtypes that each takes. codegen/kernels/scalar.cuh defines them.
FUNCTIONS: dict[str, dtypes.Types] = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "fmod", "negate", "absolute", "sign"], _NUMBERS),
    **dict.fromkeys(["minimum", "maximum", "relu", "less", "less_equal"], _NUMBERS),
    **dict.fromkeys(["power", "sqrt", "exp", "log", "log1p", "sin", "cos", "tan", "tanh", "erf"], _REALS),
    **dict.fromkeys(["floor", "ceil", "rint"], _REALS),
    # Far within a float16's last place, so they serve a result that is rounded to one.
    **dict.fromkeys(["rough_exp", "rough_sigmoid", "rough_normal_cdf"], dtypes.Types({dtypes.FLOAT32})),
    **dict.fromkeys(["bit_and", "bit_or", "bit_xor", "bit_not"], _BITS),
    "equal": _NUMBERS | {dtypes.BOOL},
    "ordinal": dtypes.Types({dtypes.FLOAT32}),  # An int32 in the same order. That of a NaN is arbitrary.
    "select": dtypes.ALL,
}
_COMPARISONS = frozenset({"less", "less_equal", "equal"})


class Algebra(Protocol):
    """Axes are non-negative and shapes are valid by the time that they reach a primitive."""

    def scalar(self, dtype: DType, word: Size) -> Tensor:
        """A rank-0 tensor whose bits are the low bits of `word`."""

    def size(self, size: Size) -> Tensor:
        """An int64 `scalar` that is never compiled into a kernel, because it is likely to differ next time."""

    def known_number(self, x: Tensor) -> float | None:
        """The value of a one-element tensor, if it is known while planning."""

    def iota(self, count: Size) -> Tensor:
        """0 to `count - 1`, as int64."""

    def reshape(self, x: Tensor, shape: Shape) -> Tensor: ...

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor: ...

    def slice(self, x: Tensor, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """ONNX's Gather. Like stock ORT, an index out of range is an error on the CPU and gives 0 on CUDA."""

    def take_along(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """`take`, element by element. The shapes differ only on `axis`."""

    def pick(self, x: Tensor, shape: Shape, places: Mapping[int, Tensor]) -> Tensor:
        """Reads `x` at `places` along some axes, and along the others at the element's own place in `shape`.

        The places are integers that broadcast to `shape`, and must be in range.
        """

    def scatter(self, x: Tensor, places: Tensor, updates: Tensor, function: str | None) -> Tensor:
        """`x` with each update at its flat int64 place, unless that is out of range. The two have one shape.

        The `function` of `reduce` combines it with what is there. With none, any of the updates to one place may stay.
        """

    def map(self, function: str, *operands: Tensor) -> Tensor:
        """One of `FUNCTIONS`, with broadcasting."""

    def cast(self, x: Tensor, to: DType, saturate: bool = True) -> Tensor:
        """The Cast operator."""

    def convert(self, x: Tensor, to: DType) -> Tensor:
        """`cast`, but free to give any NaN for a NaN."""

    def reduce(self, function: str, x: Tensor) -> Tensor:
        """Folds a last axis, not known to be empty, into size 1, with "add", "multiply", "minimum" or "maximum".

        The elements have 32 or 64 bits, and are not unsigned.
        """

    def scan(self, x: Tensor, axis: int, to: DType, exclusive: bool, reverse: bool) -> Tensor:
        """The running sums of 32- or 64-bit numbers, each converted to `to`. `exclusive` leaves out the own element."""

    def one_hot(self, indices: Tensor, depth: Size, axis: int, off: Tensor, on: Tensor) -> Tensor:
        """Inserts an axis of size `depth`. Indices are int64, and all-off when they are out of range."""

    def require_below(self, indices: Tensor, depth: Size) -> None:
        """Fails with `out_of_depth` unless every int64 index is in `[0, depth)`."""

    def where_index(self, mask: Tensor, transposed: bool, size: Size | None, fill: int) -> list[Tensor]:
        """The coordinates of a bool tensor's true elements. With `size`: that many, and the true count."""


def result_dtype(function: str, operands: Sequence[Tensor]) -> DType:
    """The dtype that `Algebra.map` gives."""
    if function == "select":
        condition, *operands = operands
        if condition.dtype != dtypes.BOOL:
            raise InvalidInput(f"the condition is {condition.dtype}. Use bool.")
    dtype = common_dtype(operands)
    if dtype not in FUNCTIONS[function]:
        raise InvalidInput(f"{function} is not defined for {dtype}. Cast the operands first.")
    return dtypes.BOOL if function in _COMPARISONS else dtypes.INT32 if function == "ordinal" else dtype


def fold_identity(function: str, dtype: DType) -> float:
    """What `Algebra.reduce` would give for no elements."""
    low, high = (0, 1) if dtype == dtypes.BOOL else (-math.inf, math.inf)
    if dtype in dtypes.INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"add": 0, "multiply": 1, "minimum": high, "maximum": low}[function]


def common_dtype(operands: Sequence[Tensor]) -> DType:
    if any(operand.dtype != operands[0].dtype for operand in operands):
        names = ", ".join(str(operand.dtype) for operand in operands)
        raise InvalidInput(f"the operands have different dtypes ({names}). Cast them to one.")
    return operands[0].dtype


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if prefer(size == result[axis]) or prefer(size == 1):
                continue
            known = result[axis]
            # Two free sizes are most likely equal, unless just one of them is typically 1.
            if prefer(known == 1) or (typically(known == 1) == typically(size == 1) and assume(size == known)):
                result[axis] = known if isinstance(known, int) and known != 1 else size
            elif indicator(known != 1) * indicator(size != 1) * (size - known) != 0:
                raise InvalidInput(f"shapes {' and '.join(map(str, shapes))} do not broadcast.")
            elif not isinstance(known, int):
                result[axis] = size if isinstance(size, int) else _unless_one(known, size)
    return checked_shape(result)


def _unless_one(size: Size, other: Size) -> Size:
    return maximum(size * indicator(size != 1), other * indicator(size == 1))


def checked_shape(shape: Sequence[Size]) -> Shape:
    """Refuses a shape that no tensor can have, before anything tries to allocate it."""
    if len(shape) > MAX_RANK:
        raise InvalidInput(f"rank {len(shape)} is above the limit of {MAX_RANK}.")
    if any(size < 0 for size in shape):
        raise InvalidInput(f"shape {tuple(shape)} has a negative size.")
    if product(maximum(size, 1) for size in shape) > MAX_BYTES:
        raise InvalidInput(f"the output shape {tuple(shape)} is too large to allocate. Check the sizes asked for.")
    return tuple(shape)


def checked_axis(axis: Size, rank: int) -> int:
    """The axis, counted from the front."""
    for candidate in range(-rank, rank):
        if axis == candidate:
            return candidate % rank
    remedy = f"Use {-rank} to {rank - 1}." if rank else "A scalar has no axes."
    raise InvalidInput(f"axis {axis} is out of range for rank {rank}. {remedy}")


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def out_of_depth(index: Size, depth: Size) -> InvalidInput:
    cause = "is negative" if index < 0 else f"is not below depth {depth}"
    return InvalidInput(
        f"index {index} {cause}, so it is out of range. Keep indices in [0, {depth}), or set allow_out_of_range."
    )
