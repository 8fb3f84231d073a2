"""Seven full-size models beside stock ORT and torch.compile: steady speed, unseen sizes and start-up."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report
from tools.benchmark.harness.sessions import PROVIDER
from tools.benchmark.harness.subject import Subject
from tools.benchmark.whole import chart, tables

NAMES = list(tables.OVER_THE_PEER)

_OWN = ("stock", "ours", "general")
_GRAPHS = ("stock_graph", "ours_graph")
_SLOW_PEERS = ("compile", "compile_graph", "optimiser", "stock_23", "ours_23")
_STARTS = 3
_FEW_THREADS = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2"}


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    peers: bool
    graphs: bool
    startup: bool
    at_once: int


def run(names: Sequence[str], settings: Settings, report: Report) -> None:
    rows: list[dict] = [{"name": name} for name in names]
    for row in rows:
        report.add(row)
    for first in range(0, len(rows), settings.at_once):
        with tempfile.TemporaryDirectory() as folder:
            _run_together(rows[first : first + settings.at_once], Path(folder), settings, report)
    tables.check_errors(rows, report)
    tables.steady(rows, report)
    tables.plans(rows, report)
    tables.unseen(rows, report)
    tables.fidelity(rows, report)
    if settings.startup:
        tables.startup(rows, report)
    if settings.peers:
        times = {row["name"]: row["steady_us"] for row in rows if "steady_us" in row}
        chart.draw(times, report.facts["card and driver"].partition(",")[0], report.folder / "models.png")


def _run_together(rows: Sequence[dict], folder: Path, settings: Settings, report: Report) -> None:
    """Each model has a process and an empty cache. They get ready all at once, and take the GPU in turn to be timed."""
    variants = [*_OWN, "folder", *_GRAPHS * settings.graphs, *_SLOW_PEERS * settings.peers]

    def prepare(model: Subject) -> bool:
        if not model.record("whole.worker:export", model.name, model.path):
            return False
        report.progress(f"{model.name} is exported")
        is_alive = all(model.record("whole.worker:ready", variant) for variant in variants)
        return is_alive and not any("failure" in model.row[variant] for variant in _OWN)

    with workers.started(workers.own_caches(folder / row["name"]) | _FEW_THREADS for row in rows) as pool:
        models = [Subject(row, folder, worker, report) for row, worker in zip(rows, pool, strict=True)]
        for model, is_ready in zip(models, workers.at_once(prepare, models), strict=True):
            steps = [
                ("whole.worker:time_steady", settings.rounds),
                ("whole.worker:time_sustained",),
                ("whole.worker:time_unseen",),
                ("whole.worker:check_unseen",),
                ("whole.worker:time_warmed", settings.rounds),
                ("whole.worker:weigh",),
            ]
            if is_ready and all(model.record(*step) for step in steps):
                times = " ".join(f"{variant} {us:.0f}" for variant, us in model.row["steady_us"].items())
                report.progress(f"{model.name}: {times}")
            model.worker.close()
            report.save()
    for model in models if settings.startup else ():
        if model.path.exists():
            _start_up(model, report)


def _start_up(model: Subject, report: Report) -> None:
    """New processes: ours with empty caches, and then in turns stock ORT and ours with what the first one left."""
    samples: dict[str, list[dict]] = {}
    for stage, library in [("cold", "ort_ops"), *[("stock", "onnxruntime"), ("warm", "ort_ops")] * _STARTS]:
        command = [sys.executable, "-m", "tools.benchmark.whole.first_result", library, str(model.path), PROVIDER]
        environment = os.environ | workers.own_caches(model.path.with_suffix(f".{library}"))
        start = time.perf_counter()
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, check=True, timeout=workers.TIMEOUT_S
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as failure:
            report.fail(f"{model.name}, {stage} start", f"{type(failure).__name__}: {str(failure.stderr)[-400:]}")
            return
        sample = json.loads(done.stdout.splitlines()[-1]) | {"process_s": time.perf_counter() - start}
        samples.setdefault(stage, []).append(sample)
    medians = {stage: sorted(each, key=itemgetter("process_s"))[len(each) // 2] for stage, each in samples.items()}
    model.row |= {"startup": medians, "startup_samples": samples}
    times = " ".join(f"{stage} {result['process_s']:.1f} s" for stage, result in medians.items())
    report.progress(f"{model.name} starts in: {times}")
    report.save()
