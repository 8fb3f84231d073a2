"""Loads the compiled bridge, and declares its functions."""

import atexit
import ctypes
import functools
import importlib.util
import threading
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from ort_ops.cuda.driver import Gpu
from ort_ops.errors import Unavailable

_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "start": (None, [c_void_p, c_void_p, c_void_p]),
    "finish": (None, [c_void_p, c_char_p, c_bool]),
    "gpu": (c_void_p, [c_void_p, c_int]),
    "call": (c_int, [c_void_p, c_int, c_char_p, c_size_t, c_void_p]),
    "prepare_products": (None, [c_void_p]),
    "stop_timing": (None, []),
    "warm_libraries": (None, [c_bool]),
    "output": (c_int64, [c_void_p, c_size_t, c_char_p, c_size_t]),
    "scratch": (c_int64, [c_void_p, c_size_t]),
    "shelf": (c_void_p, [c_int, c_int64]),
    "free_shelf": (None, [c_void_p]),
    "stock": (c_bool, [c_void_p, c_char_p, c_size_t, c_size_t, c_size_t]),
    "divert": (None, [c_void_p, c_size_t]),
    "request": (c_void_p, [c_void_p, c_void_p]),
    "close_request": (None, [c_void_p]),
    "attribute": (c_int64, [c_void_p, c_char_p, c_int, c_void_p, c_size_t]),
    "attribute_is_tensor": (c_bool, [c_void_p, c_char_p]),
    "output_type": (c_int, [c_void_p, c_size_t]),
    "adopt": (None, [c_void_p, c_int64, c_void_p, c_void_p]),
    "engine": (c_bool, [c_void_p, c_void_p, c_char_p, c_size_t, c_char_p, c_size_t, c_bool]),
    "lend_gil": (None, [c_void_p, c_void_p]),
    "collect": (c_int64, []),
    "domain": (c_void_p, [c_char_p]),
    "define": (c_void_p, [c_void_p, c_int64, c_char_p, c_char_p, c_char_p, c_size_t, c_char_p]),
    "rename": (None, [c_void_p, c_char_p]),
    "config_entries": (c_bool, [c_void_p, c_void_p]),
    "attach": (c_bool, [c_void_p, c_void_p]),
}


def library_path() -> str:
    spec = importlib.util.find_spec("ort_ops.runtime._bridge")
    if spec is None or spec.origin is None:
        raise Unavailable(
            "the C bridge was not built when ort_ops was installed. Install a C compiler and then ort_ops again, "
            'or rewrite the model with target="extensions".'
        )
    return spec.origin


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library_path())
    except OSError as error:
        raise Unavailable(f"the C bridge cannot be loaded ({error}). Install ort_ops again on this machine.") from None
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"bridge_{name}")
        function.restype, function.argtypes = result, parameters
    loaded.bridge_lend_gil(ctypes.pythonapi.PyGILState_Ensure, ctypes.pythonapi.PyGILState_Release)
    atexit.register(loaded.bridge_stop_timing)
    return loaded


_gpu_tables: dict[Gpu, int] = {}
_making = threading.Lock()


def gpu_table(gpu: Gpu) -> int:
    """The address of the bridge's view of `gpu`, which is never freed."""
    with _making:
        if gpu not in _gpu_tables:
            if not (table := library().bridge_gpu(gpu.library._handle, gpu.ordinal)):
                raise Unavailable(
                    f"the C bridge cannot use GPU {gpu.ordinal}. Check nvidia-smi, and upgrade the driver."
                )
            _gpu_tables[gpu] = table
        return _gpu_tables[gpu]
