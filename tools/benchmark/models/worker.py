"""What a worker does with a model: compare its variants' outputs, time them, and weigh their GPU memory."""

import collections
import contextlib
import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from cupy.cuda.runtime import memGetInfo

import ort_ops
from tools.benchmark.harness.sessions import DeviceRun, open_session, quiet_options, relative_error
from tools.benchmark.harness.wall_time import take_turns
from tools.benchmark.harness.workers import describe
from tools.benchmark.models.graphs import Graph
from tools.benchmark.nodes import node_models

_EXACT = {"use_tf32": "0"}  # TF32's noise can send a token to another expert.

# Kept between `load` and `time_and_release`, so that all models load at once and are then timed one by one.
_sessions: dict[str, ort.InferenceSession] = {}


def open_variant(variant: str, path: Path, options: ort.SessionOptions, provider_options: dict[str, str]) -> Any:
    """`stock` and `control` are plain ORT, `ours` is ort_ops.InferenceSession, and `file` is a rewritten model."""
    if variant == "ours":
        return open_session(str(path), options, provider_options, ort_ops.InferenceSession)
    if variant == "file":
        node_models.register(options)
        return open_session(ort_ops.rewrite(path).model.SerializeToString(), options, provider_options)
    return open_session(str(path), options, provider_options)


def agreement(graph: Graph, path: Path, variants: Sequence[str]) -> dict[str, Any]:
    """Each variant's relative error against stock ORT."""

    def outputs(variant: str) -> list[np.ndarray]:
        return DeviceRun(open_variant(variant, path, quiet_options(), _EXACT), graph.feeds()).outputs()

    expected = outputs("stock")
    errors, failures = {}, {}
    for variant in variants:
        try:
            errors[variant] = relative_error(outputs(variant), expected)
        except Exception as error:
            failures[variant] = describe(error)
    return {"errors": errors, "failures": failures, "tolerance": _tolerance(expected)}


def replace_all(graph: Graph, path: Path) -> dict[str, Any]:
    """The error after `select="all"`, and how many of our nodes ORT's profile shows on each provider."""
    expected = DeviceRun(open_session(str(path), provider_options=_EXACT), graph.feeds()).outputs()
    model = ort_ops.rewrite(path, select="all").model
    options = profiling_options(path.with_suffix(".all"))
    node_models.register(options)
    session = open_session(model.SerializeToString(), options, _EXACT)
    error = relative_error(DeviceRun(session, graph.feeds()).outputs(), expected)
    ours = {f"{node.name}_kernel_time" for node in model.graph.node if node.domain == "ort_ops"}
    events = json.loads(Path(session.end_profiling()).read_text())
    placed = collections.Counter(event["args"]["provider"] for event in events if event["name"] in ours)
    return {"all": {"error": error, "tolerance": _tolerance(expected), "nodes": len(ours), "placed": dict(placed)}}


def load(path: Path, variants: Sequence[str], provider_options: dict[str, str]) -> dict[str, Any]:
    for variant in variants:
        # `agreement` reports why a rewritten model does not load, and the other variants can still be timed.
        with contextlib.suppress(Exception) if variant == "file" else contextlib.nullcontext():
            _sessions[variant] = open_variant(variant, path, quiet_options(), provider_options)
    report = _sessions["ours"].report
    return {"regions": len(report.regions), "rewrite": str(report), "notes": report.notes}


def time_and_release(graph: Graph, variants: Sequence[str], rounds: int, small: bool) -> dict[str, Any]:
    """Times those of the loaded sessions that are in `variants`. No other process may be taking or freeing memory."""
    for variant in _sessions.keys() - variants:
        _release(variant)
    result: dict[str, Any] = {"wall_us": _wall_us(graph.feeds(), rounds)}
    if small:
        result["small_us"] = _wall_us(graph.feeds(graph.small_shapes()), rounds)
    result["peak_bytes"] = {variant: _release(variant) for variant in list(_sessions)}
    return result


def profiling_options(prefix: Path) -> ort.SessionOptions:
    options = quiet_options()
    options.enable_profiling = True
    options.profile_file_prefix = str(prefix)
    return options


def _tolerance(outputs: Sequence[np.ndarray]) -> float:
    return 1e-2 if any(output.dtype == np.float16 for output in outputs) else 2e-3


def _wall_us(feeds: dict[str, np.ndarray], rounds: int) -> dict[str, float]:
    return take_turns({variant: DeviceRun(session, feeds) for variant, session in _sessions.items()}, rounds)


def _release(variant: str) -> int:
    """The device memory that closing a session gives back. That is its peak, since ORT's arena never shrinks."""
    gc.collect()
    free_before, _ = memGetInfo()
    del _sessions[variant]
    gc.collect()
    return memGetInfo()[0] - free_before
