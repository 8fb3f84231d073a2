"""Compiles, in parallel and ahead of the first run, the kernels that operators are expected to need."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ort_ops.cuda import compiler, driver
from ort_ops.cuda.driver import Function
from ort_ops.dtypes import DType
from ort_ops.errors import CompileError, InvalidInput
from ort_ops.ops import Op
from ort_ops.plan import signature
from ort_ops.plan.recording import record

_ALIGNED_ADDRESS = 1 << 20


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int, ...]


Inputs = Sequence[TensorSpec | np.ndarray | None]


def sources(op: Op, inputs: Inputs) -> dict[str, str]:
    """The CUDA source of each kernel that `op` runs on such inputs, by name. It needs no GPU."""
    machine = _DryRun()
    record(op, _signature(inputs), machine)
    return machine.sources


def precompile(jobs: Iterable[tuple[Op, Inputs]], device_id: int = 0) -> list[Exception | None]:
    """For each job, why its kernels cannot be built, or None. Sizes are guesses, so a refusal of them is no failure."""
    gpu = driver.gpu(device_id)
    keyed = [((op, tuple(_signature(inputs))), inputs) for op, inputs in jobs]
    started: dict[tuple[Op, tuple[int, ...]], list[Future[Function]]] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for key, inputs in dict(keyed).items():
            try:
                found = sources(key[0], inputs)
                started[key] = [pool.submit(compiler.function, gpu, name, text) for name, text in found.items()]
            except InvalidInput:
                started[key] = []
            except CompileError as error:
                started[key] = [Future()]
                started[key][0].set_exception(error)
            except RuntimeError:  # A pool takes no work once the main thread has ended. The first run compiles then.
                started[key] = []
    errors = ((future.exception() for future in started[key]) for key, _ in keyed)
    return [next((error for error in each if isinstance(error, Exception)), None) for each in errors]


def _signature(inputs: Inputs) -> list[int]:
    words = [len(inputs)]
    for each in inputs:
        if isinstance(each, TensorSpec):
            words += signature.device_words(np.dtype(each.dtype), each.shape, _ALIGNED_ADDRESS)
        else:
            words += [signature.Layout.ABSENT] if each is None else signature.host_words(each)
    return words


class _DryRun:
    """A `Machine` that only collects sources."""

    memory_bytes = 1 << 62

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        return _ALIGNED_ADDRESS

    def scratch(self, size_bytes: int) -> int:
        return _ALIGNED_ADDRESS

    def mailbox(self) -> int:
        return _ALIGNED_ADDRESS

    def function(self, name: str, source: str) -> Function:
        self.sources[name] = source
        return Function(0)

    def launch(self, function: Function, blocks: int, shared_bytes: int, words: Sequence[int]) -> None:
        pass

    def wait(self) -> tuple[int, int]:
        return 0, 0
