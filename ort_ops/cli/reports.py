"""The commands' results as text for a person."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from ort_ops.cli.bench import charts
from ort_ops.cli.check import Verdict
from ort_ops.cli.comparison import Outcome
from ort_ops.cli.doctor import Finding
from ort_ops.cli.terminal import listed, say
from ort_ops.passes.report import (
    UNCHANGED,
    Report,
    by_reason,
    counted,
    engine_summary,
    fixed_sizes,
    fusion_summary,
    sections,
)

_SHORT_LIST = 3
_BAR = 16  # characters
_VERDICTS = {
    "agrees": ("Checked", "green"),
    "differs": ("The result differs from the original", "red"),
    "undecided": ("The check cannot decide", "yellow"),
    "skipped": ("Not checked", "dim"),
}
_LEVEL_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "problem": "red"}


def show_rewrite(report: Report, verbose: bool) -> None:
    limit = len(report.taken) + len(report.declined) + len(report.regions) if verbose else _SHORT_LIST
    if not report.changed:
        say(UNCHANGED, "bold")
    if report.regions:
        say(fusion_summary(report), "bold")
        patterns = collections.Counter(region.op_types for region in report.regions)
        shown = patterns.most_common(None if verbose else 10)
        for op_types, count in shown:
            say(f"{count:>6} x {' '.join(op_types)}")
        if len(shown) < len(patterns):
            say(f"{'':>8} and {counted(len(patterns) - len(shown), 'other pattern')}; --verbose shows them", "dim")
    show_engines(report, verbose)
    for heading, decisions in sections(report):
        say(heading, "bold")
        for (op_type, reason), group in by_reason(decisions).items():
            say(f"{len(group):>6} {op_type}: {reason}")
            say(f"{'':>8} {listed([decision.name for decision in group], limit)}", "dim")
    if repaired := [decision.name for decision in report.repaired]:
        say(f"Repaired to Paddle's meaning: {listed(repaired, len(repaired))}", "bold")
    if report.sizes:
        say(fixed_sizes(report), "bold")
    if report.inlined_functions:
        say(f"Inlined functions: {listed(report.inlined_functions, max(limit, 5))}")
    for note in report.notes:
        say(note, "yellow")


def show_engines(report: Report, verbose: bool = False) -> None:
    for line in engine_summary(report):
        say(line, "bold")
    for name, op_type in report.stock_nodes if verbose and report.engines else ():
        say(f"{'':>8} {op_type} {name!r}", "dim")


def show_check(verdict: Verdict) -> None:
    title, style = _VERDICTS[verdict.status]
    say(f"{title}: {verdict.detail}.", style)


def show_inputs(inputs: Mapping[str, str], origin: str) -> None:
    say(f"Inputs ({origin}): {', '.join(f'{name!r} {kind}' for name, kind in inputs.items()) or 'none'}")


def show_comparison(outcomes: Sequence[Outcome], device: str) -> None:
    differing = [outcome for outcome in outcomes if outcome.difference]
    if not differing:
        error = max(outcome.max_abs_error for outcome in outcomes)
        say(f"The models agree on {device}: {counted(len(outcomes), 'output')}, largest error {error:.3g}.", "green")
        return
    say(f"Output {differing[0].name!r} differs on {device}: {differing[0].difference}.", "red")
    if len(differing) > 1:
        say(f"Also different: {listed([outcome.name for outcome in differing[1:]])}.")


def show_bench(result: Mapping[str, Any]) -> None:
    title = f"Milliseconds over {counted(result['rounds'], 'round')} on {result['device']}:"
    _show_times(title, result, {"median_ms": "median", "p99_ms": "99th pct", "first_ms": "first run"})
    say(f"Speed-up: {result['speedup']:.2f} times. The two stock sessions differ by {result['noise']:.1%}.")
    if varied := result.get("varied"):
        title = f"Milliseconds on {counted(varied['sizes'], 'other size')}, each run once:"
        _show_times(title, varied, {"median_ms": "median", "mean_ms": "mean", "p99_ms": "99th pct"})
    if rows := charts.leading(result.get("profile", [])):
        say("Where the time goes, in milliseconds, with each node or stage run alone:", "bold")
        longest = max(row[f"{side}_ms"] for row in rows for side in charts.SIDES) or 1
        say((" " * 28 + "".join(f"{side:>10}{'nodes':>7}{'':{_BAR + 1}}" for side in charts.SIDES)).rstrip())
        for row in rows:
            cells = ((row[f"{side}_ms"], row[f"{side}_nodes"]) for side in charts.SIDES)
            line = "".join(f"{ms:>10.3f}{nodes:>7} {'#' * round(_BAR * ms / longest):{_BAR}}" for ms, nodes in cells)
            say(f"  {row['operator'][:26]:26}{line}".rstrip())
    if advice := result.get("advice"):
        say("What stayed stock:", "bold")
        for line in advice:
            say(f"  {line}")


def _show_times(title: str, figures: Mapping[str, Any], columns: Mapping[str, str]) -> None:
    say(title, "bold")
    say(" " * 12 + "".join(f"{heading:>12}" for heading in columns.values()))
    for name in figures["median_ms"]:
        say(f"  {name:<10}" + "".join(f"{figures[key][name]:>12.3f}" for key in columns))


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        say(f"{finding.level:<8} {finding.check}: {finding.detail}", _LEVEL_STYLES[finding.level])
        if finding.remedy:
            say(f"{'':<8} {finding.remedy}")
