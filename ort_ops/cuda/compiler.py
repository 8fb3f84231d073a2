"""Compiles kernels with NVRTC, and keeps them in memory and on disk."""

import collections
import hashlib
import logging
import os
import threading
import weakref

from ort_ops.cuda import cache, nvrtc
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.plan.program import KernelSource

# Subnormals survive, and a product is rounded before it is added, as it is between two stock kernels.
# NVRTC parses one program at a time, whatever the threads. `--minimal` leaves out unused built-ins, a fifth of it.
_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--minimal")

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


def cubin(source: str, architecture: int, as_ptx: bool = False) -> bytes:
    """The source holds its headers, so the key covers them."""
    global _compiles
    key = hashlib.sha256(repr((source, _OPTIONS, nvrtc.version(), architecture, as_ptx)).encode()).hexdigest()
    image = cache.read(f"{key}.cubin")
    if image is None:
        _log.debug("Compiling for sm_%d:\n%s", architecture, source)
        image = nvrtc.build(source, architecture, _OPTIONS, as_ptx)
        with _lock:
            _compiles += 1
        cache.write(f"{key}.cubin", image)
    return image
