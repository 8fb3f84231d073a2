"""Whole models: ort_ops.InferenceSession beside stock ORT."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report
from tools.benchmark.harness.subject import Subject
from tools.benchmark.harness.workers import Worker
from tools.benchmark.models import tables
from tools.benchmark.models.graphs import Graph


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    small: bool
    file: bool
    select_all: bool
    breakdown: bool
    top: int
    tight_arena: bool


class _Model(Subject):
    def __init__(self, graph: Graph, folder: Path, worker: Worker, report: Report) -> None:
        super().__init__({"name": graph.name, "group": graph.group}, folder, worker, report)
        self.graph = graph


def run(graphs: Sequence[Graph], settings: Settings, report: Report) -> None:
    """Each model has its own processes. They load all at once, and take the GPU in turn to be timed."""
    with tempfile.TemporaryDirectory() as folder, workers.started([{}] * len(graphs)) as pool:
        models = [_Model(graph, Path(folder), worker, report) for graph, worker in zip(graphs, pool, strict=True)]
        for model in models:
            report.add(model.row)
        report.progress("filling weights")
        workers.at_once(lambda model: model.worker.call("models.graphs:Graph.write", model.graph, model.path), models)
        if settings.rounds:
            _compare_and_time(models, settings, report)
        if settings.select_all:
            report.progress("replacing all five operators")
            workers.at_once(lambda m: m.record("models.worker:replace_all", m.graph, m.path), models)
            report.save()
        if settings.breakdown:
            _break_down(models, report)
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


def _compare_and_time(models: Sequence[_Model], settings: Settings, report: Report) -> None:
    changed = ["ours", "file"] if settings.file else ["ours"]
    provider_options = {"arena_extend_strategy": "kSameAsRequested"} if settings.tight_arena else {}

    def compare(model: _Model) -> bool:
        with workers.started([{}]) as (worker,):
            return model.record("models.worker:agreement", model.graph, model.path, changed, worker=worker)

    def load(model: _Model) -> bool:
        variants = ["stock", "control", *changed]
        return model.record("models.worker:load", model.path, variants, provider_options)

    report.progress("loading, and comparing outputs")
    done = workers.at_once(lambda job: job[0](job[1]), [(step, m) for step in (load, compare) for m in models])
    for model, loaded in zip(models, done, strict=False):
        errors = model.row.get("errors", {})
        for note in model.row.get("notes", ()):
            report.note(f"{model.name}: {note[:300]}")
        for variant, cause in model.row.get("failures", {}).items():
            report.fail(f"{model.name}, {variant}", cause)
        for variant, error in errors.items():
            if not error < model.row["tolerance"]:
                report.fail(f"{model.name}, {variant}", f"the outputs differ from stock's by {error:.1e} in norm")
        if loaded:
            arguments = (model.graph, ["stock", "control", *errors], settings.rounds, settings.small)
            model.record("models.worker:time_and_release", *arguments)
        times = " ".join(f"{variant} {us:.0f}" for variant, us in model.row.get("wall_us", {}).items())
        report.progress(f"{model.name}: {times}")
        report.save()


def _break_down(models: Sequence[_Model], report: Report) -> None:
    report.progress("profiling")
    started = workers.at_once(lambda m: m.record("models.profile_worker:start", m.graph, m.path), models)
    recorded = [m for m, ok in zip(models, started, strict=True) if ok and m.record("models.profile_worker:record")]
    workers.at_once(lambda m: m.record("models.profile_worker:finish"), recorded)
    report.save()
