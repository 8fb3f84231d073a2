"""Records a model's runs with two profilers: ORT's knows the nodes, and PyTorch's sees every CUDA kernel."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import torch

from tools.benchmark.harness.sessions import DeviceRun, settle
from tools.benchmark.models import attribution
from tools.benchmark.models.graphs import Graph
from tools.benchmark.models.worker import open_variant, profiling_options

_RUNS = 5


@dataclasses.dataclass
class _Recording:
    path: Path
    sessions: dict[str, Any]
    runs: dict[str, DeviceRun]
    profiler: Any
    windows_ns: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)


# The three steps are apart because only `record` needs the GPU to itself, and the others are slow.
_open: list[_Recording] = []


def start(graph: Graph, path: Path) -> dict[str, Any]:
    sessions = {v: open_variant(v, path, profiling_options(path.with_suffix(f".{v}")), {}) for v in ("stock", "ours")}
    runs = {variant: DeviceRun(session, graph.feeds()) for variant, session in sessions.items()}
    settle(*runs.values())
    torch.cuda.synchronize()  # The profiler needs PyTorch's CUDA state.
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    profiler.start()
    _open.append(_Recording(path, sessions, runs, profiler))
    return {}


def record() -> dict[str, Any]:
    (recording,) = _open
    for variant, run in recording.runs.items():
        for _ in range(2):
            run()
        # The pauses keep other runs out of the window, even if the clocks differ a little.
        time.sleep(attribution.MOST_SKEW_US * 2e-6)
        began = time.time_ns()
        for _ in range(_RUNS):
            run()
        recording.windows_ns[variant] = (began, time.time_ns())
        time.sleep(attribution.MOST_SKEW_US * 2e-6)
    return {}


def finish() -> dict[str, Any]:
    recording = _open.pop()
    recording.profiler.stop()
    trace_path = recording.path.with_suffix(".trace.json")
    recording.profiler.export_chrome_trace(str(trace_path))
    trace = json.loads(trace_path.read_text())
    absorbed = {region.name: region.op_types for region in recording.sessions["ours"].report.regions}
    breakdowns = {}
    for variant, session in recording.sessions.items():
        window_ns, profile_start_ns = recording.windows_ns[variant], session.get_profiling_start_time_ns()
        profile = json.loads(Path(session.end_profiling()).read_text())
        kernels = attribution.kernels_within(trace, window_ns)
        nodes = attribution.nodes_within(profile, profile_start_ns, window_ns)
        breakdowns[variant] = attribution.summarise(kernels, nodes, absorbed, _RUNS)
    return {"breakdown": breakdowns}
