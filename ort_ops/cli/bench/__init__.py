"""`ort-ops bench`: stock ONNX Runtime against the rewritten model."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from ort_ops.cli import apart, feeds, running, terminal, user_code
from ort_ops.cli.bench import profiles, timing
from ort_ops.cuda import background
from ort_ops.passes.report import Report
from ort_ops.passes.wishes import Wishes
from ort_ops.session import InferenceSession
from ort_ops.storage import files


@dataclasses.dataclass(frozen=True)
class Contest:
    model: Path
    rewritten: Path | None
    """None stands for `ort_ops.InferenceSession` on `model`."""
    device: str
    inputs: feeds.Feeds
    imports: Sequence[str]
    wishes: Wishes

    def open(self, side: str, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        path = self.rewritten if side == "rewritten" else self.model
        if path is None:
            with running.explained(f"ONNX Runtime cannot load {str(self.model)!r}"):
                providers, keep, sizes = (
                    running.providers(self.device, use_tf32=True),
                    self.wishes.keep,
                    self.wishes.sizes,
                )
                session = InferenceSession(self.model, options, providers, keep=keep, sizes=dict(sizes))
            return running.on_device(session, self.device)
        model = files.read(path)
        with_ops = side == "rewritten" or user_code.is_used_by(model)
        return running.open_session(model, path, self.device, with_ops=with_ops, use_tf32=True, options=options)


def measure(
    contest: Contest, other_inputs: Iterable[feeds.Feeds], rounds: int, seconds: float
) -> tuple[dict[str, Any], Report | None]:
    """The figures, and the report of our session if one was timed."""
    with terminal.progress("Loading"):
        sessions = {side: contest.open(side, running.quiet_options()) for side in ("stock", "rewritten", "control")}
    with terminal.progress("Timing") as advance:
        calls = {side: running.timed_call(each, contest.inputs, contest.device) for side, each in sessions.items()}
        # The control goes first, and pays for what a process does only once.
        first_ms = {side: timing.elapsed_ms(calls[side]) for side in ("control", "stock", "rewritten")}
        _settle(calls["rewritten"])
        samples, done = timing.take_turns(calls, rounds, seconds, advance)
        unseen: timing.Samples = {"stock": [], "rewritten": []}
        for inputs in other_inputs:
            for side, times in unseen.items():
                times.append(timing.elapsed_ms(running.timed_call(sessions[side], inputs, contest.device)))
    figures = timing.summarise(samples)
    median_ms = figures["median_ms"]
    report = _report_of(sessions["rewritten"])
    return {
        "device": contest.device,
        "inputs": feeds.describe(contest.inputs),
        "rounds": done,
        **figures,
        "first_ms": first_ms,
        "speedup": median_ms["stock"] / median_ms["rewritten"],
        "noise": abs(median_ms["control"] / median_ms["stock"] - 1),
        **({"varied": {"sizes": len(unseen["stock"]), **timing.summarise(unseen)}} if unseen["stock"] else {}),
        **({"engines": len(report.engines), "stock_nodes": report.stock_nodes} if report and report.engines else {}),
    }, report


def _report_of(session: onnxruntime.InferenceSession) -> Report | None:
    return session.report if isinstance(session, InferenceSession) else None


def break_down(contest: Contest, run_ms: float, report: Report | None) -> dict[str, Any]:
    """ONNX Runtime's profiler times a node on the host, so it runs in a process whose launches wait for the GPU."""
    with terminal.progress("Profiling"):
        sides, status = apart.run(_profiles, contest, None, {"CUDA_LAUNCH_BLOCKING": "1"})
    if len(sides) < 2:
        terminal.note(f"The profiler's process ended with status {status}, so there is no profile.")
        return {}
    advice = profiles.advise(sides[1], run_ms, report) if contest.device == "cuda" else []
    return {"profile": profiles.side_by_side(*sides), "advice": advice}


def _profiles(contest: Contest) -> Iterator[list[profiles.Group]]:
    user_code.load(contest.imports)
    with tempfile.TemporaryDirectory() as folder:
        for side in ("stock", "rewritten"):
            options = running.quiet_options()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/{side}"
            session = contest.open(side, options)
            call = running.timed_call(session, contest.inputs, contest.device)
            _settle(call)
            for _ in range(profiles.RUNS):
                call()
            # It does not escape the names of nodes.
            text = Path(session.end_profiling()).read_text(errors="replace")
            engines = report.engines if (report := _report_of(session)) else []
            yield profiles.groups(json.loads(text, strict=False), contest.device, engines)


def _settle(call: Callable[[], object]) -> None:
    """A size that recurs gets specialised plans. Nodes that share plans ask for them one at a time."""
    for _ in range(3):
        call()
        call()
        background.wait()
