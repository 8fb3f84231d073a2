"""The points at which a schedule has several candidates, all of them right, and what is taken at each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ort_ops.schedule.card import Card

Choices = Mapping[str, int | str]
Candidates = Mapping[str, tuple[int | str, ...]]

_Candidate = TypeVar("_Candidate", int, str)


class Chooser:
    """Takes each point's first candidate, unless `choices` names another of them.

    A choice that is no candidate is ignored, since it may have been made at other sizes. `general` says that the
    kernels are for any size, so that none is chosen to be shared with sizes to come. `rare` ones seldom run, and
    should compile quickly.
    """

    def __init__(self, card: Card, choices: Choices, general: bool = False, rare: bool = False) -> None:
        self.card, self.general, self.rare = card, general, rare
        self.candidates: dict[str, tuple[int | str, ...]] = {}
        self._choices = choices
        self._counts: Counter[str] = Counter()

    def pick(self, name: str, candidates: Iterable[_Candidate]) -> _Candidate:
        """A point's key is its name, and how many of that name came before it."""
        distinct = tuple(dict.fromkeys(candidates))
        key = f"{name}.{self._counts[name]}"
        self._counts[name] += 1
        if len(distinct) > 1:
            self.candidates[key] = distinct
        return next((each for each in distinct if each == self._choices.get(key)), distinct[0])
