"""The turn-taking method, on a clock that the test moves."""

from collections import Counter
from functools import partial
from itertools import pairwise, permutations

import pytest

from ort_ops.cli.bench import timing


def timed(rounds, budget_s):
    order, now = [], [0.0]

    def runner(name, cost_s):
        def run():
            cold = order[-2:] != [name, name]
            now[0] += cost_s * (100 if cold else 1)
            order.append(name)

        return run

    runs = {"a": runner("a", 0.002), "b": runner("b", 0.001)}
    return *timing.take_turns(runs, rounds, budget_s, lambda done, total: None, lambda: now[0]), "".join(order)


def test_sessions_take_turns_and_cold_runs_are_dropped():
    samples, rounds, order = timed(rounds=4, budget_s=60)

    assert samples == {"a": pytest.approx([2] * 32), "b": pytest.approx([1] * 32)}
    assert (rounds, order) == (4, ("a" * 10 + "b" * 10) * 4)


def test_each_of_three_sessions_follows_both_others_equally_often():
    order = []
    timing.take_turns({name: partial(order.append, name) for name in "abc"}, 5, 60, lambda done, total: None)

    turns = order[:: timing.RUNS_A_TURN][:13]
    assert Counter(pairwise(turns)) == dict.fromkeys(permutations("abc", 2), 2)


def test_a_spent_budget_ends_after_three_rounds():
    assert timed(rounds=20, budget_s=0)[1] == 3


def test_the_99th_percentile_is_a_run_that_happened():
    figures = timing.summarise({"a": [*range(1, 200), 10_000], "b": [1, 1, 1, 9]})

    assert figures["p99_ms"] == {"a": 199, "b": 9}
    assert (figures["median_ms"]["b"], figures["mean_ms"]["b"]) == (1, 3)
