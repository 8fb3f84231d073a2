"""NVRTC, through ctypes: its calls release the GIL, and NVIDIA's Python bindings take a second or more to import."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from ort_ops.errors import CompileError, Unavailable


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
        # Once ONNX Runtime has preloaded it by its path, a wheel's NVRTC 13.0 does not find the library beside it.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"NVRTC cannot be loaded ({error}). Install the cuda extra: pip install '.[cuda]'.") from None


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
    library, program = _library(), c_void_p()
    known = max((each for each in architectures() if each <= architecture), default=architecture)
    kind, prefix = ("CUBIN", "sm") if known == architecture and not as_ptx else ("PTX", "compute")
    own = "a" if architecture == 90 and not as_ptx else ""  # With the instructions that only Hopper has.
    flags = [flag.encode() for flag in (f"--gpu-architecture={prefix}_{known}{own}", *options)]

    def product(name: str) -> bytes:
        getattr(library, f"nvrtcGet{name}Size")(program, byref(size := c_size_t()))
        getattr(library, f"nvrtcGet{name}")(program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    status = library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if status := status or library.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags)):
            log = product("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"a kernel did not compile (NVRTC error {status}): {log}")
        return product(kind)
    finally:
        library.nvrtcDestroyProgram(byref(program))
