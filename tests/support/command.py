"""Runs the `ort-ops` command in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from ort_ops.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def ort_ops_command(*arguments) -> Run:
    """Any exception other than the exit, which would be a traceback for a user, fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return Run(end.value.code, out.getvalue(), err.getvalue())
