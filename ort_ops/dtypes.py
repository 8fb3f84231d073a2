"""The element types of the domain, and their ONNX codes.

NumPy has bfloat16 and float8 from ml_dtypes, whose import can take a second. So the sets and tables here hold codes,
and only asking for such a dtype, or going through one of them, imports it.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import numpy as np

from ort_ops.errors import InvalidInput

DType = np.dtype[Any]
_Value = TypeVar("_Value")

_FIRST_OF_ML_DTYPES = 16
_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
}
_CODES = {name: code for code, name in _NAMES.items()}


@functools.cache
def _dtype(code: int) -> DType:
    name = _NAMES[code]
    return np.dtype(name if code < _FIRST_OF_ML_DTYPES else getattr(importlib.import_module("ml_dtypes"), name))


@functools.lru_cache(maxsize=256)
def _code(dtype: object) -> int:
    """0 for anything that is no dtype of the domain."""
    code = _CODES.get(dtype.name, 0) if isinstance(dtype, np.dtype) else 0
    return code if code and _dtype(code) == dtype else 0


class Types(Set[DType]):
    _codes: frozenset[int]

    def __init__(self, members: Iterable[DType] = (), codes: Iterable[int] = ()) -> None:
        self._codes = frozenset([*codes, *(members._codes if isinstance(members, Types) else map(_code, members))]) - {
            0
        }

    def __contains__(self, dtype: object) -> bool:
        return _code(dtype) in self._codes

    def __iter__(self) -> Iterator[DType]:
        return map(_dtype, sorted(self._codes))

    def __len__(self) -> int:
        return len(self._codes)

    def __hash__(self) -> int:
        return hash(self._codes)

    def __or__(self, other: Set[Any]) -> "Types":
        return Types(other, self._codes)

    __ror__ = __or__

    def __sub__(self, other: Set[Any]) -> "Types":
        return Types(codes=self._codes - Types(other)._codes)


class Table(Mapping[DType, _Value]):
    """What `rule` gives for each dtype of the domain."""

    def __init__(self, rule: Callable[[DType], _Value]) -> None:
        self._rule = rule

    def __getitem__(self, dtype: DType) -> _Value:
        if not _code(dtype):
            raise KeyError(dtype)
        return self._rule(dtype)

    def __iter__(self) -> Iterator[DType]:
        return iter(ALL)

    def __len__(self) -> int:
        return len(ALL)


class _ByCode(Mapping[int, DType]):
    def __getitem__(self, code: int) -> DType:
        return _dtype(code)

    def __iter__(self) -> Iterator[int]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


BY_ONNX_CODE = _ByCode()
ONNX_CODE = Table(_code)

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16: DType  # `__getattr__` gives it.
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

ALL = Types(codes=_NAMES)
INTEGERS = Types(codes=(code for name, code in _CODES.items() if "int" in name))
FLOATS = ALL - INTEGERS - {BOOL}
FLOAT8S = Types(codes=(code for name, code in _CODES.items() if name.startswith("float8")))
HALVES = Types([FLOAT16], [_CODES["bfloat16"]])

_CHOICES = ", ".join(sorted(_CODES))


def __getattr__(name: str) -> DType:
    if name != "BFLOAT16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _dtype(_CODES["bfloat16"])


def resolve(spec: Any) -> DType:
    """The dtype that `spec` names: a name, or anything that `np.dtype` accepts."""
    if isinstance(spec, str) and spec in _CODES:
        return _dtype(_CODES[spec])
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


def largest(dtype: DType) -> float:
    """The largest finite value of a floating-point type."""
    library = np if ONNX_CODE[dtype] < _FIRST_OF_ML_DTYPES else importlib.import_module("ml_dtypes")
    return float(library.finfo(dtype).max)
