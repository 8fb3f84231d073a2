"""Times a schedule's candidates beside each other, and keeps the winner on disk, by program and card."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ort_ops.ops import Op
from ort_ops.plan.program import Plan
from ort_ops.plan.recording import record
from ort_ops.schedule.card import Card

_Plan = TypeVar("_Plan")


class Contest(NamedTuple, Generic[_Plan]):
    """Plans that fit one call, each with the choices that it was recorded with. The first is the one to beat."""

    key: str
    choices: Sequence[dict[str, Any]]
    plans: Sequence[_Plan]


def contest(op: Op, words: Sequence[int], card: Card, to_tune: bool) -> Contest[Plan]:
    return Contest("", [{}], [record(op, words, card)])
