"""Times sessions against each other. They take turns, so that drift in clocks and load falls on all alike."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx

from ort_ops.cli import feeds, input_sizes
from ort_ops.errors import InvalidInput

RUNS_A_TURN = 10
WARM_UP_RUNS = 2  # A turn's first runs find the caches filled by another session.
MIN_ROUNDS = 3

Samples = dict[str, list[float]]  # milliseconds, by session


def elapsed_ms(run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    run()
    return (clock() - start) * 1e3


def take_turns(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    budget_s: float,
    progress: Callable[[int, int], None],
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[Samples, int]:
    """The times of each of `runs`, and the rounds done: fewer than asked if the budget ran out.

    Every other round reverses all but the first turn, since heavy work can slow the turn after it by several per cent.
    Of three sessions, each then follows both others equally often.
    """
    first, *others = runs
    orders = itertools.cycle([[first, *others], [first, *reversed(others)]])
    samples: Samples = {name: [] for name in runs}
    deadline = clock() + budget_s
    done = 0
    while done < rounds and (done < MIN_ROUNDS or clock() < deadline):
        for name in next(orders):
            samples[name] += [elapsed_ms(runs[name], clock) for _ in range(RUNS_A_TURN)][WARM_UP_RUNS:]
        done += 1
        progress(done, rounds)
    return samples, done


def summarise(samples: Samples) -> dict[str, dict[str, float]]:
    figures: dict[str, Callable[[list[float]], np.floating]] = {
        "median_ms": np.median,
        "mean_ms": np.mean,
        "p99_ms": lambda times: np.percentile(times, 99, method="higher"),
    }
    return {key: {name: float(f(times)) for name, times in samples.items()} for key, f in figures.items()}


def varied(
    model: onnx.ModelProto, recipe: feeds.Recipe, options: Iterable[str], count: int
) -> tuple[feeds.Recipe, list[feeds.Recipe]]:
    """From the values of `--vary`: the usual inputs, by default the largest, and up to `count` of other sizes."""
    bounds = dict(map(_bounds, options))
    feeds.check_known("--vary", bounds, "dynamic axis", input_sizes.symbols(feeds.required_inputs(model)))
    usual = {name: high for name, (_, high) in bounds.items()} | dict(recipe.dims)
    random = np.random.default_rng(recipe.seed)
    draws = [random.integers(low, high, 4 * count, endpoint=True).tolist() for low, high in bounds.values()]
    others = (usual | dict(zip(bounds, sizes, strict=True)) for sizes in dict.fromkeys(zip(*draws, strict=True)))
    recipes = [dataclasses.replace(recipe, dims=dims) for dims in others if dims != usual]
    return dataclasses.replace(recipe, dims=usual), recipes[:count]


def _bounds(option: str) -> tuple[str, tuple[int, int]]:
    name, _, text = option.rpartition("=")
    low, _, high = text.partition(":")
    if not (name and low.isdecimal() and high.isdecimal() and int(low) < int(high) <= feeds.MAX_ELEMENTS):
        raise InvalidInput(f"--vary {option!r} is not NAME=LOW:HIGH. Write, say, --vary sequence_length=1:256.")
    return name, (int(low), int(high))
