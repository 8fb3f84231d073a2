"""A list of tensors as two tensors, which is how values cross the extensions route.

`data` (uint8) holds the tensors' bytes, each at an aligned offset. `layout` (int64) holds, for each tensor, its ONNX
element type, its rank and its dimensions. A failure travels the same way: `layout` is `[-1]`, and `data` is
the message in UTF-8.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent import futures

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput, OrtOpsError

Packed = tuple[np.ndarray, np.ndarray]

_ALIGNMENT_BYTES = 16
_FAILED = -1
_SHARED_COPY_BYTES = 16 << 20
_COPY_THREADS = 4


class RelayedFailure(OrtOpsError):
    """The packed tensors held an error message in place of results."""


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES


def bytes_of(array: np.ndarray) -> np.ndarray:
    """The elements of `array` as flat uint8; a view if `array` is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def copy_bytes(to: np.ndarray, source: np.ndarray) -> None:
    """One core copies at a fraction of the memory's speed, so a large copy is shared out."""
    if to.size >= _SHARED_COPY_BYTES:
        # A pool takes no work once the main thread has ended, though a server's other threads go on.
        with contextlib.suppress(RuntimeError), futures.ThreadPoolExecutor(_COPY_THREADS) as pool:
            list(pool.map(np.copyto, np.array_split(to, _COPY_THREADS), np.array_split(source, _COPY_THREADS)))
            return
    to[...] = source


def layout_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    layout: list[int] = []
    for array in arrays:
        layout += [dtypes.ONNX_CODE[array.dtype], array.ndim, *array.shape]
    return np.array(layout, np.int64)


def packed_size_bytes(arrays: Sequence[np.ndarray]) -> int:
    return sum(_padded(array.nbytes) for array in arrays)


def pack_into(data: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
    """Fill `data`, which has `packed_size_bytes(arrays)` elements."""
    offset = 0
    for array in arrays:
        copy_bytes(data[offset : offset + array.nbytes], bytes_of(array))
        offset += _padded(array.nbytes)


def pack(arrays: Sequence[np.ndarray]) -> Packed:
    if len(arrays) == 1:
        return bytes_of(arrays[0]), layout_of(arrays)  # The usual case, and it needs no copy.
    data = np.empty(packed_size_bytes(arrays), np.uint8)
    pack_into(data, arrays)
    return data, layout_of(arrays)


def check_room_for_copy(data: np.ndarray) -> None:
    """Extensions copies `data` next, and aborts if it cannot. This reserves as much, and touches none of it."""
    try:
        np.empty(2 * data.size, np.uint8)  # ONNX Runtime's arena rounds up to a power of two.
    except MemoryError:
        raise InvalidInput(f"there is no memory for a copy of {data.size} bytes. Use the native route.") from None


def pack_failure(message: str) -> Packed:
    return np.frombuffer(message.encode(errors="backslashreplace"), np.uint8), np.array([_FAILED], np.int64)


def unpack(data: np.ndarray, layout: np.ndarray) -> list[np.ndarray]:
    """Views of `data`. Raises `RelayedFailure` for a packed failure, and `InvalidInput` if the two do not match."""
    if data.ndim != 1 or layout.ndim != 1:
        raise InvalidInput("packed tensors must have one axis. Rewrite the original model again.")
    entries = layout.tolist()
    if entries == [_FAILED]:
        raise RelayedFailure(data.tobytes().decode(errors="replace"))
    return list(_views(data, entries))


def _views(data: np.ndarray, entries: list[int]) -> Iterator[np.ndarray]:
    damaged = InvalidInput("the packed tensors do not match their layout. Rewrite the original model again.")
    position = offset = 0
    while position < len(entries):
        if position + 2 > len(entries):
            raise damaged
        code, rank = entries[position : position + 2]
        shape = entries[position + 2 : position + 2 + rank]
        if len(shape) != rank or any(size < 0 for size in shape):
            raise damaged
        position += 2 + rank
        dtype = dtypes.from_onnx(code)
        size_bytes = math.prod(shape) * dtype.itemsize
        if offset + size_bytes > data.size:
            raise damaged
        yield data[offset : offset + size_bytes].view(dtype).reshape(shape)
        offset += _padded(size_bytes)
