"""The five operators as functions: NumPy in, NumPy out; CuPy in, CuPy out."""

import functools
import operator
import sys
from typing import Any

import numpy as np

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.runtime.execute import run_cupy, run_numpy

Array = Any  # A NumPy or CuPy array.


def one_hot(x: Array, depth: Any, dtype: Any = "float32", allow_out_of_range: bool = False) -> Array:
    """Gives shape `x.shape + (depth,)`, with 1 at each index. An index outside `[0, depth)` is an error, or with
    `allow_out_of_range` a row of zeros."""
    return _call(ops.OneHot, x, depth=depth, dtype=dtype, allow_out_of_range=bool(allow_out_of_range))[0]


def where_index(x: Array, *, size: int | None = None, fill: int = -1) -> Any:
    """The coordinates of the non-zero elements, as int64 `[count, rank]`.

    With `size` it never waits for the GPU, and returns `size` rows, cut off or padded with `fill`, and the count.
    """
    outputs = _call(ops.WhereIndex, x, size=size, fill=fill)
    return outputs[0] if size is None else tuple(outputs)


def cast(x: Array, to: Any) -> Array:
    """Converts to dtype `to`. Floats round to nearest even; float8 and float-to-integer conversions saturate."""
    return _call(ops.Cast, x, to=to)[0]


def tile(x: Array, repeats: Any, allow_zero: bool = False) -> Array:
    """Repeats `x` along each axis. The shorter of its shape and `repeats` is padded with leading ones."""
    return _call(ops.Tile, x, repeats=repeats, allow_zero=bool(allow_zero))[0]


def split(x: Array, num_or_sections: Any, axis: Any = 0) -> list[Array]:
    """Cuts `x` into a number of equal parts, or into sections of given sizes, of which one may be -1."""
    if isinstance(num_or_sections, list | tuple) or getattr(num_or_sections, "shape", ()) != ():
        return _call(ops.Split, x, count=len(num_or_sections), sections=num_or_sections, axis=axis)
    return _call(ops.Split, x, count=num_or_sections, axis=axis)


def _call(kind: Any, x: Array, **arguments: Any) -> list[Array]:
    try:
        op = _op(kind, *[(name, _plain(name, value)) for name, value in arguments.items()])
        if isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ())):
            return run_cupy(op, [x])
        return run_numpy(op, [np.asarray(x)])
    except InvalidInput as error:
        raise InvalidInput(f"{kind.__name__}: {error}") from None


@functools.lru_cache(maxsize=1024)
def _op(kind: type[ops.Op], *attributes: tuple[str, Any]) -> ops.Op:
    return kind(**dict(attributes))


def _plain(name: str, value: Any) -> Any:
    """An argument as the attribute of that name holds it."""
    if name in ("to", "dtype"):
        return dtypes.ONNX_CODE[dtypes.resolve(value)]
    if name in ("repeats", "sections"):
        entries = value.tolist() if hasattr(value, "tolist") else value
        listed = entries if hasattr(entries, "__iter__") else [entries]
        return tuple([entry if type(entry) is int else _integer(name, entry) for entry in listed])
    return value if value is None or type(value) in (int, bool) else _integer(name, value)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value.item() if getattr(value, "size", 0) == 1 else value)
    except TypeError:
        raise InvalidInput(f"{name} holds {value!r:.80}, which is not an integer.") from None
