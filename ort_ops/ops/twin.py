"""The primitives in NumPy: what every operator runs on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import broadcast_shape, out_of_depth, result_dtype


def _checked_divisor(divisor: np.ndarray) -> np.ndarray:
    if divisor.dtype in dtypes.INTEGERS and not divisor.all():
        raise InvalidInput("integer division by zero.")
    return divisor


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype in dtypes.INTEGERS:
        return (left - np.fmod(left, _checked_divisor(right))) // right
    return left / right


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _select(condition: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    bits = dtypes.bits_of(left.dtype)
    return np.where(condition, left.view(bits), right.view(bits)).view(left.dtype)


# The functions that NumPy has under another name, or not at all.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "fmod": lambda left, right: np.fmod(left, _checked_divisor(right)),
    "negate": np.negative,
    "relu": lambda x: np.where(x < 0, x.dtype.type(0), x),
    "power": np.float_power,  # `np.power` takes a square root for 0.5, which differs at -0.0 and -inf.
    "erf": _erf,
    "ordinal": lambda x: np.where(np.signbit(x), -1, 1) * np.abs(x).view(np.int32),
    "rough_exp": np.exp,
    "rough_sigmoid": lambda x: 1 / (np.exp(-x) + 1),
    "rough_normal_cdf": lambda x: (_erf(x.astype(np.float64) * math.sqrt(0.5)) + 1) / 2,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "select": _select,
}


class NumpyAlgebra:
    """Implements `Algebra`. Results may be views of the inputs. Call it under `np.errstate(all="ignore")`."""

    def scalar(self, dtype: DType, word: Any) -> np.ndarray:
        return np.array(word, np.int64).astype(dtypes.bits_of(dtype)).view(dtype)

    def size(self, size: Any) -> np.ndarray:
        return np.array(size, np.int64)

    def known_number(self, x: np.ndarray) -> float | None:
        return float(x.astype(np.float64).item()) if x.size == 1 else None

    def iota(self, count: Any) -> np.ndarray:
        return np.arange(count, dtype=np.int64)

    def reshape(self, x: np.ndarray, shape: Any) -> np.ndarray:
        return x.reshape(shape)

    def transpose(self, x: np.ndarray, order: Sequence[int]) -> np.ndarray:
        return x.transpose(order)

    def broadcast(self, x: np.ndarray, shape: Any) -> np.ndarray:
        return np.broadcast_to(x, shape)

    def slice(self, x: np.ndarray, axis: int, start: Any, count: Any, step: Any = 1) -> np.ndarray:
        before = (slice(None),) * axis
        return x[(*before, slice(start, None, step))][(*before, slice(count))]

    def concat(self, parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return np.concatenate(parts, axis)

    def take(self, x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(np.take(x, _checked_indices(indices, x.shape[axis]), axis))

    def take_along(self, x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
        return np.take_along_axis(x, _checked_indices(indices, x.shape[axis]), axis)

    def pick(self, x: np.ndarray, shape: Any, places: Mapping[int, np.ndarray]) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, x.dtype)
        own = np.ix_(*map(range, shape))
        return np.broadcast_to(x[tuple(places.get(axis, own[axis]) for axis in range(x.ndim))], shape)

    def scatter(self, x: np.ndarray, places: np.ndarray, updates: np.ndarray, function: str | None) -> np.ndarray:
        result, inside = x.flatten(), (places >= 0) & (places < x.size)
        if function is None:
            result[places[inside]] = updates[inside]
        else:
            getattr(np, function).at(result, places[inside], updates[inside])
        return result.reshape(x.shape)

    def map(self, function: str, *operands: np.ndarray) -> np.ndarray:
        dtype = result_dtype(function, operands)
        shape: Any = broadcast_shape(*(operand.shape for operand in operands))
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.asarray((_FUNCTIONS.get(function) or getattr(np, function))(*operands), dtype)

    def cast(self, x: np.ndarray, to: DType, saturate: bool = True) -> np.ndarray:
        result = _converted(x, to, saturate)
        if x.dtype != to and x.dtype in dtypes.FLOATS and to in dtypes.FLOATS and (is_nan := np.isnan(x)).any():
            # Hardware and libraries disagree on a NaN's payload, so it is dropped everywhere.
            signs = np.signbit(x[is_nan]) & ("fnuz" not in x.dtype.name)
            result[is_nan] = np.where(signs, -np.float32("nan"), np.float32("nan")).astype(to)
        return result

    def convert(self, x: np.ndarray, to: DType) -> np.ndarray:
        return _converted(x, to, saturate=True)

    def reduce(self, function: str, x: np.ndarray) -> np.ndarray:
        return getattr(np, function).reduce(np.ascontiguousarray(x), -1, x.dtype, keepdims=True)

    def scan(self, x: np.ndarray, axis: int, to: DType, exclusive: bool, reverse: bool) -> np.ndarray:
        rows = np.moveaxis(x, axis, -1)[..., :: -1 if reverse else 1]
        if exclusive:
            rows = np.concatenate([np.zeros_like(rows[..., :1]), rows[..., :-1]], -1)
        sums = np.cumsum(rows, -1, x.dtype)[..., :: -1 if reverse else 1]
        return self.convert(np.moveaxis(sums, -1, axis), to)

    def one_hot(self, indices: np.ndarray, depth: Any, axis: int, off: np.ndarray, on: np.ndarray) -> np.ndarray:
        result = np.full((*indices.shape[:axis], depth, *indices.shape[axis:]), off, off.dtype)
        inner = math.prod(indices.shape[axis:])
        flat = indices.ravel()
        (hits,) = np.nonzero((flat >= 0) & (flat < depth))
        if hits.size:
            result.reshape(-1, depth, inner)[hits // inner, flat[hits], hits % inner] = on
        return result

    def require_below(self, indices: np.ndarray, depth: Any) -> None:
        outside = indices[(indices < 0) | (indices >= depth)]
        if outside.size:
            raise out_of_depth(int(outside[0]), depth)

    def where_index(self, mask: np.ndarray, transposed: bool, size: Any, fill: int) -> list[np.ndarray]:
        found = np.argwhere(mask).astype(np.int64, copy=False)
        if size is None:
            return [found.T if transposed else found]
        fixed = np.full((size, mask.ndim), fill, np.int64)
        fixed[: len(found)] = found[:size]
        return [fixed.T if transposed else fixed, np.array(len(found), np.int64)]


def _checked_indices(indices: np.ndarray, size: int) -> np.ndarray:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise InvalidInput(f"gather index {outside[0]} is out of range for an axis of size {size}.")
    return indices


def _converted(x: np.ndarray, to: DType, saturate: bool) -> np.ndarray:
    if x.dtype == to:
        return x
    if x.dtype in dtypes.FLOATS and x.dtype.itemsize < 4:
        x = x.astype(np.float32)
    if to in dtypes.INTEGERS and x.dtype in dtypes.FLOATS:
        return _truncated(x, to)
    if to in dtypes.FLOATS and to.itemsize < 4:
        x = x.astype(np.float32, copy=False)
        if to in dtypes.FLOAT8S and saturate:
            largest = np.float32(dtypes.largest(to))
            x = np.asarray(np.clip(x, -largest, largest))
    return x.astype(to, copy=False)


def _truncated(x: np.ndarray, to: DType) -> np.ndarray:
    """Rounds toward zero and saturates. NaN gives 0."""
    limits = np.iinfo(to)
    result = x.astype(to)
    result[x <= float(limits.min)] = limits.min
    result[x >= float(limits.max + 1)] = limits.max
    result[np.isnan(x)] = 0
    return result
