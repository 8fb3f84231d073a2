"""One float16 layer of attention on six shapes and a long prompt, beside FlashAttention-2 and cuDNN."""

from collections.abc import Sequence
from typing import NamedTuple

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report, Row, cell, each_row, entry, ratio


class Case(NamedTuple):
    name: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    causal: bool = False


CASES = [
    Case("bert", 32, 12, 12, 256, 256, 64),
    Case("vit", 32, 12, 12, 197, 197, 64),
    Case("whisper", 8, 8, 8, 1500, 1500, 64),
    Case("prefill_64", 4, 32, 8, 1024, 1024, 64, causal=True),
    Case("prefill_128", 2, 32, 8, 2048, 2048, 128, causal=True),
    Case("decode", 1, 32, 8, 1, 513, 64),
    Case("long_prompt", 1, 4, 1, 32768, 32768, 64, causal=True),
]
RUNNERS = ("ort_ops", "FlashAttention-2", "cuDNN")
_LARGEST_ERROR = 2e-3  # Both sides round weights and results to 11 bits.


def run(cases: Sequence[Case], report: Report) -> None:
    rows: list[Row] = []
    with workers.started([{}]) as (worker,):
        for case in cases:
            report.progress(case.name)
            rows.append(row := case._asdict())
            try:
                row |= worker.call("attention.worker:measure", case)
                if not row["error"] <= _LARGEST_ERROR:
                    report.fail(case.name, f"the result is {row['error']:.1e} from FlashAttention-2's")
            except workers.WorkerFailed as failure:
                report.fail(case.name, str(failure))
            report.add(row)
    report.table(
        "Microseconds a layer. The error is from FlashAttention-2's result, in norm.",
        ["Case", "Batch, heads, heads of keys, queries, keys, size", *RUNNERS, "Error"],
        (
            [
                case.name,
                ", ".join(map(str, case[1:-1])) + ", causal" * case.causal,
                *(cell(entry(row, "us", runner), ".1f") for runner in RUNNERS),
                cell(entry(row, "error"), ".1e"),
            ]
            for case, row in zip(cases, rows, strict=True)
        ),
    )
    for peer in RUNNERS[1:]:
        speeds = each_row(rows, lambda row: ratio(entry(row, "us", peer), entry(row, "us", RUNNERS[0])))  # noqa: B023  # It is called at once.
        report.at_least(f"speed over {peer}'s", speeds, 1, ".2f")
