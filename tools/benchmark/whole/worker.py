"""What a worker does with its one model: export it, ready each way to run it, and time them."""

import contextlib
import dataclasses
import gc
import io
import itertools
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

import ort_ops
from ort_ops.cuda.compiler import compile_count
from tools.benchmark.harness.sessions import DEVICE, DeviceRun, open_session, quiet_options, relative_error, settle
from tools.benchmark.harness.wall_time import Call, elapsed_us, sustained_us, take_turns
from tools.benchmark.harness.workers import describe, own_caches
from tools.benchmark.whole.architectures import CASES, Case

_CHECKED_SIZES = 4
_SUSTAINED = ("stock", "ours", "folder", "compile_graph")


@dataclasses.dataclass
class _Model:
    case: Case
    path: Path
    inputs: list[torch.Tensor]
    expected: list[np.ndarray]
    """From the same weights and inputs, in float32."""
    sessions: dict[str, Any] = dataclasses.field(default_factory=dict)
    runs: dict[str, Call] = dataclasses.field(default_factory=dict)
    compiled: Any = None


_model: _Model  # Set by `export`, and kept between the calls that follow it.


def export(name: str, path: Path) -> dict[str, Any]:
    """Writes the model at opset 18, and its usual inputs beside it."""
    global _model
    ort.set_default_logger_severity(3)
    warnings.simplefilter("ignore", FutureWarning)  # The exporter has many.
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    case = CASES[name]()
    case.module.to(DEVICE, torch.float16).eval()
    inputs = [torch.from_numpy(array).to(DEVICE) for array in case.feeds.values()]
    torch.backends.cudnn.allow_tf32 = False
    exact = case.module.float()([x.float() if x.is_floating_point() else x for x in inputs])
    _model = _Model(case, path, inputs, _on_host(exact))
    case.module.half()
    torch.cuda.empty_cache()
    np.savez(path.with_suffix(".npz"), **case.feeds)
    _exported(18)
    return {}


def ready(variant: str) -> dict[str, Any]:
    """One variant's error against PyTorch in float32, or why it failed."""
    try:
        start = time.perf_counter()
        call, outputs = _VARIANTS[variant]()
        compiles = compile_count()
        first_us = elapsed_us(call)
        result = {"ready_s": time.perf_counter() - start, "first_us": first_us}
        settle(call)
        result |= {"compiles": compile_count() - compiles, "error": _error(outputs())}
    except Exception as error:
        return {variant: {"failure": describe(error)}}
    _model.runs[variant] = call
    return {variant: result}


def time_steady(rounds: int) -> dict[str, Any]:
    return {"steady_us": take_turns(_model.runs, rounds)}


def time_sustained() -> dict[str, Any]:
    return {"sustained_us": {name: sustained_us(run) for name, run in _model.runs.items() if name in _SUSTAINED}}


def time_unseen() -> dict[str, Any]:
    """One run at each size, for which ONNX Runtime allocates the outputs."""
    times: dict[str, list[float]] = {"stock": [], "ours": []}
    compiles = compile_count()
    for feeds in _model.case.unseen():
        for variant, each in times.items():
            each.append(elapsed_us(DeviceRun(_model.sessions[variant], feeds)))
    summaries = {"median": statistics.median, "mean": statistics.mean, "worst": max, "all": list}
    unseen_us = {variant: {key: f(each) for key, f in summaries.items()} for variant, each in times.items()}
    return {"unseen_us": unseen_us, "unseen_compiles": compile_count() - compiles}


def check_unseen() -> dict[str, Any]:
    """The general plans' largest error against stock. It is apart because a pause would flatter the timing."""
    errors = [
        relative_error(*(DeviceRun(_model.sessions[variant], feeds).outputs() for variant in ("general", "stock")))
        for feeds in itertools.islice(_model.case.unseen(), _CHECKED_SIZES)
    ]
    return {"unseen_error": float(np.max(errors))}


def time_warmed(rounds: int) -> dict[str, Any]:
    """`warm` times its candidates, so it too needs the GPU to itself."""
    session, feeds = _model.sessions["ours"], _model.case.feeds
    warm_s = elapsed_us(lambda: session.warm(feeds)) / 1e6
    error = _error(DeviceRun(session, feeds).outputs())
    runs = {variant: run for variant, run in _model.runs.items() if variant in ("stock", "general", "ours")}
    return {"warmed": {"error": error, "warm_s": warm_s}, "warmed_us": take_turns(runs, rounds)}


def weigh() -> dict[str, Any]:
    """The device memory that closing a session gives back. That is its peak, since ORT's arena never shrinks."""
    _model.runs.clear()
    peaks = {}
    for variant in ("stock", "ours"):
        gc.collect()
        free_before = torch.cuda.mem_get_info()[0]
        del _model.sessions[variant]
        gc.collect()
        peaks[variant] = torch.cuda.mem_get_info()[0] - free_before
    return {"peak_bytes": peaks}


def _error(outputs: Sequence[np.ndarray]) -> float:
    return relative_error([each.astype(np.float32) for each in outputs], _model.expected)


def _on_host(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]


def _exported(opset: int) -> Path:
    path, case = _model.path if opset == 18 else _model.path.with_suffix(f".{opset}.onnx"), _model.case
    if not path.exists():
        options = {"input_names": list(case.feeds), "dynamic_shapes": (case.free_axes,), "opset_version": opset}
        torch.onnx.export(case.module, (_model.inputs,), path, dynamo=True, verbose=False, **options)
    return path


def _optimised() -> Path:
    from onnxruntime.transformers import optimizer

    path = _model.path.with_suffix(".optimised.onnx")
    with contextlib.redirect_stdout(io.StringIO()):
        model = optimizer.optimize_model(str(_model.path), _model.case.family, opt_level=0, use_gpu=True)
    model.save_model_to_file(str(path), use_external_data_format=True)
    return path


Ready = tuple[Call, Callable[[], list[np.ndarray]]]  # a run that waits for the device, and one that gives outputs


def _session(variant: str, path: Path, library: Any, graph: bool = False, **keywords: Any) -> Ready:
    def make(*arguments: Any, **others: Any) -> Any:
        return library.InferenceSession(*arguments, **others, **keywords)

    session = open_session(str(path), None, {"enable_cuda_graph": "1"} if graph else {}, make)
    _model.sessions[variant] = session
    return _bound(session)


def _bound(session: ort.InferenceSession) -> Ready:
    run = DeviceRun(session, _model.case.feeds, outputs_like=[each.astype(np.float16) for each in _model.expected])
    return run, run.outputs


def _folder() -> Ready:
    """Compiled with no sizes given, and with a cache of its own, so that the session's stays cold."""
    folder, options = _model.path.with_suffix(".compiled"), quiet_options()
    command = [sys.executable, "-m", "ort_ops.cli", "compile", str(_model.path), "-o", str(folder)]
    subprocess.run(command, env=os.environ | own_caches(folder.with_suffix(".cache")), check=True, capture_output=True)
    options.register_custom_ops_library(str(folder / "libort_ops.so"))
    return _bound(open_session(str(folder / "model.onnx"), options))


def _compiled() -> Ready:
    compiled = _model.compiled = torch.compile(_model.case.module, dynamic=False)
    return lambda: (compiled(_model.inputs), torch.cuda.synchronize()), lambda: _on_host(compiled(_model.inputs))


def _compiled_graph() -> Ready:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = _model.compiled(_model.inputs)
    return lambda: (graph.replay(), torch.cuda.synchronize()), lambda: _on_host(outputs)


_VARIANTS: dict[str, Callable[[], Ready]] = {
    "stock": lambda: _session("stock", _model.path, ort),
    "ours": lambda: _session("ours", _model.path, ort_ops),
    "general": lambda: _session("general", _model.path, ort_ops, specialise=False),
    "folder": _folder,
    "stock_graph": lambda: _session("stock_graph", _model.path, ort, graph=True),
    "ours_graph": lambda: _session("ours_graph", _model.path, ort_ops, graph=True),
    "optimiser": lambda: _session("optimiser", _optimised(), ort),
    "stock_23": lambda: _session("stock_23", _exported(23), ort),
    "ours_23": lambda: _session("ours_23", _exported(23), ort_ops),
    "compile": _compiled,
    "compile_graph": _compiled_graph,
}
