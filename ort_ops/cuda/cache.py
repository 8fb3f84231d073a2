"""The folder of compiled kernels and other entries. It is only ever a shortcut: what cannot be read is made again."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
from pathlib import Path
from typing import BinaryIO

from ort_ops import atomic

MAX_ENTRIES = 4096
"""Of one kind, in one folder."""

_DIGEST_BYTES = 32
_log = logging.getLogger("ort_ops")


def folder() -> Path:
    if chosen := os.environ.get("ORT_OPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ort_ops"


def open_trusted(path: Path) -> BinaryIO | None:
    """An entry may hold machine code, so it is opened only if no one but root and this user can have written it."""
    try:
        # In a shared folder, anything may stand under an entry's name: a pipe, or a file that has no end.
        file = open(path, "rb", opener=lambda path, how: os.open(path, how | os.O_NONBLOCK))  # noqa: SIM115 (returned)
    except PermissionError:
        _say_once(folder(), "has entries that this user cannot read. If no model in it is private, `chmod -R a+rX` it")
        return None
    except OSError:
        return None
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode):
        if status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022:
            return file
        _say_once(folder(), "has entries that another user can write, which are not used. Let root or this user own it")
    file.close()
    return None


def read(name: str) -> bytes | None:
    """The content that `write` was given for this name, or None if it is missing, damaged or not trusted."""
    with contextlib.suppress(OSError), open_trusted(folder() / name) or contextlib.nullcontext() as file:
        if file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
            return content if digest == _digest(name, content) else None
    return None


def write(name: str, content: bytes, mode: int | None = None) -> None:
    """Stores an entry whole or not at all. `name` is `KEY.KIND`, perhaps inside a sub-folder."""
    path = folder() / name
    try:
        make_folder(path.parent)
        with atomic.replacing(path, mode or file_mode()) as file:
            file.write(_digest(name, content) + content)
        _trim(path.parent, path.suffix)
    except OSError as error:
        cannot_write(error)


def make_folder(path: Path) -> None:
    folder().mkdir(mode=_folder_mode(), parents=True, exist_ok=True)
    path.mkdir(mode=_folder_mode(), parents=True, exist_ok=True)


def _folder_mode() -> int:
    """What root writes may be meant for the other users of an image. Anyone else's cache is private.

    An entry that holds a model's weights or graph must besides be no easier to read than the model.
    """
    return 0o755 if os.getuid() == 0 else 0o700


def file_mode() -> int:
    return _folder_mode() & 0o644


def cannot_write(error: OSError) -> None:
    _say_once(
        folder(), f"takes no new entries ({error.strerror}). Set ORT_OPS_CACHE_DIR to a folder that can be written"
    )


@functools.cache
def _say_once(where: Path, trouble: str) -> None:
    _log.warning("The cache %r %s.", str(where), trouble)


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(where: Path, kind: str) -> None:
    """Drops the oldest quarter of a full cache, with whatever killed processes left behind."""
    entries = [entry for entry in os.scandir(where) if entry.name.endswith((kind, kind + atomic.PARTIAL))]
    if len(entries) > MAX_ENTRIES:
        # Another process may be trimming too.
        with contextlib.suppress(FileNotFoundError):
            for entry in sorted(entries, key=lambda each: each.stat().st_mtime)[: len(entries) - MAX_ENTRIES * 3 // 4]:
                os.unlink(entry)
