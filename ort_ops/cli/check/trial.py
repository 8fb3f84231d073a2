"""Runs a model and its rewrite on the CPU, and decides whether they differ."""

import copy
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import onnxruntime

from ort_ops.cli import comparison, feeds, running, seeding, user_code
from ort_ops.cli.check import probes
from ort_ops.errors import OrtOpsError
from ort_ops.passes.report import counted
from ort_ops.storage import external_data, files

Outputs = dict[str, Any]

_ROUTES = {"without the library": False, "with the library": True}
_ENOUGH_S = 0.5  # Once the original has run for this long, further sets of inputs are left out.
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate", "Unable to allocate")


@dataclasses.dataclass(frozen=True)
class Job:
    source: Path
    rewritten: bytes
    inputs: Sequence[feeds.Feeds]
    imports: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Literal["agrees", "differs", "undecided", "skipped"]
    detail: str
    final: bool = True
    """Otherwise it holds only if the process crashes before its next verdict."""


@dataclasses.dataclass
class _Comparison:
    """One route on one set of inputs."""

    route: str
    inputs: feeds.Feeds
    expected: Outputs
    got: Outputs | OrtOpsError
    probed: list[Outputs | OrtOpsError] = dataclasses.field(default_factory=list)

    def unexplained(self, doubts: Mapping[str, str]) -> str | None:
        """The first difference that neither a doubt nor the probes so far account for."""
        probed = [outputs for outputs in self.probed if isinstance(outputs, dict)]
        if len(probed) < len(self.probed):
            return None  # The original is so near an edge that it fails when it is nudged.
        if isinstance(self.got, OrtOpsError):
            return None if doubts else str(self.got).rstrip(".")
        for outcome in comparison.compare(self.expected, self.got, comparison.Tolerance()):
            name = outcome.name
            if list(self.got) == list(self.expected) and outcome.difference:
                others = [outputs[name] for outputs in probed]
                if name in doubts or probes.explain(self.expected[name], self.got[name], others):
                    continue
            if outcome.difference:
                return f"output {name!r} differs: {outcome.difference}"
        return None


_STOCK_CRASH = Verdict("undecided", "ONNX Runtime crashes on the original", final=False)


def verdicts(job: Job) -> Iterator[Verdict]:
    """What a crash would mean before each step, and then the final verdict."""
    user_code.load(job.imports)
    original, rewritten = files.read(job.source), files.read(job.rewritten)
    same_draws = seeding.give_seeds(original) == seeding.give_seeds(rewritten)
    yield _STOCK_CRASH
    references = _attempt(_references, job, original)
    if isinstance(references, OrtOpsError):
        yield Verdict("undecided", f"the original does not run on the CPU: {references}".rstrip("."))
        return

    comparisons = []
    for route, with_ops in _ROUTES.items():
        yield Verdict("differs", f"ONNX Runtime runs the original, and crashes on the result {route}", final=False)
        runs = _attempt(_run_each, job, rewritten, [inputs for inputs, _ in references], with_ops)
        if isinstance(runs, OrtOpsError):
            yield Verdict("differs", f"{route}, {runs}".replace(repr(str(job.source)), "the result").rstrip("."))
            return
        comparisons += [_Comparison(route, x, y, got) for (x, y), got in zip(references, runs, strict=True)]
    if suspects := [each for each in comparisons if each.unexplained({})]:
        yield _STOCK_CRASH
        yield _judge(job, original, suspects, same_draws)
    elif all(o.vacuous for _, each in references for o in comparison.compare(each, each, comparison.Tolerance())):
        yield Verdict("undecided", "these inputs leave no finite value to compare")
    else:
        sets = f"{counted(len(references), 'set')} of inputs"
        yield Verdict("agrees", f"the outputs agree with the original's on {sets}, with the library and without it")


def _references(job: Job, original: onnx.ModelProto) -> list[tuple[feeds.Feeds, Outputs]]:
    """The sets of inputs that the original takes, with its outputs. Raises if it takes none."""
    session, start = _open(job, original), time.perf_counter()
    references: list[tuple[feeds.Feeds, Outputs]] = []
    failures = []
    for inputs in itertools.takewhile(lambda _: not references or time.perf_counter() - start < _ENOUGH_S, job.inputs):
        outputs = _attempt(running.run, session, inputs)
        if isinstance(outputs, OrtOpsError):
            failures.append(outputs)
        else:
            references.append((inputs, outputs))
    if not references:
        raise OrtOpsError(f"{failures[0]} Give it valid inputs with --inputs.")
    return references


def _judge(job: Job, original: onnx.ModelProto, suspects: list[_Comparison], same_draws: bool) -> Verdict:
    """Learns how far the original differs from itself, until that explains every difference."""
    prober = probes.Prober(original, job.source)
    doubts = prober.doubts(same_draws)
    # The largest inputs take most of the time, and the others may well settle it.
    largest = max(suspects, key=lambda each: sum(array.size for array in each.inputs.values())).inputs
    for is_largest in (False, True):
        batch = [each for each in suspects if (each.inputs is largest) == is_largest]
        for make in prober.variants():
            if not (batch := [each for each in batch if each.unexplained(doubts)]):
                break
            _probe(job, make(), batch)
        for each in batch:
            if what := each.unexplained(doubts):
                shapes = ", ".join(f"{name!r} {kind}" for name, kind in feeds.describe(each.inputs).items())
                return Verdict("differs", f"{each.route}, on inputs {shapes or 'none'}, {what}")
    cause = next(iter(doubts.values()), "rounding, or a case that ONNX leaves open, moves the original as much")
    return Verdict("undecided", f"the outputs are not all alike, but {cause}")


def _probe(job: Job, model: onnx.ModelProto, suspects: Sequence[_Comparison]) -> None:
    inputs = {id(each.inputs): each.inputs for each in suspects}  # The routes share them.
    runs = _attempt(_run_each, job, model, list(inputs.values()), False, False)
    for each in suspects:
        each.probed.append(runs if isinstance(runs, OrtOpsError) else runs[list(inputs).index(id(each.inputs))])


def _open(job: Job, model: onnx.ModelProto, with_ops: bool = False, optimised: bool = True) -> Any:
    if any(external_data.external_tensors(model)):
        model = copy.deepcopy(model)  # Opening it edits their locations.
    options = running.quiet_options()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning crawls on a busy machine.
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return running.open_session(
        model, job.source, "cpu", with_ops=with_ops or user_code.is_used_by(model), options=options
    )


def _run_each(
    job: Job, model: onnx.ModelProto, inputs: Sequence[feeds.Feeds], with_ops: bool, optimised: bool = True
) -> list[Outputs | OrtOpsError]:
    session = _open(job, model, with_ops, optimised)
    return [_attempt(running.run, session, each) for each in inputs]


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or its error."""
    try:
        with running.explained("a run failed"):
            return function(*arguments)
    except OrtOpsError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            sys.exit("out of memory")  # That says nothing of either model.
        return error
