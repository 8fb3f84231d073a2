"""The command line of the benchmarks."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from tools.benchmark.attention import runner as attention
from tools.benchmark.harness.report import Report
from tools.benchmark.harness.workers import WorkerFailed
from tools.benchmark.models import graphs
from tools.benchmark.models import runner as models
from tools.benchmark.nodes import kernels, sizes, sweep, workloads
from tools.benchmark.nodes.runner import OURS, PEER_TITLES
from tools.benchmark.overheads import built_in, custom
from tools.benchmark.whole import runner as whole

app = typer.Typer(
    help="GPU benchmarks of ort_ops. The exit status is 1 if a case failed; a missed target is only reported.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Named = TypeVar("Named", workloads.Workload, graphs.Graph, attention.Case)
Out = Annotated[Path, typer.Option(file_okay=False, help="The folder for the JSON, the tables and the chart.")]
Only = Annotated[str, typer.Option(help="Run the cases whose names contain one of these comma-separated words.")]
Processes = Annotated[int, typer.Option(min=1, help="Processes that compile before the timing. Use 1 on warm caches.")]

_PEERS = [name for name in PEER_TITLES if name != OURS]
_PROCESSES = min(os.cpu_count() or 1, 12)


@app.command("kernels", help=kernels.__doc__)
def run_kernels(
    out: Out,
    only: Only = "",
    peers: Annotated[str, typer.Option(help="Comma-separated peers, or 'none'.")] = ",".join(_PEERS),
    processes: Processes = _PROCESSES,
) -> None:
    chosen, rivals = _select(workloads.stored(), only), [] if peers == "none" else _matching(_PEERS, peers)
    with _reporting("kernels", out) as report:
        kernels.run(chosen, rivals, processes, report)


@app.command("sweep", help=sweep.__doc__)
def run_sweep(
    out: Out,
    only: Only = "",
    count: Annotated[int, typer.Option(min=1, help="How many workloads to draw.")] = 220,
    seed: int = 0,
    worst: Annotated[int, typer.Option(min=0, help="How many of the worst to list.")] = 25,
    processes: Processes = _PROCESSES,
) -> None:
    chosen = _select(workloads.sweep(count, seed), only)
    with _reporting("sweep", out) as report:
        sweep.run(chosen, worst, processes, report)


@app.command("sizes", help=sizes.__doc__)
def run_sizes(out: Out, only: Only = "", processes: Processes = 1) -> None:
    chosen = _select(workloads.ladder(), only)
    with _reporting("sizes", out) as report:
        sizes.run(chosen, processes, report)


@app.command("overheads", help=built_in.__doc__)
def run_overheads(out: Out, only: Only = "") -> None:
    parts = _matching(list(built_in.PARTS), only)
    with _reporting("overheads", out) as report:
        built_in.run(parts, report)


@app.command("custom", help=custom.__doc__)
def run_custom(out: Out) -> None:
    with _reporting("custom", out) as report:
        custom.run(report)


@app.command("attention", help=attention.__doc__)
def run_attention(out: Out, only: Only = "") -> None:
    chosen = _select(attention.CASES, only)
    with _reporting("attention", out) as report:
        attention.run(chosen, report)


@app.command("models", help=models.__doc__)
def run_models(
    out: Out,
    only: Only = "",
    extra: Annotated[bool, typer.Option("--extra", help="Add the further architectures to the six.")] = False,
    rounds: Annotated[int, typer.Option(min=0, help="Rounds of ten runs. 0 skips the timing and the agreement.")] = 20,
    small: Annotated[bool, typer.Option("--small", help="Also time batch 1 with short sequences.")] = False,
    file: Annotated[bool, typer.Option("--file", help="Also time the model that `rewrite` gives.")] = False,
    select_all: Annotated[bool, typer.Option("--select-all", help="Check outputs and placement with it.")] = False,
    breakdown: Annotated[bool, typer.Option("--breakdown", help="Profile the GPU time that is left.")] = False,
    top: Annotated[int, typer.Option(min=1, help="Groups of nodes to list in each breakdown.")] = 6,
    tight_arena: Annotated[bool, typer.Option("--tight-arena", help="Stop ORT's arena growing by doubling.")] = False,
) -> None:
    stored = [graph for graph in graphs.stored() if only or extra or graph.group == "main"]
    settings = models.Settings(rounds, small, file, select_all, breakdown, top, tight_arena)
    chosen = _select(stored, only)
    with _reporting("models", out) as report:
        models.run(chosen, settings, report)


@app.command("whole", help=whole.__doc__)
def run_whole(
    out: Out,
    only: Only = "",
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of ten runs.")] = 6,
    peers: Annotated[bool, typer.Option(help="Time torch.compile, ORT's transformer optimiser and opset 23.")] = True,
    graphs: Annotated[bool, typer.Option(help="Time both sessions under a CUDA graph.")] = True,
    startup: Annotated[bool, typer.Option(help="Time new processes, with a cold cache and a warm one.")] = True,
    at_once: Annotated[int, typer.Option(min=0, help="Models on the GPU at once. 0 is 4 with peers, else 7.")] = 0,
) -> None:
    chosen = _matching(whole.NAMES, only)
    settings = whole.Settings(rounds, peers, graphs, startup, at_once or (4 if peers else 7))
    with _reporting("whole", out) as report:
        whole.run(chosen, settings, report)


def _matching(names: Sequence[str], words: str) -> list[str]:
    for word in words.split(","):
        if not any(word in name for name in names):
            raise typer.BadParameter(f"no name contains {word!r}. The names begin: {', '.join(names[:30])}.")
    return [name for name in names if any(word in name for word in words.split(","))]


def _select(cases: Sequence[Named], only: str) -> list[Named]:
    names = _matching([case.name for case in cases], only)
    return [case for case in cases if case.name in names]


@contextlib.contextmanager
def _reporting(name: str, folder: Path) -> Iterator[Report]:
    if not shutil.which("nvidia-smi"):
        raise SystemExit("The benchmarks need an NVIDIA GPU, and nvidia-smi was not found. Run them on a GPU machine.")
    report = Report(name, folder)
    try:
        yield report
    except WorkerFailed as failure:
        report.fail(name, str(failure))
    finally:
        report.finish()
    if report.failures:
        raise typer.Exit(1)


if __name__ == "__main__":
    app(prog_name="python -m tools.benchmark")
