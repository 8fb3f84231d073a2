"""Loads the libraries of ONNX Runtime's CUDA provider, which it does not look for where the `cuda` extra puts them."""

import contextlib
import functools
import sys

import onnxruntime

from ort_ops.cuda import driver


@functools.cache
def load() -> None:
    """Does nothing where no GPU is usable. Libraries that pip did not install come from the system's path."""
    if driver.why_unusable() is None:
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot load.
            onnxruntime.preload_dlls()
