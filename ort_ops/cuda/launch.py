"""Runs an operator on a stream: by a plan that fits if there is one, and otherwise by recording a new one."""

import ctypes
from collections.abc import Sequence

from ort_ops.cuda import store
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.cuda.store import Loaded, Plans
from ort_ops.dtypes import DType
from ort_ops.errors import DeviceError, InvalidInput
from ort_ops.indexmap.sizes import Routine
from ort_ops.ops import Op
from ort_ops.plan.program import Mail
from ort_ops.plan.recording import record

_MAX_BLOCKS = (1 << 31) - 1

_Mail = ctypes.c_int64 * 2


class StreamRun:
    """Implements `Machine` for one call, whose GPU must be the current one. A subclass says where memory comes from."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self.gpu, self.stream = gpu, stream
        self._mailbox = 0
        self._mails: list[Mail] = []

    def run(self, plans: Plans, words: Sequence[int]) -> None:
        try:
            for loaded in plans.in_order():
                if self.replay(loaded, words):
                    break
            else:
                plans.add(loaded := self._record(plans.op, words))
        except BaseException:
            if self._mailbox:  # A queued kernel may yet write to it.
                self.gpu.synchronise(self.stream)
            raise
        finally:
            if self._mailbox:
                self.gpu.free_mailboxes.append(self._mailbox)
        if self.stream and self.gpu.is_capturing(self.stream):  # The default stream is never captured.
            self.gpu.captured.update(loaded.functions)

    def replay(self, loaded: Loaded, words: Sequence[int]) -> bool:
        self._mails = []
        return loaded.plan.replay(words, self, loaded.functions)

    def _record(self, op: Op, words: Sequence[int]) -> Loaded:
        """Runs a new plan. What follows a wait is recorded for zeros, and again if the GPU says otherwise."""
        mails: list[Mail] = []
        while True:
            loaded = store.load(record(op, words, self.gpu.card, mails), self.gpu)
            if self.replay(loaded, words):
                return loaded
            if self._mails == mails:
                raise DeviceError("the allocator gave memory that is not aligned to 16 bytes.")
            mails = self._mails

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        raise NotImplementedError

    def scratch(self, size_bytes: int) -> int:
        raise NotImplementedError

    def call(self, routine: Routine, words: Sequence[int]) -> None:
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

    def launch(self, function: Function, blocks: int, threads: int, shared_bytes: int, words: Sequence[int]) -> None:
        if blocks > _MAX_BLOCKS:
            raise InvalidInput("the tensor is too large for one kernel.")
        if blocks:
            self.gpu.launch(function, blocks, threads, shared_bytes, self.stream, words)

    def wait(self) -> Mail:
        self.gpu.synchronise(self.stream)
        first, second = _Mail.from_address(self._mailbox)
        self._mails.append((first, second))
        return first, second
