"""Makes ORT's stream the current one of CuPy, and of PyTorch and Triton, while a user's body runs."""

import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.cuda.driver import RELAXED_CAPTURE, Gpu


def run_on(device_id: int, stream: int, function: Callable[..., None], *arguments: Any) -> None:
    """The device must be the current one."""
    torch = sys.modules.get("torch")
    for_cupy, for_torch = _streams(device_id, stream, torch)
    with for_cupy:
        if for_torch is None:
            return function(*arguments)
        # The public functions build a Stream object for the old stream, which costs several microseconds.
        bindings = torch._C  # type: ignore[union-attr]  # There is a stream for it, so it is imported.
        previous = bindings._cuda_getCurrentStream(device_id)
        bindings._cuda_setStream(*for_torch)
        try:
            return function(*arguments)
        finally:
            bindings._cuda_setStream(*previous)


@functools.lru_cache(maxsize=256)
def _streams(device_id: int, stream: int, torch: Any) -> tuple[Any, tuple[int, int, int] | None]:
    for_cupy = _lent_stream_class().from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    if torch is None or not torch.cuda.is_available():
        return for_cupy, None
    torch.cuda.init()  # If the body did this, its first launch would go to the default stream.
    found = torch.cuda.ExternalStream(stream, device_id) if stream else torch.cuda.default_stream(device_id)
    return for_cupy, (found.stream_id, found.device_index, found.device_type)


@functools.cache
def _lent_stream_class() -> Any:
    """A stream that CuPy never destroys, whichever release it is."""
    return type("LentStream", (cupy().cuda.Stream,), {"__del__": lambda self: None})


@contextlib.contextmanager
def holding_temporaries(gpu: Gpu, held: list[Any]) -> Iterator[None]:
    """For a CUDA graph's capture: every replay uses CuPy's temporaries again, so they go to `held`, not to its pool."""
    allocate = cupy().cuda.get_allocator()

    def hold(size_bytes: int) -> Any:
        held.append(allocate(size_bytes))
        return held[-1]

    # In the default mode, the pool's cudaMalloc would end the capture.
    mode = ctypes.c_int(RELAXED_CAPTURE)
    gpu.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        with cupy().cuda.using_allocator(hold):
            yield
    finally:
        gpu.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
