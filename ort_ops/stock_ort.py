"""Stock ONNX Runtime's session, whatever `onnxruntime.InferenceSession` has been replaced by, and its errors."""

import onnxruntime
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

__all__ = ["CPU", "CUDA", "ERRORS", "OrtSession", "StockSession", "is_at_least", "probe"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ERRORS: tuple[type[Exception], ...] = (
    *(each for each in vars(_pybind_state).values() if isinstance(each, type) and issubclass(each, Exception)),
    RuntimeError,
    UnicodeDecodeError,  # A message quotes a name that is not UTF-8.
)
"""They have no base of their own. Catch them around a call of ONNX Runtime, and around nothing else."""


def is_at_least(release: str) -> bool:
    """Whether the installed one is, for a release such as "1.23"."""
    return [int(part) for part in onnxruntime.__version__.split(".")[:2]] >= [int(part) for part in release.split(".")]


class StockSession(OrtSession):
    """The sessions that this package opens for itself. `patch` leaves them alone."""


def probe(model: bytes, *, optimise: bool = True) -> StockSession:
    """A quiet CPU session that starts no threads, to ask the installed ONNX Runtime about a small model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return StockSession(model, options, [CPU], enable_fallback=0)
    except RuntimeError as error:
        # Only this refusal tells that the process has global thread pools.
        if "use_per_session_threads" not in str(error):
            raise
    options.use_per_session_threads = False
    return StockSession(model, options, [CPU], enable_fallback=0)
