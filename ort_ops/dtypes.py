"""The element types of the domain, and their ONNX codes."""

from typing import Any

import ml_dtypes
import numpy as np

from ort_ops.errors import InvalidInput

DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

BY_ONNX_CODE: dict[int, DType] = {
    1: FLOAT32,
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: INT32,
    7: INT64,
    9: BOOL,
    10: FLOAT16,
    11: FLOAT64,
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
    16: BFLOAT16,
    17: np.dtype(ml_dtypes.float8_e4m3fn),
    18: np.dtype(ml_dtypes.float8_e4m3fnuz),
    19: np.dtype(ml_dtypes.float8_e5m2),
    20: np.dtype(ml_dtypes.float8_e5m2fnuz),
}
ONNX_CODE: dict[DType, int] = {dtype: code for code, dtype in BY_ONNX_CODE.items()}

ALL = frozenset(ONNX_CODE)
INTEGERS = frozenset(dtype for dtype in ALL if dtype.kind in "iu")
FLOATS = ALL - INTEGERS - {BOOL}
FLOAT8S = frozenset(dtype for dtype in FLOATS if dtype.itemsize == 1)

_CHOICES = ", ".join(sorted(dtype.name for dtype in ALL))


def resolve(spec: Any) -> DType:
    """The dtype that `spec` names: a name, or anything that `np.dtype` accepts."""
    try:
        dtype = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in ALL:
        raise InvalidInput(f"dtype {spec!r} is not supported. Use one of {_CHOICES}.")
    return dtype


def from_onnx(code: int) -> DType:
    """The dtype of an ONNX `TensorProto.DataType`."""
    if code not in BY_ONNX_CODE:
        raise InvalidInput(f"ONNX element type {code} is not supported. Use one of {_CHOICES}.")
    return BY_ONNX_CODE[code]


def bits_of(dtype: DType) -> DType:
    """The unsigned integer type of the same size."""
    return np.dtype(f"u{dtype.itemsize}")
