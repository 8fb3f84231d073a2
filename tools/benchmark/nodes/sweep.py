"""Random workloads against the floor, and WhereIndex against torch.nonzero."""

from collections.abc import Sequence

from tools.benchmark.harness.report import Report, Row, cell, geometric_mean
from tools.benchmark.nodes.runner import OURS, Case, measure, share_of_floor, speedup, time_us
from tools.benchmark.nodes.workloads import OPERATORS, Workload

LEAST_SHARE = 0.7


def run(workloads: Sequence[Workload], worst: int, processes: int, report: Report) -> None:
    cases = [Case(w, [OURS, "torch"] if w.op == "where_index" else [OURS]) for w in workloads]
    rows = measure(cases, report, processes)
    report.table(
        "Share of the floor, by operator.",
        ["Operator", "Measured", "Geometric mean", "Worst", f"Under {LEAST_SHARE:.0%}"],
        (_totals(op, group) for op in OPERATORS if (group := [row for row in rows if row["op"] == op])),
    )
    copies = [row for row in rows if row["op"] != "where_index"]
    wheres = [row for row in rows if row["op"] == "where_index"]
    header = ["Workload", "Parameters", "µs", "Of floor"]
    slowest = sorted(filter(time_us, copies), key=lambda row: share_of_floor(row) or 0)[:worst]
    report.table("The worst of Cast, Tile, Split and OneHot.", header, map(_cells, slowest))
    closest = sorted(filter(time_us, wheres), key=lambda row: speedup(row, ["torch"]) or 0)[: worst // 4]
    report.table(
        "The worst of WhereIndex.",
        [*header, "Against torch.nonzero"],
        ([*_cells(row), cell(speedup(row, ["torch"]), ".2f")] for row in closest),
    )
    if shares := {row["name"]: share_of_floor(row) for row in copies}:
        mean = geometric_mean(shares.values())
        report.at_least("geometric mean share of the floor, WhereIndex aside", {"": mean}, 0.85, ".1%")
        report.at_least("each share of the floor, WhereIndex aside", shares, LEAST_SHARE, ".0%")
    if shares := {row["name"]: share_of_floor(row) for row in wheres}:
        mean = geometric_mean(shares.values())
        report.at_least("WhereIndex's geometric mean share of the floor", {"": mean}, 0.6, ".1%")
    report.at_least("WhereIndex against torch.nonzero", {r["name"]: speedup(r, ["torch"]) for r in wheres}, 1, ".2f")


def _totals(op: str, rows: Sequence[Row]) -> list[str]:
    shares = [share for row in rows if (share := share_of_floor(row))]
    mean, least = cell(geometric_mean(shares), ".1%"), cell(min(shares, default=None), ".0%")
    return [op, f"{len(shares)} of {len(rows)}", mean, least, str(sum(share < LEAST_SHARE for share in shares))]


def _cells(row: Row) -> list[str]:
    return [row["name"], row["summary"], cell(time_us(row), ".0f"), cell(share_of_floor(row), ".0%")]
