"""Timing by the host's clock."""

import statistics
import time
from collections.abc import Callable, Mapping

from tools.benchmark.harness.sessions import settle

Call = Callable[[], object]

RUNS_A_TURN = 10
DROPPED_A_TURN = 2


def elapsed_us(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def take_turns(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """The median microseconds of each call. Taking turns spreads any drift of the machine over all of them."""
    settle(*calls.values())
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name] += [elapsed_us(call) for _ in range(RUNS_A_TURN)][DROPPED_A_TURN:]
    return {name: statistics.median(values) for name, values in times.items()}
