"""The check that `ort-ops rewrite` makes of its result, in a process that may crash or be stopped."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ort_ops.cli import feeds
from ort_ops.cli.check.trial import Job, Verdict
from ort_ops.errors import OrtOpsError
from ort_ops.graph import external_data, files
from ort_ops.rewrite.api import RewriteResult

SECONDS = 30
MOST_WEIGHT_BYTES = 1 << 30

# -P keeps the current folder, where a user's file may share a library's name, off the path.
_COMMAND = [sys.executable, "-P", "-c", "from ort_ops.cli.check import trial; trial.serve()"]
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE}


def check(source: Path, result: RewriteResult, examples: feeds.Feeds | None) -> Verdict:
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
        inputs = feeds.assorted(original) if examples is None else [examples]
    except OrtOpsError as error:
        return Verdict("undecided", f"no inputs can be made: {error}".rstrip("."))
    job = Job(source, files.serialize(result.model), inputs, bool(result.report.user_nodes))
    with tempfile.TemporaryFile() as answers:
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                _COMMAND,
                input=pickle.dumps(job),
                stdout=answers,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                timeout=SECONDS,
            ).returncode
        answers.seek(0)
        last = Verdict("undecided", "the check crashed as it started", final=False)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                last = pickle.load(answers)
    if status is None and not last.final:
        return Verdict("undecided", f"the check did not end in {SECONDS} s")
    return last if last.final or status in _CRASHES else Verdict("undecided", f"the check ended with status {status}")
