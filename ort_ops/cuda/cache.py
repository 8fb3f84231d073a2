"""The folder of compiled kernels. It is only ever a shortcut: an entry that cannot be read or written is compiled."""

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
from pathlib import Path

MAX_ENTRIES = 4096

_DIGEST_BYTES = 32
_log = logging.getLogger("ort_ops")


def folder() -> Path:
    if chosen := os.environ.get("ORT_OPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ort_ops"


def read(key: str) -> bytes | None:
    try:
        # In a shared folder, anything may stand under an entry's name: a pipe, or a file that has no end.
        with open(folder() / f"{key}.cubin", "rb", opener=lambda path, how: os.open(path, how | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            # An entry is machine code, so one that another user could have written is not run.
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
                return None
            digest, image = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return image if digest == _digest(key, image) else None


def write(key: str, image: bytes) -> None:
    where = folder()
    try:
        where.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".cubin-partial", dir=where)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, image) + image)
            os.replace(partial, where / f"{key}.cubin")
        finally:
            Path(partial).unlink(missing_ok=True)
        _trim(where)
    except OSError as error:
        _log.warning("A kernel was not cached (%s). Set ORT_OPS_CACHE_DIR to a folder that can be written.", error)


def _digest(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).digest()


def _trim(where: Path) -> None:
    """Drops the oldest quarter of a full cache, with whatever killed processes left behind."""
    entries = [entry for entry in os.scandir(where) if entry.name.endswith((".cubin", ".cubin-partial"))]
    if len(entries) > MAX_ENTRIES:
        # Another process may be trimming too.
        with contextlib.suppress(FileNotFoundError):
            for entry in sorted(entries, key=lambda each: each.stat().st_mtime)[: len(entries) - MAX_ENTRIES * 3 // 4]:
                os.unlink(entry)
