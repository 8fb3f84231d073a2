"""CuPy, which is imported only when an array needs it."""

import functools
from typing import Any

from ort_ops.cuda import driver
from ort_ops.errors import Unavailable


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
