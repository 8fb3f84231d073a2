"""NumPy views of host memory that belongs to ONNX Runtime."""

from typing import Any

import numpy as np

from ort_ops.dtypes import DType


class _Loan:
    """Lends NumPy an address. A ctypes array would do, but ctypes keeps a class for every length that it has seen."""

    __slots__ = ("__array_interface__",)
    __array_interface__: dict[str, Any]


def host_view(address: int, dtype: DType, shape: tuple[int, ...], read_only: bool = False) -> tuple[np.ndarray, Any]:
    """The view, and the object that it and every view made from it refer to."""
    loan = _Loan()
    if 0 in shape:
        return np.empty(shape, dtype), loan
    # An array interface cannot name the types of ml_dtypes.
    loan.__array_interface__ = {"data": (address, read_only), "shape": shape, "typestr": f"<u{dtype.itemsize}"}
    return np.asarray(loan).view(dtype), loan
