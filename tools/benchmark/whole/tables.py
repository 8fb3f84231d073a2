"""The tables and verdicts of the whole-model benchmark."""

from collections.abc import Sequence

from tools.benchmark.harness.report import Report, Row, cell, each_row, entry, geometric_mean, ratio

# The least speed over that of torch.compile under a CUDA graph.
OVER_THE_PEER = {
    "bert_b1": 1.0,
    "bert_b32": 1.05,
    "llama_prefill": 1.05,
    "llama_decode": 1.0,
    "vit": 1.05,
    "whisper_encoder": 1.05,
    "resnet50": 1.0,
}
# How many times as fast as stock the median unseen size must be: a growing cache, and new batch sizes.
_UNSEEN_SPEEDUP = {"llama_decode": 4, "resnet50": 4}
_TOLERANCE = 1e-2
_OURS = ("ours", "general", "warmed", "folder", "ours_graph", "ours_23")
_TITLES = {
    "stock": "Stock",
    "ours": "ort_ops",
    "folder": "Compiled folder",
    "stock_graph": "Stock, CUDA graph",
    "ours_graph": "ort_ops, CUDA graph",
    "optimiser": "Stock, transformer optimiser",
    "stock_23": "Stock, opset 23",
    "ours_23": "ort_ops, opset 23",
    "compile": "torch.compile",
    "compile_graph": "torch.compile, CUDA graph",
}


def check_errors(rows: Sequence[Row], report: Report) -> None:
    """A fault of ours fails the run. One of a peer is noted, as is one that stock has in the same setting."""
    for row in rows:
        allowed = max(_TOLERANCE, 2 * (entry(row, "stock", "error") or 0))
        for variant in dict.fromkeys([*_OURS, *_TITLES]):
            error, fault = entry(row, variant, "error"), entry(row, variant, "failure")
            if error is not None and not error < allowed:
                fault = f"the outputs differ from PyTorch's by {error:.1e} in norm"
            is_ours = variant in _OURS and not entry(row, variant.replace("ours", "stock", 1), "failure")
            if fault and (is_ours or variant in ("stock", "general", "folder")):
                report.fail(f"{row['name']}, {variant}", fault)
            elif fault:
                report.note(f"{row['name']}, {variant}: {fault[:200]}")
        if not row.get("unseen_error", 0) < allowed:
            report.fail(row["name"], f"on unseen sizes the outputs differ from stock's by {row['unseen_error']:.1e}")


def steady(rows: Sequence[Row], report: Report) -> None:
    _speeds(rows, report, "steady_us", "in short turns", ["folder", "ours_23"])
    _speeds(rows, report, "sustained_us", "under sustained load", ["folder"])


def _speeds(rows: Sequence[Row], report: Report, key: str, how: str, equals: Sequence[str]) -> None:
    """`equals` are the variants that should be as fast as the session."""
    shown = [variant for variant in _TITLES if any(entry(row, key, variant) for row in rows)]
    speedups = each_row(rows, lambda row: _over(row, key, "stock", "ours"))
    leads = each_row(rows, lambda row: _over(row, key, "compile_graph", "ours"))
    mean = cell(geometric_mean(speedups.values()), ".2f")
    report.table(
        f"Microseconds a run at one size, {how}. The speed-ups' geometric mean is {mean}.",
        ["Model", *(_TITLES[variant] for variant in shown), "Speed-up", "Over the peer"],
        (
            [
                row["name"],
                *(cell(entry(row, key, variant), ",.0f") for variant in shown),
                cell(speedups[row["name"]], ".2f"),
                cell(leads[row["name"]], ".2f"),
            ]
            for row in rows
        ),
    )
    shares = {name: ratio(lead, OVER_THE_PEER[name]) for name, lead in leads.items()}
    report.at_least(f"speed over the peer's {how}, over its target", shares, 1, ".2f")
    for variant in equals:
        times = {row["name"]: _over(row, key, variant, "ours") for row in rows}
        report.at_most(f"time of {_TITLES[variant]!r} over the session's, {how}", times, 1.05, ".2f")


def fidelity(rows: Sequence[Row], report: Report) -> None:
    sides = ("stock", "ours")
    report.table(
        "The relative error against float32, and peak GPU memory in MiB.",
        ["Model", "Stock's error", "ort_ops", "Stock's memory", "ort_ops"],
        (
            [
                row["name"],
                *(cell(entry(row, side, "error"), ".1e") for side in sides),
                *(cell(ratio(entry(row, "peak_bytes", side), 2**20), ",.0f") for side in sides),
            ]
            for row in rows
        ),
    )
    errors = each_row(rows, lambda row: ratio(entry(row, "ours", "error"), entry(row, "stock", "error")))
    report.at_most("error over stock's", errors, 1.5, ".2f")
    peaks = each_row(rows, lambda row: _over(row, "peak_bytes", "ours", "stock"))
    report.at_most("peak memory over stock's", peaks, 1.1, ".2f")


def plans(rows: Sequence[Row], report: Report) -> None:
    def share(row: Row) -> float | None:
        """Against the faster of the background's plans and the warmed ones, each timed in turns with the general."""
        shares = [_over(row, key, "ours", "general") for key in ("steady_us", "warmed_us")]
        return None if None in shares else min(filter(None, shares))

    columns = [(key, variant) for key in ("steady_us", "warmed_us") for variant in ("general", "ours")]
    report.table(
        "Microseconds a run, by the kind of plan.",
        ["Model", "General alone", "Specialised", "General again", "After `warm`", "General's speed", "`warm` took, s"],
        (
            [
                row["name"],
                *(cell(entry(row, *keys), ",.0f") for keys in columns),
                cell(share(row), ".0%"),
                cell(entry(row, "warmed", "warm_s"), ".1f"),
            ]
            for row in rows
        ),
    )
    report.at_least("speed of general plans over specialised ones", each_row(rows, share), 0.85, ".0%")


def unseen(rows: Sequence[Row], report: Report) -> None:
    def milliseconds(row: Row, variant: str) -> str:
        figures = (ratio(entry(row, "unseen_us", variant, key), 1e3) for key in ("median", "mean", "worst"))
        return " / ".join(cell(figure, ",.1f") for figure in figures)

    def compiles(row: Row) -> int | None:
        return row["ours"]["compiles"] + row["unseen_compiles"] if "unseen_compiles" in row else None

    def over(key: str, top: str, bottom: str) -> dict[str, float | None]:
        return each_row(rows, lambda r: ratio(*(entry(r, "unseen_us", side, key) for side in (top, bottom))))

    report.table(
        "Sizes that the session has not seen, from an empty cache. Milliseconds: median / mean / worst.",
        ["Model", "Stock", "ort_ops", "Compiles in requests"],
        ([r["name"], milliseconds(r, "stock"), milliseconds(r, "ours"), cell(compiles(r), "d")] for r in rows),
    )
    report.at_most("worst unseen run over stock's", over("worst", "ours", "stock"), 2, ".2f")
    report.at_least("speed-up of the mean unseen run", over("mean", "stock", "ours"), 1.2, ".2f")
    medians = over("median", "stock", "ours")
    shares = {name: ratio(medians[name], least) for name, least in _UNSEEN_SPEEDUP.items() if name in medians}
    report.at_least("speed-up of the median unseen run, over its target", shares, 1, ".2f")
    report.at_most("compiles in requests", each_row(rows, compiles), 0, "d")


def startup(rows: Sequence[Row], report: Report) -> None:
    def seconds(row: Row, stage: str, key: str) -> float | None:
        return entry(row, "startup", stage, key)

    def delay_s(row: Row) -> float | None:
        ours, stock = (seconds(row, stage, "load_s") for stage in ("cold", "stock"))
        return ours - stock if ours and stock else None

    report.table(
        "A new process, in seconds: to import and load / its first run / from its start to its end.",
        ["Model", "Stock", "Cold cache", "Warm cache"],
        (
            [
                row["name"],
                *(
                    " / ".join(cell(seconds(row, stage, key), ".2f") for key in ("load_s", "run_s", "process_s"))
                    for stage in ("stock", "cold", "warm")
                ),
            ]
            for row in rows
        ),
    )
    warm = each_row(rows, lambda row: ratio(*(seconds(row, stage, "process_s") for stage in ("warm", "stock"))))
    report.at_most("time to a first result with a warm cache, over stock's", warm, 1.3, ".2f")
    report.at_most("seconds more than stock for a cold load", each_row(rows, delay_s), 3, ".1f")


def _over(row: Row, key: str, top: str, bottom: str) -> float | None:
    return ratio(entry(row, key, top), entry(row, key, bottom))
