"""Gets the graph that ONNX Runtime's optimiser makes of a model, so that we rewrite after its fusions."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from ort_ops import stock_ort
from ort_ops.runtime import native
from ort_ops.session import ort_options, raw_proto
from ort_ops.session.request import Request

WEIGHTS = "weights"
DATA_FILE_NAME = "session.optimized_model_external_initializers_file_name"

# Up to this size a tensor stays in the model, where shape inference can read it.
_INLINE_BYTES = 32 << 10
# A graph passes through Python, and through the load cache whole, so it may hold only so many bytes of weights.
_LARGEST_GRAPH_BYTES = 32 << 20
_PROTOBUF_BYTES = 2 << 30


@dataclasses.dataclass(frozen=True)
class Optimised:
    path: Path
    in_place: bool
    """It points into the model's own data files, and holds what ONNX Runtime changed. If not, WEIGHTS is beside it."""
    options: onnxruntime.SessionOptions
    """The caller's, less the external data that they supplied: the weights hold that now, perhaps transformed."""


@dataclasses.dataclass(frozen=True)
class Failed:
    reason: str
    for_want_of_cuda: bool = False


def optimise(
    request: Request, model: str | bytes, data_folder: Path | None, folder: Callable[[], Path]
) -> Optimised | Failed:
    """ONNX Runtime either writes all weights anew, at over a second a gigabyte, or puts those that it changed in the
    graph. It changes few of most models', so that is tried first.
    """
    if model is request.source and _may_stay_in_place(request):
        attempt = _attempt(request, model, data_folder, folder, in_place=True)
        if isinstance(attempt, Failed) or attempt.path.stat().st_size <= _LARGEST_GRAPH_BYTES:
            return attempt
    return _attempt(request, model, data_folder, folder, in_place=False)


def _may_stay_in_place(request: Request) -> bool:
    """Whether the weights are in files beside the model, and would fit in a graph if all of them changed."""
    options = request.options
    if isinstance(request.source, bytes) or request.data_origin != Path(request.source):
        return False
    saves = options and (options.optimized_model_filepath or ort_options.entry(options, DATA_FILE_NAME))
    if saves or request.supplies_external_data:
        return False
    path = Path(request.source)
    try:
        tensors = raw_proto.external_tensors(path.read_bytes()) if path.stat().st_size <= _LARGEST_GRAPH_BYTES else []
        files = {path.parent / os.fsdecode(tensor.record.get(b"location", b"")) for tensor in tensors}
        return 0 < sum(file.stat().st_size for file in files) < _PROTOBUF_BYTES
    except (OSError, ValueError):  # ONNX Runtime names what is wrong with the files.
        return False


def _attempt(
    request: Request, model: str | bytes, data_folder: Path | None, folder: Callable[[], Path], in_place: bool
) -> Optimised | Failed:
    try:
        path = folder() / "optimised.onnx"
    except OSError as error:
        return Failed(f"No temporary folder can be made: {error.strerror}.")
    path.unlink(missing_ok=True)
    later, options = ort_options.copy(request.options), ort_options.copy(request.options)
    supplied = request.supplies_external_data
    native.register(options)
    options.optimized_model_filepath, options.enable_profiling = str(path), False
    options.log_severity_level = 4  # The final session says all that is worth saying.
    entries = {
        ort_options.DATA_FOLDER: data_folder,
        DATA_FILE_NAME: None if in_place else WEIGHTS,
        "session.optimized_model_external_initializers_min_size_in_bytes": str(_INLINE_BYTES + 1),
        "session.disable_prepacking": None if supplied else "1",
        "session.save_model_format": ort_options.entry(options, "session.save_model_format") and "ONNX",
    }
    for key, value in entries.items():
        ort_options.set_entry(options, key, value)
    # The first, like enable_cuda_graph, refuses a node on the CPU, which the rewrite may yet bring to the GPU.
    switches = ("session.disable_cpu_ep_fallback", "session.save_external_prepacked_constant_initializers")
    for key in switches:
        ort_options.switch_off(options, key)
    providers = [
        (name, {key: value for key, value in given.items() if key != "enable_cuda_graph"})
        for name, given in request.providers
    ]
    try:
        session = stock_ort.StockSession(model, options, providers, **{**request.kwargs, "enable_fallback": 0})
    except stock_ort.ERRORS as error:
        # Stock takes a RuntimeError for a provider's failure, and goes on without that provider.
        return Failed(str(error), for_want_of_cuda=isinstance(error, RuntimeError))
    if providers[0][0] not in session.get_providers():
        return Failed("ONNX Runtime fell back to the CPU.", for_want_of_cuda=True)
    if not path.exists():
        return Failed("The model's own session options took the place of ours.")
    if supplied:
        # Nothing takes supplied data out of options, but a session drops it from its own.
        callers, later = later, session.get_session_options()
        for setting in ("optimized_model_filepath", "enable_profiling", "log_severity_level"):
            setattr(later, setting, getattr(callers, setting))
        for key in ("session.save_model_format", *switches):
            ort_options.set_entry(later, key, ort_options.entry(callers, key))
    return Optimised(path, in_place, later)


def finish_options(options: onnxruntime.SessionOptions) -> None:
    """Sets them for a graph that has been through the optimiser."""
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if options.execution_order == onnxruntime.ExecutionOrder.DEFAULT:
        # This one follows the file, whose order keeps few tensors alive at once.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
