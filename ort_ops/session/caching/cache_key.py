"""All that a rewrite depends on, apart from the model's files and the initializers that the options share."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from ort_ops import release, stock_ort
from ort_ops.cuda import driver, nvrtc
from ort_ops.runtime.bridge import operators
from ort_ops.session import ort_options
from ort_ops.session.request import Request, Route
from ort_ops.storage import raw_proto

LIMIT_VARIABLE = "ORT_OPS_LOAD_CACHE_BYTES"

# Everything is part of the key but these, which cannot change the graph, and differ between like processes.
_OTHER_VARIABLES = ("ORT_OPS_CACHE_DIR", LIMIT_VARIABLE)
_OTHER_SETTINGS = (
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "profile_file_prefix",
)
_ADDRESSES = ("user_compute_stream", "gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")


def is_possible(request: Request, route: Route) -> bool:
    """Whether the request is of a kind that an entry can serve."""
    return not (
        route.target != "native"
        or request.is_ort_format
        or request.reads_config_from_model
        or (request.options is not None and request.options.optimized_model_filepath)
        or not isinstance(request.example_inputs, Mapping | None)
    )


def describe(request: Request, route: Route, model: raw_proto.Buffer) -> str | None:
    """None if some of it cannot be known."""
    source, options = release.digest(), _options(request, model)
    if source is None or options is None:
        return None
    providers: Any = [
        (name, sorted((key, key in _ADDRESSES or value) for key, value in given.items() if key != "device_id"))
        for name, given in request.providers
    ]
    kwargs = {key: sorted(value) if isinstance(value, set) else value for key, value in sorted(request.kwargs.items())}
    kwargs.pop("enable_fallback", None)
    examples: Any = {name: np.shape(array) for name, array in (request.example_inputs or {}).items()}
    rest = dataclasses.replace(
        request, source="", options=None, providers=providers, kwargs=kwargs, example_inputs=examples
    )
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(("ORT_", "ALLOW_RELEASED_ONNX")) and name not in _OTHER_VARIABLES
    )
    runtime = onnxruntime.__version__, onnxruntime.get_build_info(), os.uname().machine
    device = _device(request) if route.on_cuda else None
    return repr((source, runtime, variables, device, sorted(operators.defined()), options, rest))


def _device(request: Request) -> tuple[Any, ...]:
    return driver.gpu(request.device_id).card, nvrtc.version()


def _options(request: Request, model: raw_proto.Buffer) -> tuple[Any, ...] | None:
    options = request.options
    settings = [
        (name, repr(getattr(options or onnxruntime.SessionOptions(), name)))
        for name, member in sorted(vars(onnxruntime.SessionOptions).items())
        if isinstance(member, property) and name not in _OTHER_SETTINGS
    ]
    if options is None:
        return settings, [], None
    entries = operators.config_entries(ort_options.copy(options))
    if entries is None or request.supplies_external_data:
        return None
    entries.pop(ort_options.DATA_FOLDER.encode(), None)  # The files that it leads to are part of the key.
    try:
        sizes = ort_options.overridden_inputs(options, raw_proto.graph_inputs(model))
    except stock_ort.ERRORS:  # The inputs are invalid.
        return None
    return settings, sorted(entries.items()), sizes
