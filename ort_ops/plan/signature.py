"""A call's inputs as one list of integers, which is all that a plan reads. The C bridge writes the same list.

It starts with the number of inputs. Each input then has its `Layout` and, unless it is absent, its ONNX type, rank,
sizes and address. A host input's words follow, or a strided input's strides in elements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import restrided, stored
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Shape, Size, maximum, minimum, pinned, product, total
from ort_ops.ops.base import HostValue

ALIGNED_ADDRESS = 1 << 20  # Stands for memory that does not exist yet.


class Layout(IntEnum):
    ABSENT = 0
    CONTIGUOUS = 1
    HOST = 2
    STRIDED = 3


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int, ...]


Inputs = Sequence[TensorSpec | np.ndarray | None]


def words_of(inputs: Inputs) -> list[int]:
    """The signature of a call that is only expected. An array is an input on the host."""
    words = [len(inputs)]
    for each in inputs:
        if isinstance(each, TensorSpec):
            words += device_words(np.dtype(each.dtype), each.shape, ALIGNED_ADDRESS)
        else:
            words += [Layout.ABSENT] if each is None else host_words(each)
    return words


def device_words(dtype: DType, shape: Sequence[int], address: int, strides: Sequence[int] | None = None) -> list[int]:
    layout = Layout.CONTIGUOUS if strides is None else Layout.STRIDED
    return [layout, dtypes.ONNX_CODE[dtype], len(shape), *shape, address, *(strides or ())]


def host_words(array: np.ndarray) -> list[int]:
    value = HostValue.of(array)
    return [Layout.HOST, dtypes.ONNX_CODE[value.dtype], array.ndim, *array.shape, 0, *map(pinned, value.words)]


def operands(take: Callable[[], Size]) -> list[Lazy | HostValue | None]:
    """Reads a signature. What decides where later words lie is pinned before they are read."""
    inputs: list[Lazy | HostValue | None] = []
    for _ in range(pinned(take())):
        layout = pinned(take())
        if layout == Layout.ABSENT:
            inputs.append(None)
            continue
        dtype = dtypes.from_onnx(pinned(take()))
        shape = tuple(take() for _ in range(pinned(take())))
        address = take()
        if layout == Layout.HOST:
            sizes = tuple(map(pinned, shape))
            HostValue.check_size(sizes)
            inputs.append(HostValue(dtype, sizes, tuple(take() for _ in range(math.prod(sizes)))))
        elif layout == Layout.STRIDED:
            inputs.append(_strided(dtype, shape, address, [take() for _ in shape]))
        else:
            inputs.append(stored(Buffer(dtype, address, product(shape)), shape))
    return inputs


def _strided(dtype: DType, shape: Shape, address: Size, strides: Sequence[Size]) -> Lazy:
    axes = list(zip(shape, strides, strict=True))
    before = -total((size - 1) * minimum(stride, 0) for size, stride in axes)
    span = before + total((size - 1) * maximum(stride, 0) for size, stride in axes) + 1
    return restrided(stored(Buffer(dtype, address - before * dtype.itemsize, span), (span,)), shape, axes, before)
