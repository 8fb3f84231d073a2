"""Identifies a model's files, or its bytes, by what they hold, and reads a large file for that only once."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import stat
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

from ort_ops.cuda import cache, compiler
from ort_ops.errors import FileError
from ort_ops.storage import raw_proto

SMALL_BYTES = 32 << 20
"""This much is hashed in some 20 ms, so it takes no shortcut."""

_CHUNK_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_SECOND_NS = 10**9
# A write in the same tick of the clock as the last one, or one still under way, leaves a file's times as they are.
_SETTLED_NS = 2 * _SECOND_NS
# By then Linux has written a file out by itself. To ask for that sooner can take seconds, which no load should wait.
_WRITTEN_OUT_NS = 60 * _SECOND_NS
# Any write changes a file's times on these, by `f_type`: ext4, XFS, Btrfs, F2FS, NFS and overlayfs. On tmpfs a write
# through a mapping may not, and FUSE, SMB and FAT can report times that the writer chose.
_TIMED_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x6969, 0x794C7630)


class Content:
    """Bytes, or a file as it was when this object was made."""

    def __init__(self, source: Path | bytes, may_wait: bool = False) -> None:
        self.source, now_ns = source, time.time_ns()
        self._digest: str | None = None
        self._identity = self._identity_now()
        self.size = self._identity[0]
        # Whole seconds mark a coarse clock, or a read-only image, where another file may have the same identity.
        self._has_identity = (
            self.size > SMALL_BYTES
            and self._identity[-1] % _SECOND_NS != 0
            and _file_system(source) in _TIMED_FILE_SYSTEMS
        )
        self._is_settled = isinstance(source, bytes) or (
            self._has_identity and now_ns - self._identity[-1] > (_SETTLED_NS if may_wait else _WRITTEN_OUT_NS)
        )
        if self.size <= SMALL_BYTES:
            self.sample = self.digest()
        else:
            with self.reader() as read:
                starts = ((self.size - _SAMPLE_BYTES) * n // (_SAMPLES - 1) for n in range(_SAMPLES))
                self.sample = _hash(b"%d" % self.size, *(read(start, _SAMPLE_BYTES) for start in starts))

    def digest(self, threads: int | None = None) -> str:
        if self._digest is None and self._has_identity and (known := cache.read(self._note_name())):
            self._digest = known.decode()
        if self._digest is None:
            is_watched = self._is_watched()
            self._digest = self._read_digest(threads or compiler.parallel_compiles())
            if is_watched and self.looks_unchanged():
                self._note_digest()
        return self._digest

    def pin(self) -> None:
        """Makes sure that `is_unchanged` will see any later change."""
        if not self._is_watched():
            self.digest()

    def looks_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            return self._identity_now() == self._identity
        return False

    def is_unchanged(self) -> bool:
        """It may wait for the disk."""
        return self.looks_unchanged() and (self._is_settled or Content(self.source, True).digest(1) == self.digest(1))

    def is_public(self) -> bool:
        """Whether every user of the machine may read it."""
        if isinstance(self.source, bytes):
            return False
        path = self.source.resolve()
        return bool(path.stat().st_mode & stat.S_IROTH) and all(up.stat().st_mode & stat.S_IXOTH for up in path.parents)

    @contextlib.contextmanager
    def reader(self) -> Iterator[Callable[[int, int], bytes | memoryview]]:
        """Reads by offset and length. A mapping would end the process if the file were cut short meanwhile."""
        if isinstance(self.source, bytes):
            view = memoryview(self.source)
            yield lambda start, length: view[start : start + length]
        else:
            with self.source.open("rb", buffering=0) as file:
                yield lambda start, length: os.pread(file.fileno(), length, start)

    def whole(self) -> bytes | mmap.mmap:
        """For a brief look at a few places."""
        if isinstance(self.source, bytes):
            return self.source
        return self.source.read_bytes() if self.size <= SMALL_BYTES else raw_proto.mapped(self.source)

    def _is_watched(self) -> bool:
        """Whether any write from here on changes the identity.

        One through a mapping does only if its page is clean, so the pages are written out.
        """
        if self._is_settled and isinstance(self.source, Path):
            try:
                with self.source.open("rb", buffering=0) as file:
                    os.fdatasync(file)
            except OSError:
                self._is_settled = False
        return self._is_settled

    def _identity_now(self) -> tuple[int, ...]:
        """The size comes first, and last the time of the last change, which no one can set."""
        if isinstance(self.source, bytes):
            return len(self.source), 0
        descriptor = os.open(self.source, os.O_RDONLY | os.O_NONBLOCK)  # Only then does NFS ask its server.
        status = os.fstat(descriptor)
        os.close(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{str(self.source)!r} is not a file.")
        return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _read_digest(self, threads: int) -> str:
        starts = range(0, self.size, _CHUNK_BYTES)
        with self.reader() as read:

            def of_chunk(start: int) -> bytes:
                return hashlib.sha256(read(start, _CHUNK_BYTES)).digest()

            if threads > 1 and self.size > SMALL_BYTES:
                # A pool takes no work once the main thread has ended.
                with contextlib.suppress(RuntimeError), futures.ThreadPoolExecutor(threads) as pool:
                    return _hash(*pool.map(of_chunk, starts))
            return _hash(*map(of_chunk, starts))

    def _note_name(self) -> str:
        return f"files/{_hash(repr((self._identity, self.sample)).encode())}.digest"

    def _note_digest(self) -> None:
        if self._has_identity and self._digest and os.access(cache.folder(), os.W_OK):
            cache.write(self._note_name(), self._digest.encode())


def _file_system(path: Path | bytes) -> int:
    status = (ctypes.c_ulong * 32)()  # A `struct statfs` fits, and starts with the type.
    ctypes.CDLL(None).statfs(os.fsencode(path), status)
    return status[0]


def _hash(*pieces: bytes | memoryview) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()
