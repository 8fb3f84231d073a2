"""NVRTC, through ctypes: its calls release the GIL, and NVIDIA's Python bindings take a second or more to import."""

import contextlib
import ctypes
import functools
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_int
from pathlib import Path

from ort_ops.cuda import nvrtc_program
from ort_ops.errors import CompileError, Unavailable

_FEW_CORES = 2  # Threads alone keep so many busy.

_in_use = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return nvrtc_program.load(_paths(load_nvidia_dynamic_lib("nvrtc").abs_path))
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"NVRTC cannot be loaded ({error}). Install the cuda extra: pip install '.[cuda]'.") from None


def _paths(library: str) -> list[str]:
    """Once ONNX Runtime has preloaded it by its path, a wheel's NVRTC 13.0 does not find the library beside it."""
    return [*map(str, Path(library).parent.glob("libnvrtc-builtins.so.*.*")), library]


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    _library().nvrtcGetNumSupportedArchs(byref(count := c_int()))
    _library().nvrtcGetSupportedArchs(known := (c_int * count.value)())
    return list(known)


def build(source: str, architecture: int, options: Sequence[str], as_ptx: bool = False) -> bytes:
    """A cubin. For a card that this NVRTC does not know it is PTX, which the driver finishes as it loads it."""
    known = max((each for each in architectures() if each <= architecture), default=architecture)
    kind, prefix = ("CUBIN", "sm") if known == architecture and not as_ptx else ("PTX", "compute")
    own = "a" if known == 90 and kind == "CUBIN" else ""  # With the instructions that only Hopper has.
    flags = [flag.encode() for flag in (f"--gpu-architecture={prefix}_{known}{own}", *options)]

    status, content = _compiled(source.encode(), flags, kind)
    if status:
        log = content.rstrip(b"\0").decode(errors="replace")
        raise CompileError(f"a kernel did not compile (NVRTC error {status}): {log}")
    return content


def _compiled(source: bytes, flags: list[bytes], kind: str) -> tuple[int, bytes]:
    """NVRTC parses one program at a time in a process, which is half of its work. So a second gets its own process."""
    is_alone = _in_use.acquire(blocking=False)
    try:
        if not is_alone and len(os.sched_getaffinity(0)) > _FEW_CORES and not getattr(sys, "frozen", False):
            command = [sys.executable, "-I", "-S", nvrtc_program.__file__, *_paths(_library()._name)]
            with contextlib.suppress(OSError, subprocess.SubprocessError, EOFError, ValueError):
                job = marshal.dumps((source, flags, kind))
                done = subprocess.run(command, input=job, capture_output=True, check=True, start_new_session=True)
                return marshal.loads(done.stdout)
        return nvrtc_program.run(_library(), source, flags, kind)
    finally:
        if is_alone:
            _in_use.release()
