"""The verdicts of the whole-model benchmark, and its start-up times."""

import numpy as np
import onnx
import pytest

from tests.support import models
from tools.benchmark.harness import report as reporting
from tools.benchmark.harness.subject import Subject
from tools.benchmark.whole import runner, tables


def row(slower):
    """A model on which each of our times is `slower` times one that meets its target."""
    return {
        "name": "llama_decode",
        "stock": {"error": 1e-3},
        "ours": {"error": 1e-3 * slower**4, "compiles": slower - 1},
        "steady_us": {"stock": 300, "ours": 200 * slower, "general": 220 * slower**2, "compile_graph": 210}
        | dict.fromkeys(["folder", "ours_23"], 205 * slower**2),
        "sustained_us": {"stock": 300, "ours": 200 * slower, "folder": 205 * slower**2, "compile_graph": 210},
        "peak_bytes": {"stock": 100, "ours": 105 * slower},
        "warmed_us": {"stock": 300, "ours": 190 * slower, "general": 220 * slower**2},
        "unseen_compiles": 0,
        "unseen_us": {
            "stock": {"median": 10, "mean": 13, "worst": 20},
            "ours": {"median": 2 * slower, "mean": 10 * slower, "worst": 39 * slower},
        },
        "startup": {
            "stock": {"load_s": 1, "process_s": 2},
            "cold": {"load_s": 3.9 * slower, "process_s": 5},
            "warm": {"load_s": 1, "process_s": 2.5 * slower},
        },
    }


@pytest.mark.parametrize(
    ("rows", "verdict"), [([row(1)], "met"), ([row(2)], "MISSED"), ([{"name": "resnet50"}], "not measured")]
)
def test_each_target_gets_its_verdict(rows, verdict, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_machine", dict)
    report = reporting.Report("whole", tmp_path)

    for table in (tables.check_errors, tables.steady, tables.plans, tables.unseen, tables.fidelity, tables.startup):
        table(rows, report)
    report.finish()

    assert capsys.readouterr().out.count(f"\n- {verdict}: ") == 14
    assert bool(report.failures) == (verdict == "MISSED")


def test_a_start_is_the_median_of_its_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "_machine", dict)
    monkeypatch.setattr(runner, "PROVIDER", "CPUExecutionProvider")
    report = reporting.Report("whole", tmp_path)
    model = Subject({"name": "tiny"}, tmp_path, None, report)
    onnx.save(models.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), model.path)
    np.savez(model.path.with_suffix(".npz"), x=np.ones(2, np.float32))

    runner._start_up(model, report)

    seconds = {stage: [each["process_s"] for each in turns] for stage, turns in model.row["startup_samples"].items()}
    assert {stage: len(each) for stage, each in seconds.items()} == {"cold": 1, "stock": 3, "warm": 3}
    assert all(model.row["startup"][stage]["process_s"] == np.median(each) for stage, each in seconds.items())
