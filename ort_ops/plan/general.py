"""General plans: a few that together fit every call which a node's description admits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.codegen.emit import prepared
from ort_ops.errors import CompileError, InvalidInput
from ort_ops.indexmap.general import GeneralTrace
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.nodes import expression_pool
from ort_ops.indexmap.sizes import Code, Size, Traced
from ort_ops.ops import Op
from ort_ops.ops.base import HostValue
from ort_ops.plan import description, signature
from ort_ops.plan.description import Description, Descriptions
from ort_ops.plan.program import Plan
from ort_ops.plan.recording import Recorder, record
from ort_ops.schedule.card import VECTOR_BYTES, Card
from ort_ops.schedule.choices import Chooser
from ort_ops.symbolic.dims import Dim, Symbol, guess

# Typical sizes need not be valid together. So many other outcomes are tried of the comparisons that refused them.
_MOST_ATTEMPTS = 64


class _Address(NamedTuple):
    alignment: int


class _Recording(NamedTuple):
    plan: Plan
    trace: GeneralTrace
    inputs: Descriptions  # As far as the plan's guards narrow them.


def general_plans(op: Op, inputs: Sequence[Description | None], card: Card) -> list[Plan]:
    """Plans to try in order. There are none if no valid call is found, and a call that none fits needs `record`.

    The last one takes any size. Before it come faster ones that assume the usual: no broadcast but those that were
    expected, rows that fit in registers, and 32-bit indices. The first of two also assumes that vectors fit the rows.
    Raises `CompileError` if the operator is too large even for those.
    """
    inputs = description.normalised(inputs)
    if all(isinstance(dim, int) for dim in description.dims_of(inputs)):
        try:
            return [record(op, call_at(inputs, {}), card)]
        except InvalidInput:
            return []
    plans = []
    if usual := _recorded(op, inputs, card, assumes=True):
        rounded = description.with_multiples(usual.inputs, usual.trace.wishes)
        aligned = _recorded(op, rounded, card, assumes=True) if rounded != usual.inputs else None
        plans = [aligned.plan, usual.plan] if aligned and aligned.plan.kernels != usual.plan.kernels else [usual.plan]
        if not usual.trace.has_assumed:
            return plans
    try:
        last = _recorded(op, inputs, card, assumes=False)
    except CompileError:  # Broadcasts at run time can multiply the work.
        if not plans:
            raise
        last = None
    return [*plans, last.plan] if last else plans


def usual_inputs(op: Op, inputs: Descriptions, card: Card) -> Descriptions | None:
    """The inputs of the usual calls, in which the sizes that the operator matches with each other are one symbol."""
    usual = _recorded(op, description.normalised(inputs), card, assumes=True)
    return usual and usual.inputs


def call_at(inputs: Descriptions, values: Mapping[Symbol, int]) -> list[int]:
    """The signature of one of the calls that are described. A symbol with no value has its typical one."""
    return [
        _typical(word if isinstance(word, _Address) else description.substituted(word, values))
        for word in _words(inputs)
    ]


def _recorded(op: Op, inputs: Descriptions, card: Card, assumes: bool) -> _Recording | None:
    answers: list[bool] = []
    flipped: set[int] = set()
    has_assumed = False
    for _ in range(_MOST_ATTEMPTS):
        trace = GeneralTrace(assumes, answers)
        trace.has_assumed = has_assumed
        try:
            with expression_pool():
                write = prepared(op, described_operands(trace, inputs))
                # Sizes that must be equal become one symbol, so that what is computed from them is equal too.
                if (narrowed := description.with_zeros(inputs, trace.zeros)) != inputs:
                    inputs, answers, flipped, has_assumed = narrowed, [], set(), trace.has_assumed
                    continue
                recorder = Recorder(trace, card)
                write(recorder, Chooser(card, {}, general=True, rare=not assumes))
                return _Recording(recorder.plan(), trace, inputs)
        except InvalidInput:
            last = max(set(range(len(trace.answers))) - flipped, default=None)
            if last is None:
                return None
            answers = [*trace.answers[:last], not trace.answers[last]]
            flipped = {place for place in flipped if place < last} | {last}
    return None


def _words(inputs: Descriptions) -> list[Dim | _Address]:
    """The signature of the calls that are described."""
    words: list[Dim | _Address] = [len(inputs)]
    for each in inputs:
        if each is None:
            words.append(signature.Layout.ABSENT)
        else:
            layout = signature.Layout.CONTIGUOUS if each.words is None else signature.Layout.HOST
            words += [layout, dtypes.ONNX_CODE[each.dtype], len(each.shape), *each.shape]
            words += [_Address(VECTOR_BYTES)] if each.words is None else [_Address(1), *each.words]
    return words


def _typical(word: Dim | _Address) -> int:
    return signature.ALIGNED_ADDRESS if isinstance(word, _Address) else guess(word)


def described_operands(trace: GeneralTrace, inputs: Descriptions) -> list[Lazy | HostValue | None]:
    """The inputs over sizes of `trace`, with guards that a call is as described."""
    words = _words(inputs)
    given: dict[Dim | _Address, Traced] = {}
    unchecked = []
    # In order, since a constant may decide where the later words lie.
    for place, word in enumerate(words):
        read = trace.pure(Code.WORD, _typical(word), literal=place)
        if isinstance(word, int):
            trace.pure(Code.EXPECT_EQUAL, 0, read, int(word))
        given.setdefault(word, read)
        unchecked.append(read)
    for each in description.solutions(inputs):
        found = given[each.dim]
        found = found if each.rest == 0 else trace.plain(Code.SUBTRACT, found, trace.size(each.rest))
        trace.bind(each.symbol, found if each.factor == 1 else trace.plain(Code.DIVIDE, found, each.factor))
    sizes: list[Size] = []
    for word, read in zip(words, unchecked, strict=True):
        size = trace.multiple(read, word.alignment) if isinstance(word, _Address) else trace.size(word)
        if isinstance(size, Traced) and size.register != read.register:
            trace.pure(Code.EXPECT_EQUAL, 0, read, size)
        sizes.append(size)
    return signature.operands(iter(sizes).__next__)
