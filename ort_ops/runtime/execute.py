"""Runs an operator on arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.cuda import driver, store
from ort_ops.cuda.cupy_arrays import cupy, downloaded, uploaded
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.ops import Cast, Op, Split
from ort_ops.ops.base import HostValue
from ort_ops.ops.twin import NumpyAlgebra
from ort_ops.plan import signature
from ort_ops.runtime.bridge.calls import BridgeRun

# A strided input needs code for each part, so for more than these it is made contiguous first.
_MAX_STRIDED_PARTS = 8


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


def run_cupy(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """The outputs, as new CuPy arrays, computed on the inputs' device and CuPy's current stream there.

    Host inputs are NumPy arrays.
    """
    cp = cupy()
    current = cp.cuda.runtime.getDevice()
    device_id, words = current, [len(inputs)]
    for position, array in enumerate(inputs):
        if array is None:
            words.append(signature.Layout.ABSENT)
        elif position in op.host_inputs:
            words += signature.host_words(array)
        else:
            if array.dtype not in dtypes.ALL:
                dtypes.resolve(array.dtype)
            memory, strides = array.data, None
            if (memory.ptr % array.itemsize) or not array.flags.c_contiguous:
                if memory.ptr % array.itemsize or any(stride % array.itemsize for stride in array.strides):
                    raise InvalidInput(
                        f"the array is not aligned to its {array.itemsize}-byte elements. Copy it first."
                    )
                strides = [stride // array.itemsize for stride in array.strides]
                if isinstance(op, Split) and op.count > _MAX_STRIDED_PARTS:
                    return run_cupy(op, [*run_cupy(Cast(dtypes.ONNX_CODE[array.dtype]), [array]), *inputs[1:]])
            device_id = memory.device_id if array.size else device_id
            words += signature.device_words(array.dtype, array.shape, memory.ptr, strides)
    if device_id != current:
        with cp.cuda.Device(device_id):
            return run_cupy(op, inputs)
    run = _CupyRun(cp, device_id)
    try:
        run.run(store.shared(op, run.gpu), words)
    except MemoryError as error:
        raise _too_large(error) from None
    return [run.outputs[position] for position in range(len(run.outputs))]


def run_through_gpu(op: Op, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """`run_cupy`, from and to host memory."""
    try:
        on_device = [each if each is None or n in op.host_inputs else uploaded(each) for n, each in enumerate(inputs)]
        return [downloaded(each) for each in run_cupy(op, on_device)]
    except MemoryError as error:
        raise _too_large(error) from None


class _CupyRun(BridgeRun):
    def __init__(self, cp: Any, device_id: int) -> None:
        super().__init__(driver.gpu(device_id), cp.cuda.get_current_stream(device_id).ptr)
        self.gpu.make_current()
        self._cp = cp
        self.outputs: dict[int, Any] = {}
        self._scratch: list[Any] = []

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        # CuPy holds float8 arrays, but only in memory that it is given.
        memory = self._cp.cuda.alloc(math.prod(shape)) if dtype in dtypes.FLOAT8S else None
        array = self.outputs[position] = self._cp.ndarray(shape, dtype, memory)
        return array.data.ptr

    def scratch(self, size_bytes: int) -> int:
        self._scratch.append(self._cp.cuda.alloc(size_bytes))
        return self._scratch[-1].ptr


def _too_large(error: MemoryError) -> InvalidInput:
    return InvalidInput(f"the output is too large to allocate ({error}). Check the sizes asked for.")
