"""Records a plan: follows an operator through its schedules on traced sizes, and runs nothing."""

import itertools
from collections.abc import Sequence

from ort_ops.codegen import attention, convolutions, products  # noqa: F401  # They fill `STAGE_WRITERS`.
from ort_ops.codegen.emit import prepared
from ort_ops.codegen.kernel import Launch
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.nodes import expression_pool
from ort_ops.indexmap.sizes import Code, Routine, Shape, Size, Trace, product
from ort_ops.ops import Op
from ort_ops.plan import signature
from ort_ops.plan.program import KernelSource, Mail, Plan
from ort_ops.schedule.card import VECTOR_BYTES, Card
from ort_ops.schedule.choices import Candidates, Choices, Chooser


def record(
    op: Op, words: Sequence[int], card: Card, mails: Sequence[Mail] = (), choices: Choices | None = None
) -> Plan:
    """A plan for `op` that fits the signature `words`, if its waits for the GPU bring `mails`, and then zeros.

    `choices` replaces defaults by others of the `candidates` that a plan lists.
    """
    recorder, chooser = Recorder(Trace(), card, mails), Chooser(card, choices or {})
    places = itertools.count()

    def take() -> Size:
        place = next(places)
        return recorder.trace.pure(Code.WORD, int(words[place]), literal=place)

    with expression_pool():
        prepared(op, signature.operands(take))(recorder, chooser)
    return recorder.plan(chooser.candidates)


class Recorder:
    """Implements `Device` by noting each request."""

    def __init__(self, trace: Trace, card: Card, mails: Sequence[Mail] = ()) -> None:
        self.trace, self.card = trace, card
        self.kernels: list[KernelSource] = []
        self.output_dtypes: dict[int, DType] = {}
        self._mails = iter(mails)

    def plan(self, candidates: Candidates | None = None) -> Plan:
        return Plan(self.trace.live_instructions(), self.kernels, self.output_dtypes, candidates or {})

    def output(self, position: int, dtype: DType, shape: Shape) -> Size:
        # ONNX Runtime's arena would answer a hopeless request by taking all free memory the next time that it grows.
        if product(shape) > self.card.memory_bytes // dtype.itemsize:
            raise InvalidInput(
                f"output {position} of shape {shape} is too large to allocate on this GPU. Check the sizes asked for."
            )
        self.output_dtypes[position] = dtype
        return self._address(Code.OUTPUT, *shape, literal=position)

    def scratch(self, size_bytes: Size) -> Size:
        return self._address(Code.SCRATCH, size_bytes)

    def mailbox(self) -> Size:
        return self.trace.multiple(self.trace.effect(Code.MAILBOX, signature.ALIGNED_ADDRESS), 1)

    def launch(self, launch: Launch) -> None:
        sizes = launch.blocks, launch.threads, launch.shared_bytes
        self.trace.effect(Code.LAUNCH, 0, *sizes, *launch.words, literal=len(self.kernels))
        self.kernels.append(KernelSource(launch.name, launch.source))

    def call(self, routine: Routine, words: Sequence[Size]) -> None:
        self.trace.effect(Code.CALL, 0, *words, literal=int(routine))

    def wait(self, until_mail: bool = False) -> tuple[Size, Size]:
        mail = enumerate(next(self._mails, (0, 0)))
        self.trace.effect(Code.WAIT, 0, literal=int(until_mail))
        first, second = (self.trace.multiple(self.trace.effect(Code.MAIL, word, literal=n), 1) for n, word in mail)
        return first, second

    def _address(self, code: Code, *operands: Size, literal: int = 0) -> Size:
        address = self.trace.effect(code, signature.ALIGNED_ADDRESS, *operands, literal=literal)
        return self.trace.multiple(address, VECTOR_BYTES)
