"""CuPy, which is imported only when an array needs it, and copies to and from its arrays."""

import functools
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.cuda import driver
from ort_ops.errors import Unavailable

# Results of these sizes come back through CuPy's pool of pinned memory, which saves faulting in new pages.
_PINNED_BYTES = range(1 << 20, 1 << 29)


def why_unusable() -> str | None:
    """Why there can be no arrays on a GPU, with the remedy. The native nodes need none."""
    return driver.why_unusable() or driver.why_missing("cupy")


@functools.cache
def cupy() -> Any:
    if reason := why_unusable():
        raise Unavailable(reason)
    try:
        import cupy
    except ImportError as error:
        raise Unavailable(
            f"CuPy cannot be imported ({error}). Install the cuda extra: pip install '.[cuda]'."
        ) from None
    return cupy


def uploaded(array: np.ndarray) -> Any:
    """Arrays cross as their bits, so that CuPy need not know their dtype."""
    return cupy().asarray(array.view(dtypes.bits_of(dtypes.resolve(array.dtype))), order="C").view(array.dtype)


def downloaded(array: Any) -> np.ndarray:
    bits, host = array.view(dtypes.bits_of(array.dtype)), None
    if array.nbytes in _PINNED_BYTES:
        host = np.frombuffer(cupy().cuda.alloc_pinned_memory(array.nbytes), bits.dtype, array.size).reshape(array.shape)
    return bits.get(out=host).view(array.dtype)
