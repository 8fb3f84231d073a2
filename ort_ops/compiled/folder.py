"""Writes a compiled folder whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ort_ops import atomic
from ort_ops.errors import FileError

MODEL, WEIGHTS, LIBRARY = "model.onnx", "model.onnx.data", "libort_ops.so"


@contextlib.contextmanager
def replacing(path: Path, source: Path) -> Iterator[Path]:
    """An empty folder to fill, which then takes the place of `path`. That may only be empty, or compiled before."""
    target = Path(os.path.realpath(path))
    partial, old = (target.parent / f"ort-ops-{os.urandom(8).hex()}{atomic.PARTIAL}" for _ in range(2))
    try:
        _check_replaceable(target, source)
        partial.mkdir()
        yield partial
        _check_replaceable(target, source)
        if target.exists():
            shutil.copymode(target, partial)
            target.rename(old)
        partial.rename(target)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another output.") from None
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for each in (partial, old):
            shutil.rmtree(each, ignore_errors=True)


def _check_replaceable(target: Path, source: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise FileError(f"The output {str(target)!r} is a file. Name a folder.")
    if target in (source.absolute().parent.resolve(), source.resolve().parent):
        raise FileError(f"The output {str(target)!r} holds the input. Choose another folder.")
    names = set(os.listdir(target))
    if names and not {LIBRARY} <= names <= {MODEL, WEIGHTS, LIBRARY}:
        raise FileError(f"The output {str(target)!r} holds other files than a compiled model's. Choose another folder.")
