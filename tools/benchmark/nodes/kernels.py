"""The stored workloads beside the peers and a plain copy."""

from collections.abc import Sequence

from tools.benchmark.harness.report import Report, cell, geometric_mean
from tools.benchmark.nodes import chart
from tools.benchmark.nodes.runner import OURS, PEER_TITLES, Case, measure, share_of_floor, speedup, time_us
from tools.benchmark.nodes.workloads import Workload


def run(workloads: Sequence[Workload], peers: Sequence[str], processes: int, report: Report) -> None:
    everyone = [OURS, *peers]
    rows = measure([Case(workload, everyone) for workload in workloads], report, processes)
    report.table(
        "Microseconds a call. The floor is input plus output bytes at the copy rate.",
        ["Workload", "Floor", *(PEER_TITLES[peer] for peer in everyone), "Of floor", "Against best peer"],
        (
            [
                row["name"],
                cell(row["floor_us"], ",.0f"),
                *(cell(time_us(row, peer), ",.0f") for peer in everyone),
                cell(share_of_floor(row), ".0%"),
                cell(speedup(row, peers), ".2f"),
            ]
            for row in rows
        ),
    )
    copies = {row["name"]: row for row in rows if row["op"] != "where_index"}
    wheres = {row["name"]: row for row in rows if row["op"] == "where_index"}
    if copies:
        shares = {name: share_of_floor(row) for name, row in copies.items()}
        leads = {name: speedup(row, peers) for name, row in copies.items()}
        report.at_least("geometric mean share of the floor", {"": geometric_mean(shares.values())}, 0.92, ".1%")
        report.at_least("each share of the floor", shares, 0.8, ".0%")
        report.at_least("speed against the best peer", leads, 1 / 1.03, ".3f")
    report.at_least("WhereIndex share of the floor", {n: share_of_floor(row) for n, row in wheres.items()}, 0.7, ".0%")
    report.at_least("WhereIndex against torch.nonzero", {n: speedup(r, ["torch"]) for n, r in wheres.items()}, 1, ".2f")
    try:
        chart.draw(rows, everyone, report.facts["card and driver"].partition(",")[0], report.folder / "kernels.png")
    except ImportError as error:
        report.note(f"The chart was skipped: {error}")
