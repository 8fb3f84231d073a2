"""CuPy, which is imported only when an array needs it."""

import functools
from typing import Any

from ort_ops.cuda.driver import why_unusable
from ort_ops.errors import Unavailable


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
