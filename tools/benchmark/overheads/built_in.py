"""Fixed costs: a tiny node, a new length, a second process, the array functions and the extensions route."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report, cell, ratio
from tools.benchmark.harness.workers import Worker, WorkerFailed

LENGTHS = 50

Ask = Callable[..., Any]  # calls a function of built_in_worker


def run(parts: Sequence[str], report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder, workers.started([workers.own_caches(Path(folder))] * 2) as pool:
        workers.at_once(lambda worker: worker.call("harness.sessions:create_context"), pool)
        first, second = (_asker(worker, report) for worker in pool)
        for name in parts:
            report.progress(name)
            try:
                PARTS[name](first, second, report)
            except WorkerFailed as failure:
                report.fail(name, str(failure))


def _asker(worker: Worker, report: Report) -> Ask:
    def ask(function: str, *arguments: Any) -> Any:
        answer = worker.call(f"overheads.built_in_worker:{function}", *arguments)
        report.add({"name": function, "result": answer})
        return answer

    return ask


def _new_lengths(first: Ask, second: Ask, report: Report) -> None:
    cold, warm = first("new_lengths", LENGTHS), second("new_lengths", LENGTHS)
    again = {op: result["first_compiles"] + result["later_compiles"] for op, result in warm.items()}
    report.table(
        f"Microseconds that a new length adds to its first run (the median of {LENGTHS}), and compiles.",
        ["Operator", "Stock", "ort_ops", "First run's compiles", "New lengths' compiles", "Second process's compiles"],
        (
            [
                op,
                *(cell(r[key], ".0f") for key in ("stock", "ours", "first_compiles", "later_compiles")),
                str(again[op]),
            ]
            for op, r in cold.items()
        ),
    )
    report.at_most("µs for a new length", {op: result["ours"] for op, result in cold.items()}, 150, ".0f")
    report.at_most("compiles in a second process", again, 0, "d")


def _tiny_nodes(first: Ask, second: Ask, report: Report) -> None:
    results = first("tiny_nodes")
    ratios = {chain: ratio(us["ours"], us["stock"]) for chain, us in results.items()}
    report.table(
        "Microseconds a node in a chain of tiny ones, with ORT's optimiser off.",
        ["Chain", "Stock", "ort_ops", "Ratio"],
        ([c, cell(us["stock"], ".2f"), cell(us["ours"], ".2f"), cell(ratios[c], ".2f")] for c, us in results.items()),
    )
    report.at_most("a tiny node over a stock one", ratios, 1.5, ".2f")


def _array_functions(first: Ask, second: Ask, report: Report) -> None:
    results = first("array_functions")
    report.table(
        "Host microseconds a call on tiny CuPy arrays.",
        ["Function", "µs", "Waits for the device"],
        ([name, cell(result["us"], ".1f"), "yes" if result["waits"] else "no"] for name, result in results.items()),
    )
    judged = {name: result["us"] for name, result in results.items() if not result["waits"]}
    report.at_most("host µs of an array function that does not wait", judged, 30, ".1f")


def _extensions(first: Ask, second: Ask, report: Report) -> None:
    ours = first("extensions_route")
    with workers.started([{}]) as (fresh,):
        plain = _asker(fresh, report)("plain_extensions_op")
    report.table(
        "Microseconds for one Cast in a CUDA session, through onnxruntime-extensions.",
        ["Op", "Tiny tensor", "64 MB"],
        (
            [name, cell(us["tiny_us"], ",.0f"), cell(us["large_us"], ",.0f")]
            for name, us in (("plain @onnx_op", plain), ("ort_ops.ext", ours))
        ),
    )
    report.at_least("speed-up over a plain @onnx_op", {"": ratio(plain["large_us"], ours["large_us"])}, 20, ".1f")


# New lengths come first, while the kernel cache is empty.
PARTS: dict[str, Callable[[Ask, Ask, Report], None]] = {
    "lengths": _new_lengths,
    "tiny": _tiny_nodes,
    "arrays": _array_functions,
    "extensions": _extensions,
}
