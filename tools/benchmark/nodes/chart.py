"""The chart of the kernel benchmark."""

from collections.abc import Sequence
from pathlib import Path

from tools.benchmark.harness.report import Row
from tools.benchmark.nodes.runner import OURS, PEER_TITLES, share_of_floor

_MARKS = {"ort": ("o", "#d55e00"), "torch": ("s", "#009e73"), "compile": ("D", "#332288"), "cupy": ("^", "#cc79a7")}


def draw(rows: Sequence[Row], peers: Sequence[str], card: str, path: Path) -> None:
    """One line a workload: our share of the copy rate as a bar, and each peer's as a mark."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.6 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer in peers:
        points = [(line, 100 * share) for line, row in enumerate(rows) if (share := share_of_floor(row, peer))]
        lines, percents = [line for line, _ in points], [percent for _, percent in points]
        if peer == OURS:
            axes.barh(lines, percents, height=0.7, color="#9ecae9", label=PEER_TITLES[peer])
        else:
            marker, color = _MARKS[peer]
            axes.scatter(percents, lines, s=24, marker=marker, color=color, label=PEER_TITLES[peer], clip_on=False)
    axes.axvline(100, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(left=0)
    axes.set_xlabel(f"Speed, in % of a plain copy of as many bytes ({card})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path, dpi=110)
