"""The tables and verdicts of the model benchmark."""

import itertools
from collections.abc import Sequence

from tools.benchmark.harness.report import Report, Row, cell, each_row, entry, geometric_mean, ratio

_MEAN_SPEEDUP = {"main": 1.25, "extra": 1.15}
_TYPES_SHOWN = 9


def speed(rows: Sequence[Row], report: Report) -> None:
    def mebibytes(row: Row, variant: str) -> str:
        return cell(ratio(entry(row, "peak_bytes", variant), 2**20), ",.0f")

    report.table(
        "Wall time in milliseconds, relative error in norm, and peak GPU memory in MiB.",
        ["Model", "Stock", "Control", "ort_ops", "Speed-up", "Regions", "Error", "Stock memory", "ort_ops memory"],
        (
            [
                *_times(row, "wall_us"),
                cell(entry(row, "regions"), "d"),
                cell(entry(row, "errors", "ours"), ".1e"),
                mebibytes(row, "stock"),
                mebibytes(row, "ours"),
            ]
            for row in rows
        ),
    )
    for group in dict.fromkeys(row["group"] for row in rows):
        mean = geometric_mean(_speedup(row, "wall_us") for row in rows if row["group"] == group)
        report.at_least(f"geometric mean speed-up of the {group} models", {"": mean}, _MEAN_SPEEDUP[group], ".3f")
    report.at_least("each speed-up", each_row(rows, lambda row: _speedup(row, "wall_us")), 1, ".2f")
    errors = each_row(rows, lambda row: ratio(entry(row, "errors", "ours"), entry(row, "tolerance")))
    report.at_most("error over its tolerance", errors, 1, ".2g")
    memory = each_row(
        rows, lambda row: ratio(entry(row, "peak_bytes", "ours") or None, entry(row, "peak_bytes", "stock"))
    )
    report.at_most("peak memory over stock's", memory, 1.05, ".2f")


def small_inputs(rows: Sequence[Row], report: Report) -> None:
    header = ["Model", "Stock", "Control", "ort_ops", "Speed-up"]
    report.table("Batch 1 and short sequences, in milliseconds.", header, (_times(row, "small_us") for row in rows))
    report.at_least("speed-up on small inputs", each_row(rows, lambda row: _speedup(row, "small_us")), 1 / 1.02, ".2f")


def rewritten_file(rows: Sequence[Row], report: Report) -> None:
    speedups = each_row(rows, lambda row: _speedup(row, "wall_us", "file"))
    report.table(
        f"The model that `rewrite` gives, in a plain session: {cell(geometric_mean(speedups.values()), '.3f')} times"
        " as fast in geometric mean.",
        ["Model", "Stock", "Control", "Rewritten", "Speed-up", "Error"],
        ([*_times(row, "wall_us", "file"), cell(entry(row, "errors", "file"), ".1e")] for row in rows),
    )
    report.at_least("speed-up of each rewritten model", speedups, 1, ".2f")


def select_all(rows: Sequence[Row], report: Report) -> None:
    results = {row["name"]: row["all"] for row in rows if "all" in row}
    on_cuda = {name: result["placed"].get("CUDAExecutionProvider", 0) for name, result in results.items()}
    report.table(
        'After `select="all"`, with the placement from ORT\'s profile.',
        ["Model", "Our nodes", "Run on CUDA", "Error"],
        ([name, str(r["nodes"]), str(on_cuda[name]), cell(r["error"], ".1e")] for name, r in results.items()),
    )
    for name, result in results.items():
        if not result["error"] < result["tolerance"]:
            report.fail(name, f"after select='all' the outputs differ from stock's by {result['error']:.1e} in norm")
    with_nodes = [row for row in rows if entry(row, "all", "nodes") != 0]
    report.at_least(
        "our nodes on the CUDA provider", each_row(with_nodes, lambda row: on_cuda.get(row["name"])), 1, "d"
    )


def breakdown(rows: Sequence[Row], top: int, report: Report) -> None:
    profiled = [row for row in rows if "breakdown" in row]
    for row in profiled:
        stock, ours = row["breakdown"]["stock"], row["breakdown"]["ours"]
        types = itertools.islice(ours["by_type"].items(), _TYPES_SHOWN)
        by_type = ", ".join(f"{op_type} {us:.0f}" for op_type, us in types)
        # Matrix products are most of what is left, and are not ours to speed up: their total above is enough.
        groups = [group for group in ours["groups"] if not group["op_type"].endswith(("MatMul", "Gemm", "Conv"))]
        wall_us = cell(entry(row, "wall_us", "ours"), ".0f")
        report.table(
            f"{row['name']}: the GPU is busy for {ours['busy_us']:.0f} µs of {wall_us}"
            f" in {ours['kernels']:.0f} kernels and {ours['nodes']:.0f} nodes (stock: {stock['busy_us']:.0f} µs,"
            f" {stock['kernels']:.0f} kernels). {by_type}.",
            ["µs", "Nodes", "Tensors"],
            (
                [f"{group['us']:.0f}", f"{len(group['nodes'])} {_label(group)}", _shorten(group["shapes"], 90)]
                for group in groups[:top]
            ),
        )
        if ours["matched"] < 0.95:
            report.note(
                f"{row['name']}: only {ours['matched']:.0%} of launches fell inside a node. Doubt its breakdown."
            )


def _label(group: Row) -> str:
    if not group["absorbed"]:
        return group["op_type"]
    steps = " ".join(dict.fromkeys(group["absorbed"].split()))
    return f"{group['kernels'][0][:24]} ({_shorten(steps, 70)})"


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 :]}"


def _speedup(row: Row, key: str, variant: str = "ours") -> float | None:
    return ratio(entry(row, key, "stock"), entry(row, key, variant))


def _times(row: Row, key: str, variant: str = "ours") -> list[str]:
    milliseconds = [cell(ratio(entry(row, key, name), 1e3), ".2f") for name in ("stock", "control", variant)]
    return [row["name"], *milliseconds, cell(_speedup(row, key, variant), ".2f")]
