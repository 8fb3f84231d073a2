"""Makes specialised plans off the requests' path: a worker process builds them, and one thread here loads them.

The bridge asks for a plan by writing a number to a pipe, which takes no lock and no GIL.
"""

import atexit
import contextlib
import itertools
import json
import logging
import os
import select
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ort_ops import release
from ort_ops.cuda import bundle, store
from ort_ops.cuda.bundle import Bundle
from ort_ops.cuda.contests import Contest
from ort_ops.cuda.store import Loaded, Plans
from ort_ops.errors import CompileError

_NUMBER = struct.Struct("q")
_GATHER_S = 0.05  # The nodes of a model ask within one run, and share a worker.
_PAUSE_S = 0.002  # Between two plans, so that a request never waits for the GIL for longer than one takes to load.
_log = logging.getLogger("ort_ops")


class Job(NamedTuple):
    plans: Plans
    words: Sequence[int]


class Asker(Protocol):
    """Has at most one request open."""

    def request(self) -> Job: ...

    def grant(self, loaded: Loaded) -> None: ...


def build(jobs: Sequence[Job], with_rivals: bool = False) -> Iterator[tuple[int, Contest[Loaded]]]:
    """The number and the plans of each job, as they come. One that fails is left out, and loses only speed."""
    for gpu in dict.fromkeys(job.plans.gpu for job in jobs):
        numbers = [number for number, job in enumerate(jobs) if job.plans.gpu is gpu]
        described = [(bundle.describe(jobs[n].plans.op), jobs[n].words) for n in numbers]
        order = [release.stamp(), gpu.card, with_rivals, described]
        try:
            for line in _answers(json.dumps(order)):
                groups, images, notes = Bundle.decode(line)
                if not groups:
                    _log.warning("A node stays on its general plan, because %s", notes["error"])
                    continue
                loaded = [store.load(plan, gpu, images) for plan in groups[0]]
                yield numbers[notes["job"]], Contest(notes["key"], notes["choices"], loaded)
        except (OSError, RuntimeError, ValueError) as error:
            if not _exiting:
                _log.warning("Nodes stay on their general plans, because the compiler's process failed: %s", error)


def _answers(order: str) -> Iterator[bytes]:
    if getattr(sys, "frozen", False):
        raise CompileError("a frozen application has no interpreter to start.")
    # The last entry serves a package that was found in a working folder which has changed since.
    path = os.pathsep.join(map(os.path.abspath, [*sys.path, os.path.join(release.stamp()[0], "../..")]))
    with _lock:  # A fork waits for it, or its child would hold the worker's end of the pipes open.
        if _exiting:  # `_stop` has killed the others, and would wait for this one.
            return
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "ort_ops.cuda.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the caller to handle.
        )
        _workers.add(worker)
    with worker:
        assert worker.stdin is not None and worker.stdout is not None
        complaint = b""
        try:
            worker.stdin.write(order.encode() + b"\n")
            worker.stdin.close()
            for line in worker.stdout:
                if line.startswith(b"[["):
                    yield line
                else:
                    complaint = line
            if worker.wait():
                raise CompileError(f"it ended with {worker.returncode}. {complaint.decode(errors='replace').strip()}")
        finally:
            worker.kill()


class _Service:
    def __init__(self) -> None:
        self._ear, self.bell = os.pipe()
        self.askers: weakref.WeakValueDictionary[int, Asker] = weakref.WeakValueDictionary()
        self.waiters: dict[int, threading.Event] = {}
        self.thread = threading.Thread(target=self._serve, name="ort_ops compiler", daemon=True)

    def ring(self, number: int) -> None:
        os.write(self.bell, _NUMBER.pack(number))

    def _serve(self) -> None:
        listening = select.poll()
        listening.register(self._ear, select.POLLIN)
        while not _exiting:
            listening.poll()
            if not self.waiters:  # A capture waits at each of its nodes.
                time.sleep(_GATHER_S)
            numbers = [number for (number,) in _NUMBER.iter_unpack(os.read(self._ear, 4096 * _NUMBER.size))]
            try:
                self._answer([asker for number in numbers if (asker := self.askers.get(number))])
            except Exception:  # A fault of ours. The thread lives on for those who wait.
                _log.exception("Nodes stay on their general plans.")
            for number in self.waiters.keys() & numbers:
                self.waiters.pop(number).set()

    def _answer(self, askers: Sequence[Asker]) -> None:
        jobs = [asker.request() for asker in askers]
        for gpu in {job.plans.gpu for job in jobs}:
            gpu.ignore_captures()
        for number, contest in build(jobs):
            askers[number].grant(contest.plans[0])
            time.sleep(_PAUSE_S)


_lock = threading.Lock()
_numbers = itertools.count(1)
_service: _Service | None = None
_workers: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()
_exiting = False


def enrol(asker: Asker) -> tuple[int, int]:
    """A file descriptor, and the number to write to it for a request. -1 if the interpreter is ending."""
    global _service
    with _lock, contextlib.suppress(RuntimeError):  # No thread starts then.
        if _service is None:
            started = _Service()
            started.thread.start()
            _service = started
        _service.askers[number := next(_numbers)] = asker
        return _service.bell, number
    return -1, 0


def wait() -> None:
    """Returns once every request so far has been answered."""
    if _service is not None and not _exiting:
        done = _service.waiters[number := next(_numbers)] = threading.Event()
        _service.ring(number)
        done.wait()


@atexit.register
def _stop() -> None:
    """The thread must not be loading a kernel while the driver shuts down."""
    global _exiting
    with _lock:
        _exiting = True
    for worker in list(_workers):
        worker.kill()
    if _service is not None:
        _service.ring(0)
        _service.thread.join()


def _forget_in_child() -> None:
    """The thread and the workers are the parent's. What the parent's nodes ask for from here on goes unheard."""
    global _service
    _lock.release()
    if _service is not None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _service.bell, inheritable=False)
    _service = None
    _workers.clear()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_in_child)
