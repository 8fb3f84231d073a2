"""Timing by the host's clock."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

from tools.benchmark.harness.sessions import settle

Call = Callable[[], object]

RUNS_A_TURN = 10
DROPPED_A_TURN = 2
SUSTAINED_S = 1.5


def elapsed_us(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def take_turns(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """The median microseconds of each call. Taking turns spreads any drift of the machine over all of them.

    Each round has another order, since heavy work can slow the turn after it by several per cent.
    """
    settle(*calls.values())
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        for name, call in random.Random(number).sample(list(calls.items()), len(calls)):
            times[name] += [elapsed_us(call) for _ in range(RUNS_A_TURN)][DROPPED_A_TURN:]
    return {name: statistics.median(values) for name, values in times.items()}


def sustained_us(call: Call) -> float:
    """The median of the later half of a long series. Heavy work is slower then than in a short turn."""
    times, end = [], time.perf_counter() + SUSTAINED_S
    while time.perf_counter() < end:
        times.append(elapsed_us(call))
    return statistics.median(times[len(times) // 2 :])
