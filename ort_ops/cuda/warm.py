"""Compiles, in parallel and ahead of the first run, the kernels that operators are expected to need."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ort_ops.cuda import compiler, driver
from ort_ops.cuda.driver import Function
from ort_ops.errors import CompileError, InvalidInput
from ort_ops.ops import Op
from ort_ops.plan.card import H100
from ort_ops.plan.recording import record
from ort_ops.plan.signature import Inputs, words_of


def sources(op: Op, inputs: Inputs) -> dict[str, str]:
    """The CUDA source of each kernel that `op` runs on such inputs, by name. It needs no GPU."""
    return dict(record(op, words_of(inputs), H100).kernels)


def precompile(jobs: Iterable[tuple[Op, Inputs]], device_id: int = 0) -> list[Exception | None]:
    """For each job, why its kernels cannot be built, or None. Sizes are guesses, so a refusal of them is no failure."""
    gpu = driver.gpu(device_id)
    keyed = [((op, tuple(words_of(inputs))), inputs) for op, inputs in jobs]
    started: dict[tuple[Op, tuple[int, ...]], list[Future[Function]]] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for key in dict(keyed):
            try:
                found = dict(record(*key, gpu.card).kernels)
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
