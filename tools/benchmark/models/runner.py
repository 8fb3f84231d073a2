"""Whole models: ort_ops.InferenceSession beside stock ORT."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report, Row
from tools.benchmark.harness.workers import Worker, WorkerFailed
from tools.benchmark.models import tables
from tools.benchmark.models.graphs import Graph

LENGTHS = 50


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    small: bool
    file: bool
    select_all: bool
    breakdown: bool
    top: int
    startup: bool
    at_once: int
    tight_arena: bool


@dataclasses.dataclass
class _Model:
    graph: Graph
    path: Path
    worker: Worker
    report: Report
    row: Row

    def attempt(self, worker: Worker, target: str, *arguments: Any) -> Any:
        """The worker's answer, or None once its failure is reported."""
        try:
            return worker.call(target, *arguments)
        except WorkerFailed as failure:
            self.report.fail(f"{self.graph.name}, {target}", str(failure))
            return None

    def record(self, worker: Worker, target: str, *arguments: Any) -> bool:
        """Adds the worker's answer to the model's row, and says whether there was one."""
        answer = self.attempt(worker, target, *arguments)
        self.row.update(answer or {})
        return answer is not None


def run(graphs: Sequence[Graph], settings: Settings, report: Report) -> None:
    """Each model has its own processes. They load all at once, and take the GPU in turn to be timed."""
    with tempfile.TemporaryDirectory() as folder, workers.started([{}] * len(graphs)) as pool:
        models = [
            _Model(
                graph, Path(folder, f"{graph.name}.onnx"), worker, report, {"name": graph.name, "group": graph.group}
            )
            for graph, worker in zip(graphs, pool, strict=True)
        ]
        for model in models:
            report.add(model.row)
        report.progress("filling weights")
        workers.at_once(lambda model: model.worker.call("models.graphs:Graph.write", model.graph, model.path), models)
        if settings.rounds:
            _compare_and_time(models, settings, report)
        if settings.select_all:
            report.progress("replacing all five operators")
            workers.at_once(lambda m: m.record(m.worker, "models.worker:replace_all", m.graph, m.path), models)
            report.save()
        if settings.breakdown:
            _break_down(models, report)
        workers.at_once(Worker.close, pool)
        if settings.startup:
            for first in range(0, len(models), settings.at_once):
                _start_up(models[first : first + settings.at_once], report)
    rows = [model.row for model in models]
    if settings.breakdown:
        tables.breakdown(rows, settings.top, report)
    if settings.rounds:
        tables.speed(rows, report)
    if settings.rounds and settings.small:
        tables.small_inputs(rows, report)
    if settings.rounds and settings.file:
        tables.rewritten_file(rows, report)
    if settings.select_all:
        tables.select_all(rows, report)
    if settings.startup:
        tables.startup(rows, report)


def _compare_and_time(models: Sequence[_Model], settings: Settings, report: Report) -> None:
    changed = ["ours", "file"] if settings.file else ["ours"]
    provider_options = {"arena_extend_strategy": "kSameAsRequested"} if settings.tight_arena else {}

    def compare(model: _Model) -> bool:
        with workers.started([{}]) as (worker,):
            return model.record(worker, "models.worker:agreement", model.graph, model.path, changed)

    def load(model: _Model) -> bool:
        variants = ["stock", "control", *changed]
        return model.record(model.worker, "models.worker:load", model.path, variants, provider_options)

    report.progress("loading, and comparing outputs")
    done = workers.at_once(lambda job: job[0](job[1]), [(step, m) for step in (load, compare) for m in models])
    for model, loaded in zip(models, done, strict=False):
        errors = model.row.get("errors", {})
        for note in model.row.get("notes", ()):
            report.note(f"{model.graph.name}: {note[:300]}")
        for variant, cause in model.row.get("failures", {}).items():
            report.fail(f"{model.graph.name}, {variant}", cause)
        for variant, error in errors.items():
            if not error < model.row["tolerance"]:
                report.fail(f"{model.graph.name}, {variant}", f"the outputs differ from stock's by {error:.1e} in norm")
        if loaded:
            arguments = (model.graph, ["stock", "control", *errors], settings.rounds, settings.small)
            model.record(model.worker, "models.worker:time_and_release", *arguments)
        times = " ".join(f"{variant} {us:.0f}" for variant, us in model.row.get("wall_us", {}).items())
        report.progress(f"{model.graph.name}: {times}")
        report.save()


def _break_down(models: Sequence[_Model], report: Report) -> None:
    report.progress("profiling")
    started = workers.at_once(lambda m: m.record(m.worker, "models.profile_worker:start", m.graph, m.path), models)
    recorded = [
        m for m, ok in zip(models, started, strict=True) if ok and m.record(m.worker, "models.profile_worker:record")
    ]
    workers.at_once(lambda m: m.record(m.worker, "models.profile_worker:finish"), recorded)
    report.save()


def _start_up(models: Sequence[_Model], report: Report) -> None:
    """Three fresh processes for each model: stock ORT, ours with empty caches, and ours with what that one left."""
    for stage in ("stock", "cold", "warm"):
        report.progress(f"{stage} start of {', '.join(model.graph.name for model in models)}")
        caches = [model.path.with_suffix(".stock-cache" if stage == "stock" else ".cache") for model in models]
        with workers.started(map(workers.own_caches, caches)) as pool:
            workers.at_once(lambda worker: worker.call("models.startup_worker:create_context"), pool)
            jobs = [(model, worker, stage) for model, worker in zip(models, pool, strict=True)]
            workers.at_once(lambda job: _first_run(*job), jobs)
        report.save()


def _first_run(model: _Model, worker: Worker, stage: str) -> None:
    if stage == "stock":
        answer = model.attempt(worker, "models.startup_worker:stock", model.graph.inputs, model.path)
    else:
        later_shapes = model.graph.varied_shapes(LENGTHS) if stage == "cold" else []
        answer = model.attempt(worker, "models.startup_worker:ours", model.graph.inputs, model.path, later_shapes)
    model.row.setdefault("startup", {})[stage] = answer
