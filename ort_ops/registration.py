"""`register`: makes both routes known to a session's options."""

import logging

import onnxruntime

from ort_ops.cuda import libraries
from ort_ops.custom import through_extensions  # noqa: F401 (defines its op, before any options load the library)
from ort_ops.extensions import python_ops
from ort_ops.runtime import native


def register(options: onnxruntime.SessionOptions, device: str | None = None) -> None:
    """Lets sessions with these options run the nodes of both routes, and the operators that users have defined.

    It may be called any number of times, on any options. `device` is where the extensions ops compute, for the whole
    process: "cuda", "cpu", or by default CUDA if it is usable. Without the C bridge, native nodes run as their bodies.
    """
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"register takes an onnxruntime.SessionOptions, not {type(options).__name__}.")
    libraries.load()
    python_ops.register(options, device)
    if reason := native.why_unavailable():
        logging.getLogger("ort_ops").warning("Native nodes will run as standard ONNX, because %s", reason)
    else:
        native.register(options)
