"""Runs an operator on arrays."""

from collections.abc import Sequence

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.ops import Op
from ort_ops.ops.base import HostValue
from ort_ops.ops.twin import NumpyAlgebra


def numpy_views(op: Op, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The outputs, which may be strided and may share memory with the inputs."""
    operands: list[np.ndarray | HostValue | None] = []
    for position, array in enumerate(inputs):
        if array is not None:
            dtypes.resolve(array.dtype)
        operands.append(HostValue.of(array) if array is not None and position in op.host_inputs else array)
    try:
        with np.errstate(all="ignore"):
            return op.run(NumpyAlgebra(), operands)
    except MemoryError as error:
        raise _too_large(error) from None


def run_numpy(op: Op, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The outputs, as new contiguous arrays."""

    def owned(array: np.ndarray) -> np.ndarray:
        borrowed = any(each is not None and np.may_share_memory(array, each) for each in inputs)
        return np.array(array, order="C", copy=True if borrowed or not array.flags.writeable else None)

    try:
        return [owned(array) for array in numpy_views(op, inputs)]
    except MemoryError as error:
        raise _too_large(error) from None


def _too_large(error: MemoryError) -> InvalidInput:
    return InvalidInput(f"the output is too large to allocate ({error}). Check the sizes asked for.")
