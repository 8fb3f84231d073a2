"""The check that `ort-ops rewrite` makes of its result, in a process that may crash or be stopped."""

import signal
from collections.abc import Sequence
from pathlib import Path

from ort_ops.cli import apart, feeds
from ort_ops.cli.check import trial
from ort_ops.cli.check.trial import Verdict
from ort_ops.errors import OrtOpsError
from ort_ops.rewrite.api import RewriteResult
from ort_ops.storage import external_data, files

SECONDS = 60
MOST_WEIGHT_BYTES = 1 << 30

_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE}


def check(source: Path, result: RewriteResult, examples: feeds.Feeds | None, imports: Sequence[str]) -> Verdict:
    """Runs the model at `source` beside its rewrite, on `examples` or else on generated inputs."""
    if result.report.repaired:
        return Verdict("undecided", "a repaired model is meant to differ from its original")
    weight_bytes = sum(external_data.extent_of(each).length for each in external_data.external_tensors(result.model))
    if source.stat().st_size + weight_bytes > MOST_WEIGHT_BYTES:
        return Verdict("undecided", "the model is too large to run quickly")
    original = files.read(source)
    if original == result.model:
        return Verdict("skipped", "the model is unchanged")
    try:
        inputs = feeds.assorted(result.model if result.report.sizes else original) if examples is None else [examples]
    except OrtOpsError as error:
        return Verdict("undecided", f"no inputs can be made: {error}".rstrip("."))
    job = trial.Job(source, files.serialize(result.model), inputs, imports)
    answers, status = apart.run(trial.verdicts, job, SECONDS, {})
    if answers and (answers[-1].final or status in _CRASHES):
        return answers[-1]
    ending = f"did not end in {SECONDS} s" if status is None else f"ended with status {status}"
    return Verdict("undecided", f"the check {ending}")
