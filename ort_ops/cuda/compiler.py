"""Compiles kernels with NVRTC, and keeps them in memory and on disk."""

import collections
import ctypes
import functools
import hashlib
import logging
import os
import threading
import weakref
from pathlib import Path

from ort_ops.cuda import cache
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.errors import CompileError, Unavailable
from ort_ops.plan.program import KernelSource

# Subnormals survive, and a product is rounded before it is added, as it is between two stock kernels.
_OPTIONS = {"std": "c++17", "ftz": False, "fma": False}

_log = logging.getLogger("ort_ops")
_lock = threading.Lock()
_compiles = 0
_loaded: weakref.WeakValueDictionary[tuple[Gpu, str], Function] = weakref.WeakValueDictionary()
_recent: collections.deque[Function] = collections.deque(maxlen=512)  # Stay loaded for the next session.
_building: weakref.WeakValueDictionary[str, "threading.Lock"] = weakref.WeakValueDictionary()


def compile_count() -> int:
    """How many kernels this process has compiled, rather than found in a cache."""
    return _compiles


def parallel_compiles() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def function(gpu: Gpu, kernel: KernelSource, image: bytes | None = None) -> Function:
    """The loaded kernel, which is shared for as long as a plan holds it. `image` is its cubin, if that is at hand."""
    with _lock:
        building = _building.setdefault(kernel.source, threading.Lock())
    with building:
        found = _loaded.get((gpu, kernel.source))
        if found is None:
            found = _loaded[gpu, kernel.source] = gpu.load(image or cubin(kernel.source, gpu.architecture), kernel.name)
        _recent.append(found)
        return found


def cubin(source: str, architecture: int) -> bytes:
    """The source holds its headers, so the key covers them."""
    global _compiles
    key = hashlib.sha256(repr((source, _OPTIONS, _nvrtc_version(), architecture)).encode()).hexdigest()
    image = cache.read(f"{key}.cubin")
    if image is None:
        _log.debug("Compiling for sm_%d:\n%s", architecture, source)
        image = _compile(source, architecture)
        with _lock:
            _compiles += 1
        cache.write(f"{key}.cubin", image)
    return image


def _compile(source: str, architecture: int) -> bytes:
    with _lock:  # cuda.core fails when two threads import it at once.
        from cuda.core import Program, ProgramOptions

    try:
        options = ProgramOptions(arch=f"sm_{architecture}", **_OPTIONS)
        return bytes(Program(source, "c++", options).compile("cubin").code)
    except Exception as error:
        raise CompileError(f"a kernel did not compile: {error}") from error


@functools.cache
def _nvrtc_version() -> tuple[int, ...]:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # Once ONNX Runtime has preloaded it by its path, a wheel's NVRTC 13.0 does not find the library beside it.
        for builtins in Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent.glob("libnvrtc-builtins.so.*.*"):
            ctypes.CDLL(str(builtins))
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"NVRTC cannot be loaded ({error}). Install the cuda extra: pip install '.[cuda]'.") from None
