"""Processes that do the GPU work, so that a crash, a hang or a broken CUDA context loses one case and not the run."""

import contextlib
import multiprocessing
import os
import pkgutil
import queue
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

TIMEOUT_S = 180


class WorkerFailed(Exception):
    """A call raised, hung or killed its process."""


class Worker:
    """A process that keeps its state between calls. After a failure, the next call starts a fresh one."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, target: str, *arguments: Any) -> Any:
        """Calls "module:function" of tools.benchmark. Going by name keeps slow imports out of the parent."""
        process, pipe = self._running or self._start()
        try:
            pipe.send((target, arguments))
            succeeded, answer = pipe.recv() if pipe.poll(TIMEOUT_S) else (False, f"no answer in {TIMEOUT_S} s")
        except (EOFError, OSError):
            process.join(TIMEOUT_S)
            succeeded, answer = False, f"the process died with status {process.exitcode}"
        if not succeeded:
            self.close()
            raise WorkerFailed(answer)
        return answer

    def close(self) -> None:
        if self._running:
            process, pipe = self._running
            # An orderly exit spends seconds unloading CUDA libraries, and nothing there needs saving.
            process.kill()
            process.join()
            pipe.close()
            self._running = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._environment))
        process.start()
        theirs.close()
        self._running = (process, ours)
        return self._running


@contextlib.contextmanager
def started(environments: Iterable[Mapping[str, str]]) -> Iterator[list[Worker]]:
    """One worker for each set of extra environment variables."""
    workers = [Worker(environment) for environment in environments]
    try:
        yield workers
    finally:
        at_once(Worker.close, workers)


def own_caches(folder: Path) -> dict[str, str]:
    """The environment that keeps compiled kernels in `folder`. NVRTC also has a cache, in the driver's folder."""
    return {"ORT_OPS_CACHE_DIR": str(folder / "ort_ops"), "CUDA_CACHE_PATH": str(folder / "driver")}


def at_once(function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    with ThreadPoolExecutor(max(len(jobs), 1)) as threads:
        return list(threads.map(function, jobs))


def share_out(
    workers: Sequence[Worker], function: Callable[[Worker, Job], Result], jobs: Iterable[Job]
) -> list[Result]:
    """Gives each job to the next idle worker."""
    idle: queue.Queue[Worker] = queue.Queue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> Result:
        worker = idle.get()
        try:
            return function(worker, job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(run, jobs))


def describe(error: BaseException) -> str:
    """One line that gives the cause first, then the innermost frames."""
    frames = reversed(traceback.extract_tb(error.__traceback__)[-4:])
    trail = " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:1000]} [{trail}]"


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    with contextlib.suppress(EOFError):
        while True:
            target, arguments = pipe.recv()
            try:
                pipe.send((True, pkgutil.resolve_name(f"tools.benchmark.{target}")(*arguments)))
            except Exception as error:
                pipe.send((False, describe(error)))
