"""Times a schedule's candidates beside each other, and keeps the winner on disk, by program and card."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ort_ops.cuda import cache
from ort_ops.cuda.launch import StreamRun
from ort_ops.cuda.store import Loaded
from ort_ops.dtypes import DType
from ort_ops.indexmap.sizes import Routine
from ort_ops.ops import Op
from ort_ops.plan.program import Mail, Plan
from ort_ops.plan.recording import record
from ort_ops.plan.signature import ALIGNED_ADDRESS
from ort_ops.schedule.card import Card
from ort_ops.schedule.choices import Choices

_FEWEST_WAVES = 4  # Blocks a multiprocessor. With fewer, a kernel takes as long as its launch, whatever its schedule.
_ROUNDS, _RUNS_A_ROUND = 5, 8
_CLEAR_WIN = 0.97  # Anything closer is noise, and the default stays.

_Plan = TypeVar("_Plan")


class Contest(NamedTuple, Generic[_Plan]):
    """Plans that fit one call, each with the choices that it was recorded with. The first is the one to beat."""

    key: str
    choices: Sequence[Choices]
    plans: Sequence[_Plan]


def enter(op: Op, words: Sequence[int], card: Card, with_rivals: bool) -> Contest[Plan]:
    """The winner of an earlier contest, or else the default plan. Each of its rivals differs in one choice."""
    default, tape = record(op, words, card), _Tape()
    default.replay(words, tape, default.kernels)
    blocks = tape.blocks
    # The default's kernels tell the program and the kind of its sizes, and the blocks their scale.
    key = hashlib.sha256(repr((default.kernels, default.candidates, card, blocks.bit_length())).encode()).hexdigest()
    if stored := cache.read(f"{key}.choice"):
        winner = json.loads(stored)
        return Contest(key, [winner], [record(op, words, card, choices=winner) if winner else default])
    rivals = [{point: each} for point, candidates in default.candidates.items() for each in candidates[1:]]
    if not (with_rivals and default.never_waits and blocks >= _FEWEST_WAVES * card.multiprocessors):
        rivals = []
    return Contest(key, [{}, *rivals], [default, *(record(op, words, card, choices=each) for each in rivals)])


def decide(contest: Contest[Loaded], words: Sequence[int], run: StreamRun) -> Loaded:
    """Times the plans on a real call's memory. They all write the same outputs, and change no input."""
    tapes = [_Tape(run) for _ in contest.plans]
    seconds = [math.inf] * len(tapes)
    fits = [each.plan.replay(words, tape, each.functions) for each, tape in zip(contest.plans, tapes, strict=True)]
    for _ in range(_ROUNDS):
        for number, tape in enumerate(tapes):
            if fits[number]:
                seconds[number] = min(seconds[number], _seconds(run, tape.launches))
    seconds[0] *= _CLEAR_WIN
    winner = seconds.index(min(seconds))
    cache.write(f"{contest.key}.choice", json.dumps(contest.choices[winner]).encode())
    return contest.plans[winner]


def _seconds(run: StreamRun, launches: list[Any]) -> float:
    run.gpu.synchronise(run.stream)
    start = time.perf_counter()
    for launch in launches * _RUNS_A_ROUND:
        (run.call if isinstance(launch[0], Routine) else run.launch)(*launch)
    run.gpu.synchronise(run.stream)
    return time.perf_counter() - start


class _Tape:
    """A `Machine` that notes launches, and makes none. Its memory is that of `run`, or else imaginary."""

    def __init__(self, run: StreamRun | None = None) -> None:
        self._run = run
        self.launches: list[Any] = []
        self.blocks = 0

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        return self._run.output(position, dtype, shape) if self._run else ALIGNED_ADDRESS

    def scratch(self, size_bytes: int) -> int:
        return self._run.scratch(size_bytes) if self._run else ALIGNED_ADDRESS

    def mailbox(self) -> int:
        return ALIGNED_ADDRESS

    def launch(self, function: Any, blocks: int, threads: int, shared_bytes: int, words: Sequence[int]) -> None:
        self.blocks += blocks
        self.launches.append((function, blocks, threads, shared_bytes, words))

    def call(self, routine: Routine, words: Sequence[int]) -> None:
        self.launches.append((routine, words))

    def wait(self) -> Mail:
        return 0, 0
