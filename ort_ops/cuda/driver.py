"""The CUDA driver, through ctypes."""

import ctypes


def why_unusable() -> str | None:
    """Why kernels cannot run on this machine, with the remedy; None if they can."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver was found (libcuda.so.1). Install one, or run on the CPU."
    return None
