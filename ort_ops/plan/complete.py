"""What a stage needs where no Python can record for it: a plan for every valid call, and the reason for each other.

General plans follow one outcome of each comparison that an operator requires. Here the other outcomes are followed
too. Each ends in one more plan, or in an `InvalidInput`, whose message becomes a refusal.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ort_ops.codegen.emit import prepared
from ort_ops.errors import CompileError, InvalidInput, NeedsPython
from ort_ops.indexmap.general import GeneralTrace
from ort_ops.indexmap.nodes import expression_pool
from ort_ops.indexmap.sizes import Code, Instruction, Open, Size, Traced
from ort_ops.ops import Op
from ort_ops.plan import description
from ort_ops.plan.description import Descriptions
from ort_ops.plan.general import described_operands, general_plans
from ort_ops.plan.program import Plan
from ort_ops.plan.recording import Recorder
from ort_ops.schedule.card import Card
from ort_ops.schedule.choices import Chooser

HOLE = "\x01"
"""Stands in a refusal's message for the next operand of its REFUSE instruction."""

_MOST_OUTCOMES, _MOST_VALID_OUTCOMES = 1024, 32
_GUARDS = (Code.EXPECT_EQUAL, Code.EXPECT_UNEQUAL, Code.EXPECT_LESS, Code.EXPECT_NOT_LESS)
_SHOWN = re.compile("\x02([0-9]+)\x03|[\0-\x03]")


class Refusal(NamedTuple):
    """A plan that ends in REFUSE. The first of a list that gets there tells why a call did not run.

    The message is empty where the call is valid.
    """

    plan: Plan
    message: str


class Complete(NamedTuple):
    plans: list[Plan]
    as_described: Plan
    """Fits the calls that have the described types, ranks and sizes. Refusals hold for those only."""
    refusals: list[Refusal]


class _Path(GeneralTrace):
    """Follows `answers`, and notes the guards that differ from the typical outcome."""

    def __init__(self, answers: Sequence[bool]) -> None:
        super().__init__(False, answers)
        self.unusual: set[int] = set()
        self.accounted: set[int] = set()

    def require(self, condition: Open) -> bool:
        answer = super().require(condition)
        held = condition if answer else condition.negated()
        register = self.pure(held.code, 0, held.left, held.right).register
        self.accounted.add(register)
        if answer != condition.typical:
            self.unusual.add(register)
        return answer

    def multiple(self, size: Traced, factor: int) -> Size:
        first = len(self.instructions)
        result = super().multiple(size, factor)
        self.accounted.update(range(first, len(self.instructions)))
        return result

    def show(self, size: Traced) -> str:
        return f"\x02{size.register}\x03"

    def pins_a_value(self) -> bool:
        return any(each.code in _GUARDS and n not in self.accounted for n, each in enumerate(self.instructions))


class _Outcome(NamedTuple):
    trace: _Path
    plan: Plan
    error: InvalidInput | None


def complete(op: Op, inputs: Descriptions, card: Card) -> Complete:
    """Raises `NeedsPython` if no few plans serve every valid call, and `CompileError` if none is valid."""
    inputs = description.normalised(inputs)
    outcomes = list(_outcomes(op, inputs, card))
    valid = [each for each in outcomes if each.error is None]
    if not valid:
        raise CompileError(f"it takes no input of this model: {_typical_message(outcomes[-1])}")
    plans = general_plans(op, inputs, card)
    # With fixed sizes, that plan is recorded for one answer of the GPU.
    is_fixed = all(isinstance(dim, int) for dim in description.dims_of(inputs))
    if not plans or len(valid) > 1 or valid[0].trace.unusual or (is_fixed and not plans[0].never_waits):
        plans += [each.plan for each in reversed(valid)]
    described_operands(trace := GeneralTrace(False), inputs)
    return Complete(plans, Plan(trace.live_instructions(), (), {}), list(map(_refusal, outcomes)))


def _outcomes(op: Op, inputs: Descriptions, card: Card) -> Iterator[_Outcome]:
    """Those that leave the typical outcome of a comparison come before those that keep it."""
    counts = [0, 0]

    def follow(answers: list[bool]) -> Iterator[_Outcome]:
        outcome = _outcome(op, inputs, card, answers)
        counts[0] += 1
        counts[1] += outcome.error is None
        if counts[0] > _MOST_OUTCOMES or counts[1] > _MOST_VALID_OUTCOMES:
            raise NeedsPython("its launches branch in too many ways on sizes that vary")
        given = outcome.trace.answers
        for place in range(len(answers), len(given)):
            yield from follow([*given[:place], not given[place]])
        yield outcome

    try:
        yield from follow([])
    except RecursionError:
        raise NeedsPython("its launches branch in too many ways on sizes that vary") from None


def _outcome(op: Op, inputs: Descriptions, card: Card, answers: Sequence[bool]) -> _Outcome:
    trace, error = _Path(answers), None
    recorder = Recorder(trace, card)
    with expression_pool():
        operands = described_operands(trace, inputs)
        trace.accounted.update(range(len(trace.instructions)))
        try:
            prepared(op, operands)(recorder, Chooser(card, {}, general=True, rare=True))
        except NeedsPython:
            raise
        except InvalidInput as raised:
            error = raised
    if trace.pins_a_value():
        raise NeedsPython("it needs a plan for each value of an input")
    return _Outcome(trace, recorder.plan(), error)


def _typical_message(outcome: _Outcome) -> str:
    return _SHOWN.sub(lambda found: "n" if found[1] else "", str(outcome.error))


def _refusal(outcome: _Outcome) -> Refusal:
    trace, text = outcome.trace, str(outcome.error or "")
    shown = tuple(int(found[1]) for found in _SHOWN.finditer(text) if found[1])
    trace.instructions.append(Instruction(Code.REFUSE, 0, shown))
    instructions = trace.live_instructions({*trace.unusual, len(trace.instructions) - 1})
    message = _SHOWN.sub(lambda found: HOLE if found[1] else "", text)
    if any(each.code is Code.MAIL for each in instructions):  # Only the kernels can tell.
        return Refusal(Plan(trace.live_instructions(), outcome.plan.kernels, outcome.plan.output_dtypes), message)
    return Refusal(Plan(instructions, (), {}), message)
