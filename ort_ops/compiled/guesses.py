"""Specialised plans for the sizes that a stage is likely to meet, since a compiled model can make none as it runs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ort_ops.cuda import contests
from ort_ops.errors import CompileError, InvalidInput
from ort_ops.ops import Op
from ort_ops.plan import description, signature
from ort_ops.plan.description import Descriptions
from ort_ops.plan.general import call_at, usual_inputs
from ort_ops.plan.program import Mail, Plan
from ort_ops.plan.recording import record
from ort_ops.schedule.card import Card
from ort_ops.symbolic.dims import Symbol, symbols_in

# The likeliest first. A plan mostly holds for a wide range of sizes around the one that it was recorded for.
_BATCHES = (1, 32, 4)
_LENGTHS = (256, 1, 64, 1024, 515, 16, 4096, 128, 384, 192, 1536)
_MOST_FREE_SIZES = 3
_MOST_KERNELS, _MOST_PLANS = 24, 32  # Of one stage.


def likely_plans(op: Op, inputs: Descriptions, card: Card, tuned_on: Card | None = None) -> list[Plan]:
    """The first is for the typical sizes, which are the user's if any were given.

    They take the choices that won their contests on the card `tuned_on`.
    """
    is_fixed = all(isinstance(dim, int) for dim in description.dims_of(inputs))
    usual = usual_inputs(op, inputs, card) if op.specialises and (tuned_on or not is_fixed) else None
    plans: list[Plan] = []
    for words in _likely_calls(usual) if usual else ():
        if len(plans) == _MOST_PLANS or len({each for plan in plans for each in plan.kernels}) >= _MOST_KERNELS:
            break
        if not any(fits(plan, words) for plan in plans):
            with contextlib.suppress(InvalidInput, CompileError):  # Guessed sizes need not be valid together.
                winner = tuned_on and contests.enter(op, words, tuned_on, with_rivals=False).choices[0]
                plans.append(record(op, words, card, choices=winner))
    return plans


def fits(plan: Plan, words: Sequence[int]) -> bool:
    return plan.replay(words, _Imaginary(), plan.kernels)


def _likely_calls(inputs: Descriptions) -> Iterator[list[int]]:
    yield call_at(inputs, {})
    sizes = dict.fromkeys(each for dim in description.dims_of(inputs) for each in symbols_in(dim) if each.non_negative)
    leading = {symbol for each in inputs if each and len(each.shape) > 1 for symbol in symbols_in(each.shape[0])}
    inner = {symbol for each in inputs if each for dim in each.shape[1:] for symbol in symbols_in(dim)}
    # Where they are many, those that are typically equal move together.
    groups: dict[Any, list[Symbol]] = {}
    for symbol in sizes:
        groups.setdefault(symbol if len(sizes) <= _MOST_FREE_SIZES else symbol.guess, []).append(symbol)
    moving = list(groups.values())[:_MOST_FREE_SIZES]
    ladders = [_BATCHES if group[0] in leading - inner and group[0].guess <= 64 else _LENGTHS for group in moving]
    for places in sorted(itertools.product(*(range(len(ladder)) for ladder in ladders)), key=sum):
        chosen = zip(moving, ladders, places, strict=True)
        yield call_at(inputs, {symbol: ladder[place] for group, ladder, place in chosen for symbol in group})


class _Imaginary:
    """A `Machine` that does nothing."""

    def _address(self, *_: Any) -> Any:
        return signature.ALIGNED_ADDRESS

    output = scratch = mailbox = launch = call = _address

    def wait(self) -> Mail:
        return 0, 0
