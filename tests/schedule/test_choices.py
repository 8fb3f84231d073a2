"""Choice points: what a plan lists, and that every candidate is right."""

import json

import numpy as np
import pytest

from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.soak import schedules
from tests.support.kernels import Region, assert_same_bits, on_kernels, run_plans, words_of


def softmax(length):
    r = Region()
    op, *inputs = r.build(r.Softmax(np.zeros((3, length), np.float32)))
    return op, words_of(op, inputs)


def launches(plan, words):
    """The blocks and the arguments of each."""

    class Machine:
        output = scratch = staticmethod(lambda *_: 1 << 20)
        launch = staticmethod(lambda _, blocks, threads, shared_bytes, arguments: found.append((blocks, arguments)))

    found = []
    assert plan.replay(words, Machine, plan.kernels)
    return found


@on_kernels
def test_every_candidate_is_right(machine):
    """The emulator takes each candidate once, since it compiles slowly."""
    tried = set()
    for op, *inputs in schedules.calls():
        words = words_of(op, inputs)
        default = record(op, words, H100)
        for key, (_, *others) in default.candidates.items():
            for other in others:
                if machine == "cuda" or (key.rpartition(".")[0], other) not in tried:
                    tried.add((key.rpartition(".")[0], other))
                    plan = record(op, words, H100, choices=json.loads(json.dumps({key: other})))
                    assert (plan.kernels, plan.instructions) != (default.kernels, default.instructions), key
                    assert_same_bits(run_plans(machine, op, [plan], inputs)[1], run_numpy(op, inputs))
    assert {name for name, _ in tried} == {
        *("vectors.items", "transpose", "tiles.side", "rows.items", "rows.piece", "columns.items", "columns.threads"),
        *("bands", "bands.items", "bands.room", "copy", "spliced.items", "periodic.steps", "one_hot", "compact.items"),
        *("scan.items", "convolution.tile", "depthwise.side"),
    }


def test_a_plan_lists_its_candidates_with_the_default_first():
    plan = record(*softmax(512), H100)
    assert plan.candidates == {"rows.items.0": (4, 8, 2)}
    assert record(*softmax(512), H100, choices={"rows.items.0": 4}).kernels == plan.kernels


@pytest.mark.parametrize("choices", [{"rows.items.0": 2}, {"rows.items.0": "many"}, {"no such key": 1}])
def test_a_choice_that_is_no_candidate_at_these_sizes_is_ignored(choices):
    assert record(*softmax(4096), H100, choices=choices).kernels == record(*softmax(4096), H100).kernels


def test_fewer_items_fit_only_the_rows_that_they_hold():
    plan = record(*softmax(512), H100, choices={"rows.items.0": 2})
    assert launches(plan, softmax(2048)[1])
    with pytest.raises(AssertionError):
        launches(plan, softmax(2052)[1])


def test_a_smaller_card_is_filled_by_fewer_rows():
    r = Region()
    op, *inputs = r.build(r.ReduceSum(np.broadcast_to(np.float32(0), (1000, 20000)), [-1]))
    counts = [len(record(op, words_of(op, inputs), H100._replace(multiprocessors=n)).kernels) for n in (132, 40)]
    assert counts == [3, 2]
