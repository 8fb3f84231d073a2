"""Each operator from 1 KB to 1 GB, against stock ORT."""

import itertools
from collections.abc import Sequence

from tools.benchmark.harness.report import Report, Row, cell, ratio
from tools.benchmark.nodes.runner import OURS, Case, measure, time_us
from tools.benchmark.nodes.workloads import Workload

_ABOVE_CACHE_BYTES = 200_000_000
_CLOCKS = {"us": "device", "host_us": "host"}


def run(workloads: Sequence[Workload], processes: int, report: Report) -> None:
    rows = measure([Case(workload, [OURS, "ort"]) for workload in workloads], report, processes, rounds=9)
    by_name = {row["name"]: row for row in rows}
    ops = list(dict.fromkeys(row["op"] for row in rows))
    sizes = list(dict.fromkeys(name.partition("-")[2] for name in by_name))
    for key, clock in _CLOCKS.items():
        report.table(
            f"Microseconds of {clock} time a call: ort_ops / stock ORT. WhereIndex waits, so its times overlap.",
            ["Traffic", *ops],
            ([size, *(_pair(by_name.get(f"{op}-{size}"), key) for op in ops)] for size in sizes),
        )
        excess = {name: _share_of_allowance(row, key) for name, row in by_name.items()}
        report.at_most(f"{clock} time over stock's plus 10% or 2 µs", excess, 1, ".2f")
    growth = {
        large["name"]: ratio(ratio(time_us(large), time_us(small)), large["bytes"] / small["bytes"])
        for small, large in itertools.pairwise(rows)
        if small["op"] == large["op"] and small["bytes"] > _ABOVE_CACHE_BYTES
    }
    report.at_most("growth in time a byte above the cache size", growth, 1.1, ".2f")


def _pair(row: Row | None, key: str) -> str:
    return " / ".join(cell(time_us(row, peer, key), ",.1f") for peer in (OURS, "ort")) if row else "-"


def _share_of_allowance(row: Row, key: str) -> float | None:
    stock = time_us(row, "ort", key)
    return ratio(time_us(row, OURS, key), stock and max(1.1 * stock, stock + 2))
