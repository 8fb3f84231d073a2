"""Runs an operator on a stream: by a plan that fits if there is one, and otherwise by recording a new one."""

import collections
import ctypes
import functools
from collections.abc import Sequence

from ort_ops.codegen.kernel import THREADS
from ort_ops.cuda import compiler
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.dtypes import DType
from ort_ops.errors import DeviceError, InvalidInput
from ort_ops.ops import Op
from ort_ops.plan.recording import Plan, record

MAX_PLANS = 32  # For one operator; the bridge has the same bound for one node.
_MAX_BLOCKS = (1 << 31) - 1

_Mail = ctypes.c_int64 * 2


class StreamRun:
    """Implements `Machine` for one call, whose GPU must be the current one. A subclass says where memory comes from."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self.gpu, self.stream, self.memory_bytes = gpu, stream, gpu.memory_bytes
        self._mailbox = 0

    def run(self, op: Op, words: Sequence[int]) -> Plan:
        plans = _plans(op, self.gpu)
        try:
            for plan in tuple(plans):
                if plan.replay(words, self):
                    break
            else:
                plan = record(op, words, self)
                plans.appendleft(plan)
        except BaseException:
            if self._mailbox:  # A queued kernel may yet write to it.
                self.gpu.synchronise(self.stream)
            raise
        finally:
            if self._mailbox:
                self.gpu.free_mailboxes.append(self._mailbox)
        if self.stream and self.gpu.is_capturing(self.stream):  # The default stream is never captured.
            self.gpu.captured.update(plan.functions)
        return plan

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        raise NotImplementedError

    def scratch(self, size_bytes: int) -> int:
        raise NotImplementedError

    def mailbox(self) -> int:
        if self.gpu.is_capturing(self.stream):
            raise InvalidInput(
                "it must wait for the GPU, which cannot be captured in a CUDA graph. Give WhereIndex a fixed size, "
                "set allow_out_of_range on OneHot, or turn enable_cuda_graph off."
            )
        try:
            self._mailbox = self._mailbox or self.gpu.free_mailboxes.pop()
        except IndexError:
            raise DeviceError("too many calls are waiting for the GPU at once. Use fewer threads.") from None
        _Mail.from_address(self._mailbox)[:] = [0, 0]
        return self._mailbox

    def function(self, name: str, source: str) -> Function:
        return compiler.function(self.gpu, name, source)

    def launch(self, function: Function, blocks: int, shared_bytes: int, words: Sequence[int]) -> None:
        if blocks > _MAX_BLOCKS:
            raise InvalidInput("the tensor is too large for one kernel.")
        if blocks:
            self.gpu.launch(function, blocks, THREADS, shared_bytes, self.stream, words)

    def wait(self) -> tuple[int, int]:
        self.gpu.synchronise(self.stream)
        first, second = _Mail.from_address(self._mailbox)
        return first, second


@functools.lru_cache(maxsize=1024)
def _plans(op: Op, gpu: Gpu) -> collections.deque[Plan]:
    return collections.deque(maxlen=MAX_PLANS)
