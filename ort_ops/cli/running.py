"""Opens and runs sessions for the command, and turns ONNX Runtime's failures into short errors."""

import contextlib
import ctypes
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ort_ops import stock_ort
from ort_ops.cli.feeds import Feeds
from ort_ops.cuda import driver, libraries
from ort_ops.errors import OrtOpsError, Unavailable
from ort_ops.registration import register
from ort_ops.session import InferenceSession
from ort_ops.session.ort_options import DATA_FOLDER
from ort_ops.stock_ort import CPU, CUDA
from ort_ops.storage import external_data, files

_FATAL_ONLY = 4  # ONNX Runtime logs what it then raises, with the model's text as it is.
_MAX_MESSAGE_CHARACTERS = 600


def choose_device(wish: str) -> str:
    """Turns "auto" into "cuda" or "cpu"."""
    if wish == "cpu":
        return wish
    reason = driver.why_unusable()
    if reason and wish == "cuda":
        raise Unavailable(f"--device cuda cannot be used: {reason}")
    return "cpu" if reason else "cuda"


def providers(device: str, *, use_tf32: bool) -> list[Any]:
    return [CPU] if device == "cpu" else [(CUDA, {"use_tf32": int(use_tf32)}), CPU]


def quiet_options() -> onnxruntime.SessionOptions:
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


@contextlib.contextmanager
def explained(what: str, remedy: str = "") -> Iterator[None]:
    """Raises whatever ONNX Runtime raises, which has no base class of its own, as one of our errors."""
    try:
        yield
    except OrtOpsError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if unknown := re.search(r"(\S+)\(-?\d+\) is not a registered function/op", cause):
            cause = f"operator {unknown[1]} is not defined"
            remedy = "If it is your own, name the file or module that defines it with --import."
        if len(cause) > _MAX_MESSAGE_CHARACTERS:
            cause = f"{cause[: _MAX_MESSAGE_CHARACTERS // 3]} ... {cause[-_MAX_MESSAGE_CHARACTERS // 2 :]}"
        raise OrtOpsError(f"{what}: {cause}. {remedy}".strip()) from None


def open_session(
    model: onnx.ModelProto,
    source: Path | None,
    device: str,
    *,
    with_ops: bool,
    rewrites: bool = False,
    use_tf32: bool = False,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """A stock session, which has our kernels if `with_ops`, or ours if it `rewrites`.

    The locations of `model`'s external data are edited.
    """
    libraries.load()
    options = options or quiet_options()
    if source is not None and (folder := external_data.point_at_real_files(model, source)):
        options.add_session_config_entry(DATA_FOLDER, str(folder))
    if with_ops:
        register(options, None if device == "cuda" else device)  # Without CuPy, the native nodes still run there.
    with explained(f"ONNX Runtime cannot load {str(source or 'the model')!r}"):
        session = (InferenceSession if rewrites else stock_ort.StockSession)(
            files.serialize(model), options, providers(device, use_tf32=use_tf32), enable_fallback=False
        )
    return on_device(session, device)


def on_device(session: onnxruntime.InferenceSession, device: str) -> onnxruntime.InferenceSession:
    """`session`, unless ONNX Runtime has fallen back to the CPU."""
    if device == "cuda" and CUDA not in session.get_providers():
        raise Unavailable(
            "ONNX Runtime's CUDA provider did not start. Install the `cuda` extra of ort-ops, which has its "
            "libraries, and keep no ONNX Runtime package but onnxruntime-gpu."
        )
    return session


def run(session: onnxruntime.InferenceSession, feeds: Feeds) -> dict[str, Any]:
    """The outputs by name. bfloat16 and float8, which `session.run` refuses, pass as OrtValues."""
    names = [output.name for output in session.get_outputs()]
    if any("bfloat" in output.type or "float8" in output.type for output in session.get_outputs()):
        values = session.run_with_ort_values(names, {name: _to_value(array) for name, array in feeds.items()})
        return dict(zip(names, map(_to_array, values), strict=True))
    # A dtype that came from another process no longer counts as built in, and text has no OrtValue.
    inputs = {name: x if x.dtype.isbuiltin == 1 or x.dtype.kind == "O" else _to_value(x) for name, x in feeds.items()}
    return dict(zip(names, session.run(names, inputs), strict=True))


def timed_call(session: onnxruntime.InferenceSession, feeds: Feeds, device: str) -> Callable[[], object]:
    """One run, with inputs and outputs left on the device where their types allow it."""
    types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
    if not all(name.startswith("tensor(") and name != "tensor(string)" for name in types):
        return lambda: run(session, feeds)
    binding = session.io_binding()
    values = {name: _to_value(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)  # Copies it, once, to the device that reads it.
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    # The binding does not keep alive the memory of inputs that stay on the host.
    return lambda keep=values: session.run_with_iobinding(binding)  # type: ignore[misc]


def _to_value(array: np.ndarray) -> onnxruntime.OrtValue:
    array = np.asarray(array, order="C")
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), code)


def _to_array(value: onnxruntime.OrtValue) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype.isbuiltin == 1:
        return value.numpy()
    size = math.prod(value.shape()) * dtype.itemsize
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(content, dtype).reshape(value.shape())
