"""All that the command prints goes through here, so that a model's text never becomes markup or a control code."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_results = Console(soft_wrap=True)
_messages = Console(soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """`text` on one line, with an escape sequence for each character that a terminal would act on or cannot show."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return shown.encode(_results.encoding, "backslashreplace").decode(_results.encoding)


def say(text: str = "", style: str = "") -> None:
    """One line of a result, on standard output."""
    _results.print(Text(printable(text), style))


def tell(label: str, text: str, style: str) -> None:
    """One line about the run, on standard error."""
    _messages.print(Text.assemble((f"{label}: ", style), printable(text)))


def note(text: str) -> None:
    tell("note", text, "yellow")


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def listed(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, quoted, and how many are left out."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest if names else "none"


class Advance(Protocol):
    def __call__(self, done: int, total: int, /) -> None: ...


@contextlib.contextmanager
def progress(description: str) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal. It pulses until it is told how much is done."""
    with steps(description) as step:
        yield lambda done, total: step(description, done, total)


@contextlib.contextmanager
def steps(first: str = "") -> Iterator[Callable[[str, int, int], None]]:
    """`progress`, for work that says what it is doing."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_messages, transient=True, disable=not _messages.is_terminal) as bar:
        task = bar.add_task(printable(first), total=None)
        yield lambda what, done, total: bar.update(task, description=printable(what), completed=done, total=total)


class NoteHandler(logging.Handler):
    """Shows the libraries' warnings, which may quote a model, and does not repeat itself."""

    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() != self._last:
            self._last = record.getMessage()
            note(self._last)
