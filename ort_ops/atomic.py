"""Writes a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = "-partial"
"""Follows the suffix in the name of a file that is being written, or whose writer was killed."""
_LONGEST_SUFFIX = 32


@contextlib.contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file to fill, which then takes the place of `path` at once. One that is given a `mode` is private till then."""
    partial = path.with_name(f"ort-ops-{os.urandom(8).hex()}{path.suffix[:_LONGEST_SUFFIX]}{PARTIAL}")
    # Not tempfile's, whose mode 0600 would ignore the umask.
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            if mode is not None:
                os.fchmod(descriptor, mode)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
