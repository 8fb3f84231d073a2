"""Runs work in a process of its own, which may crash, be stopped, or need another environment."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

Job = TypeVar("Job")
Answer = TypeVar("Answer")

# -P keeps the current folder, where a user's file may share a library's name, off the path.
_COMMAND = [sys.executable, "-P", "-c", "from ort_ops.cli import apart; apart.serve()"]


def run(
    work: Callable[[Job], Iterable[Answer]], job: Job, seconds: float | None, environment: Mapping[str, str]
) -> tuple[list[Answer], int | None]:
    """The answers that `work(job)` gave before its process ended, and the exit status: None if time ran out."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    answers, status = [], None
    with tempfile.TemporaryFile() as output:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                _COMMAND,
                input=pickle.dumps((work, job)),
                stdout=output,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **environment, "PYTHONPATH": path},
                timeout=seconds,
            ).returncode
        output.seek(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                answers.append(pickle.load(output))
    return answers, status


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # ONNX Runtime prints some of its failures, and a user's operator may print anything.
    work, job = pickle.load(sys.stdin.buffer)
    for answer in work(job):
        answers.write(pickle.dumps(answer))
