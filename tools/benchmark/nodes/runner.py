"""Runs a list of workloads: compiles for them in many processes, then times them in one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report, Row
from tools.benchmark.harness.workers import Worker, WorkerFailed
from tools.benchmark.nodes.workloads import Workload

OURS = "ort_ops"
PEER_TITLES = {OURS: "ort_ops", "ort": "ORT", "torch": "PyTorch", "compile": "torch.compile", "cupy": "CuPy"}
_COMPILING = (OURS, "compile", "cupy")
# Otherwise Inductor starts a pool of its own in each worker.
_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclasses.dataclass(frozen=True)
class Case:
    workload: Workload
    peers: Sequence[str]


def measure(cases: Sequence[Case], report: Report, processes: int, rounds: int = 5) -> list[Row]:
    """One row for each case, which is also saved in the report."""
    with workers.started([_ENVIRONMENT] * min(processes, len(cases))) as pool:
        report.progress(f"compiling for {len(cases)} workloads in {len(pool)} processes")
        crashes = workers.share_out(pool, _fill_caches, cases) if len(pool) > 1 else [None] * len(cases)
        timer, *others = pool
        workers.at_once(Worker.close, others)
        bytes_per_us = timer.call("nodes.worker:floor_rate")
        report.facts["copy rate"] = f"{bytes_per_us / 1e6:.2f} TB/s"
        rows = []
        for case, crash in zip(cases, crashes, strict=True):
            row = {"name": case.workload.name, "op": case.workload.op, "workload": dataclasses.asdict(case.workload)}
            row |= {"summary": case.workload.summary()} | (crash or _run(timer, case.workload, case.peers, rounds))
            rows.append(row | {"floor_us": row["bytes"] / bytes_per_us})
            _record(rows[-1], report, f"{len(rows)}/{len(cases)}")
    return rows


def time_us(row: Row, peer: str = OURS, key: str = "us") -> float | None:
    return row["peers"].get(peer, {}).get(key)


def share_of_floor(row: Row, peer: str = OURS) -> float | None:
    """1.0 is the copy rate."""
    us = time_us(row, peer)
    return row["floor_us"] / us if us else None


def speedup(row: Row, peers: Sequence[str]) -> float | None:
    """The best time among `peers` over ours."""
    ours, theirs = time_us(row), [us for peer in peers if (us := time_us(row, peer))]
    return min(theirs) / ours if ours and theirs else None


def _run(worker: Worker, workload: Workload, peers: Sequence[str], rounds: int) -> Row:
    try:
        return worker.call("nodes.worker:run", workload, peers, rounds)
    except WorkerFailed as failure:
        return {"bytes": workload.traffic_bytes(), "peers": {}, "error": str(failure)}


def _fill_caches(worker: Worker, case: Case) -> Row | None:
    """Leaves the case's kernels in the disk caches. Returns its result if it crashed, so that it is not run again."""
    result = _run(worker, case.workload, [name for name in case.peers if name in _COMPILING], rounds=0)
    return result if "error" in result else None


def _record(row: dict[str, Any], report: Report, position: str) -> None:
    label = f"{row['name']} ({row['summary']})"
    if "error" in row:
        report.fail(label, row["error"])
    for peer, result in row["peers"].items():
        if "skipped" in result:
            report.note(f"{PEER_TITLES[peer]} was skipped: {result['skipped']}")
        elif "error" in result and peer == OURS:
            report.fail(label, result["error"])
        elif "error" in result:
            report.note(f"{PEER_TITLES[peer]} failed on {row['name']}: {result['error'][:200]}")
    report.add(row)
    times = " ".join(f"{peer} {us:.1f}" for peer in row["peers"] if (us := time_us(row, peer)))
    report.progress(f"{position} {row['name']}: floor {row['floor_us']:.1f} {times}")
