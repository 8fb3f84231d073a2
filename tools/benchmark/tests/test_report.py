"""Verdicts on targets."""

import math

import pytest

from tools.benchmark.harness import report


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({"a": 0.9, "b": 0.8}, "met: share, >= 80% (b 80%)"),
        ({"a": 0.9, "b": 0.7}, "MISSED: share, >= 80% (b 70%)"),
        ({"a": 0.9, "b": math.nan}, "MISSED: share, >= 80% (b nan%)"),
        ({"a": 0.9, "b": None}, "MISSED: share, >= 80% (a 90%, 1 without a result)"),
        ({"a": None}, "not measured: share"),
    ],
)
def test_a_target_is_met_only_if_every_case_meets_it(values, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_machine", dict)
    results = report.Report("kernels", tmp_path)

    results.at_least("share", values, 0.8, ".0%")
    results.finish()

    assert (tmp_path / "tables.md").read_text().splitlines()[-1] == f"- {verdict}"
