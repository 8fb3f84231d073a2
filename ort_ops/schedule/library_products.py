"""What cuBLASLt can do of a product: the factors that it reads in place, and the epilogues that it has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.index import Index, constant_index
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.nodes import make
from ort_ops.indexmap.scalar import Buffer, Call, Load, Scalar, Word
from ort_ops.indexmap.sizes import Shape, Size, assume, is_empty, maximum, prefer, product
from ort_ops.indexmap.views import Grid, View, view_of
from ort_ops.ops.product import Product
from ort_ops.ops.standard.activations import tanh_gelu
from ort_ops.ops.standard.formula import Term
from ort_ops.schedule.card import VECTOR_BYTES, aligned

WORKSPACE_BYTES = 4 << 20


class Matrices(NamedTuple):
    """A batch of them. `leading` is the step from row to row, or from column to column if they are `transposed`."""

    address: Size
    transposed: bool
    leading: Size
    batch_stride: Size

    @classmethod
    def packed(cls, address: Size, rows: Size, columns: Size) -> "Matrices":
        return cls(address, False, columns, rows * columns)


class Epilogue(NamedTuple):
    """`alpha * product + beta * addend + bias`, with one element of the bias for each column, and maybe a tanh GELU.

    The library has a ReLU too, but some of its kernels turn a NaN into 0 there.
    """

    alpha: float = 1.0
    beta: float = 0.0
    addend: Matrices | None = None
    bias_address: Size | None = None
    gelu: bool = False

    @property
    def adds(self) -> bool:
        return self.addend is not None or self.bias_address is not None


def in_place(factor: Lazy) -> Matrices | None:
    """None if it has to be written out first."""
    shape = product(factor.shape[:-2]), *factor.shape[-2:]
    view = view_of(IndexMaps().reshape(factor, shape))
    return view and _matrices(view, shape)


def _matrices(view: View, shape: Shape) -> Matrices | None:
    batch_stride, *strides = view.strides
    for transposed, outer, inner in [(False, 0, 1), (True, 1, 0)]:
        length = shape[1 + inner]
        leading = length if prefer(shape[1 + outer] == 1) else strides[outer]
        if (prefer(length == 1) or prefer(strides[inner] == 1)) and _at_least(leading, length):
            return (
                Matrices(view.address, transposed, maximum(leading, 1), batch_stride)
                if _at_least(batch_stride, 0)
                else None
            )
    return None


def _at_least(size: Size, least: Size) -> bool:
    return prefer(size >= least) or (not prefer(size <= 0) and assume(size >= least))


class Sums:
    """The rule of a product `[batch, rows, columns]`, which reads it from wherever it comes to be `stored`."""

    def __init__(self, left: Lazy, right: Lazy) -> None:
        self.shape = product(left.shape[:-2]), left.shape[-2], right.shape[-1]
        self.stored = Buffer(left.dtype, 0, product(self.shape))
        self.tensor = Lazy(left.dtype, self.shape, self)

    def __call__(self, index: Index, when: Scalar | None) -> Scalar:
        return make(Load, self.stored.dtype, self.stored, index, when)


def finishes(
    op: Product, sums: Sequence[Sums], outputs: Sequence[Lazy], inner: Size
) -> dict[int, tuple[int, Epilogue]]:
    """By product, the output that the library makes of it, if that needs no other and no other needs it."""
    found, read = {}, op.products_read
    for number, each in enumerate(sums):
        readers = [place for place, products in enumerate(read) if number in products]
        if len(readers) != 1 or read[place := readers[0]] != {number}:
            continue
        epilogue = _epilogue_of(outputs[place], each.stored, each.shape)
        # A sum of no terms is filled with zeros, and nothing more is done to it.
        if epilogue and (not epilogue.adds or assume(inner != 0)):
            found[number] = place, epilogue
    return found


def _epilogue_of(output: Lazy, sums: Buffer, shape: Shape) -> Epilogue | None:
    """How the library makes `output` of the product `[batch, rows, columns]` that it reads from `sums`, if it can.

    It rounds only once, at the end.
    """
    if output.dtype != sums.dtype or output.reductions or is_empty(shape) or not prefer(output.count == product(shape)):
        return None
    grid = Grid(shape)
    value = _unrounded(Reader().read(output, grid.index, None), sums.dtype)
    argument = _gelu_argument(value, sums.dtype)
    terms = _terms(argument or value, 1.0, sums.dtype) or []
    own = [factor for load, factor in terms if load.buffer is sums and load.index is grid.index]
    if len(own) != 1 or not all(_is_ordinary(factor) for _, factor in terms):
        return None
    epilogue = Epilogue(own[0], gelu=argument is not None)
    for load, factor in terms:
        if load.buffer is sums and load.index is grid.index:
            continue
        if load.buffer is sums or (view := grid.view(load)) is None:
            return None
        is_row = all(prefer(stride == step) for stride, step in zip(view.strides, (0, 0, 1), strict=True))
        if is_row and factor == 1 and epilogue.bias_address is None and aligned(VECTOR_BYTES, view.address):
            epilogue = epilogue._replace(bias_address=view.address)
        elif epilogue.addend is None and (addend := _matrices(view, shape)) and not addend.transposed:
            epilogue = epilogue._replace(addend=addend, beta=factor)
        else:
            return None
    return epilogue


def _is_ordinary(factor: float) -> bool:
    """The library does not read a term whose factor is 0, and so would lose its NaNs."""
    return math.isfinite(factor) and 2.0**-60 < abs(factor) < 2.0**60


def _unrounded(value: Scalar, dtype: DType) -> Scalar:
    """Without the conversions between `dtype` and float32 that end it."""
    while isinstance(value, Call) and value.function in ("cast", "convert"):
        if not {value.dtype, value.arguments[0].dtype} <= {dtype, dtypes.FLOAT32}:
            break
        (value,) = value.arguments
    return value


def _gelu_argument(value: Scalar, dtype: DType) -> Scalar | None:
    # The library's tanh is an approximation, good for 11 bits.
    if isinstance(value, Call) and value.function == "multiply" and dtype in dtypes.HALVES:
        argument = value.arguments[0]
        if argument.dtype == dtypes.FLOAT32:
            x = Term(IndexMaps(), Lazy(dtypes.FLOAT32, (), lambda index, when: argument), dtype == dtypes.FLOAT16)
            if Reader().read(tanh_gelu(x).tensor, constant_index(0), None) is value:
                return argument
    return None


def _terms(value: Scalar, factor: float, dtype: DType) -> list[tuple[Load, float]] | None:
    """`factor * value` as a sum of loads, each with a factor."""
    value = _unrounded(value, dtype)
    if isinstance(value, Load):
        return [(value, factor)] if value.dtype == dtype and value.when is None else None
    if not isinstance(value, Call) or value.function not in ("add", "subtract", "multiply", "divide"):
        return None
    left, right = value.arguments
    if value.function in ("add", "subtract"):
        first = _terms(left, factor, dtype)
        second = first and _terms(right, factor if value.function == "add" else -factor, dtype)
        return first + second if first and second and len(first + second) <= 3 else None
    if number := _number(right, dtype):
        return _terms(left, factor * number if value.function == "multiply" else factor / number, dtype)
    if value.function == "multiply" and (number := _number(left, dtype)):
        return _terms(right, factor * number, dtype)
    return None


def _number(value: Scalar, dtype: DType) -> float | None:
    if isinstance(value, Call) and value.function in ("cast", "convert") and value.dtype == dtypes.FLOAT32:
        (value,) = value.arguments
    if not isinstance(value, Word) or not isinstance(value.bits, int) or value.dtype not in (dtype, dtypes.FLOAT32):
        return None
    return float(np.array(value.bits).astype(dtypes.bits_of(value.dtype)).view(value.dtype))
