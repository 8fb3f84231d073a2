"""The chart of the whole-model benchmark."""

from collections.abc import Mapping
from pathlib import Path

_BARS = {
    "ours": ("ort_ops", "#0072b2"),
    "compile_graph": ("torch.compile under a CUDA graph", "#e69f00"),
    "stock": ("Stock ONNX Runtime", "#999999"),
}


def draw(times_us: Mapping[str, Mapping[str, float]], card: str, path: Path) -> None:
    """For each model, the speed of each variant over stock's, labelled with its time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.9 / len(_BARS)
    for place, (variant, (title, color)) in enumerate(_BARS.items()):
        timed = [(column, times) for column, times in enumerate(times_us.values()) if variant in times]
        columns = [column + (place - 1) * width for column, _ in timed]
        bars = axes.bar(
            columns, [times["stock"] / times[variant] for _, times in timed], width, color=color, label=title
        )
        axes.bar_label(bars, [f"{times[variant] / 1e3:.3g}" for _, times in timed], fontsize=7)
    axes.set_xticks(range(len(times_us)), list(times_us))
    axes.set_ylabel("Speed over stock's")
    axes.set_xlabel(f"{card}, float16. The labels are milliseconds a run.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_BARS), frameon=False)
    figure.savefig(path, dpi=110)
