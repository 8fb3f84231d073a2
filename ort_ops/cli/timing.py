"""Times sessions against each other. They take turns, so that drift in clocks and load falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

RUNS_A_TURN = 10
WARM_UP_RUNS = 2  # A turn's first runs find the caches filled by another session.
MIN_ROUNDS = 3


def take_turns(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    budget_s: float,
    progress: Callable[[int, int], None],
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[dict[str, float], int]:
    """The median milliseconds of each of `runs`, and the rounds done: fewer than asked if the budget ran out."""
    samples_ms: dict[str, list[float]] = {name: [] for name in runs}
    deadline = clock() + budget_s
    done = 0
    while done < rounds and (done < MIN_ROUNDS or clock() < deadline):
        for name, run in runs.items():
            for count in range(RUNS_A_TURN):
                start = clock()
                run()
                if count >= WARM_UP_RUNS:
                    samples_ms[name].append((clock() - start) * 1e3)
        done += 1
        progress(done, rounds)
    return {name: statistics.median(samples) for name, samples in samples_ms.items()}, done
