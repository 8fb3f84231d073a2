"""Running sums, positions of extremes and integer reductions, beside NumPy."""

import numpy as np
import pytest

from ort_ops.plan.general import general_plans
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.soak import general
from tests.support.kernels import Region, assert_same_bits, on_kernels, random_bits, run_kernels, schedules, words_of


def whole_numbers(shape, dtype):
    """Their sums are exact in any order. Those of the integers wrap."""
    if np.dtype(dtype).kind in "iu":
        return random_bits(shape, dtype)
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def running_sums(x, axis, exclusive, reverse):
    x = np.flip(x, axis) if reverse else x
    sums = np.cumsum(x, axis, "float64" if x.dtype.kind == "f" else x.dtype)
    sums = (sums - x if exclusive else sums).astype(x.dtype)
    return np.flip(sums, axis) if reverse else sums


@on_kernels
@pytest.mark.parametrize(
    ("shapes", "axis", "dtype", "exclusive", "reverse", "launches"),
    [
        ([(3, 2), (70, 6), (5, 514)], -1, "int64", 0, 0, 1),
        ([(3, 5), (300, 3), (2, 1031)], 1, "int32", 1, 1, 1),
        ([(9, 8), (3, 2056)], 1, "float16", 1, 0, 1),
        ([(4100,), (20004,)], 0, "float32", 0, 1, 2),
        ([(2, 9001)], 1, "uint64", 1, 0, 2),
        ([(2, 7, 8), (3, 50, 44)], 1, "float32", 1, 1, 1),
        ([(2, 3001, 3), (2, 1100, 11)], -2, "int32", 0, 0, 2),
        ([(1300, 6)], 0, "float64", 1, 1, 2),
    ],
)
def test_running_sums(machine, shapes, axis, dtype, exclusive, reverse, launches):
    for shape in shapes:
        r, x = Region(), whole_numbers(shape, dtype)
        op, *inputs = r.build(r.CumSum(x, [axis], exclusive=exclusive, reverse=reverse))
        assert schedules(op, *inputs) == ["scan"]
        assert len(record(op, words_of(op, inputs), H100).kernels) == launches
        assert_same_bits(run_kernels(machine, op, inputs), [running_sums(x, axis, exclusive, reverse)])


@on_kernels
def test_a_running_sum_keeps_infinities_and_signs_in_their_places(machine):
    r, x = Region(), np.array([[-0.0, -0.0, 1, np.inf, 1], [1, -np.inf, 2, 3, 4]], np.float32)
    op, *inputs = r.build(r.CumSum(x, [1]), r.CumSum(x, [1], exclusive=1), r.CumSum(x[:0], [1]))
    inclusive = np.array([[-0.0, -0.0, 1, np.inf, np.inf], [1, *[-np.inf] * 4]], np.float32)
    exclusive = np.array([[0, 0, 0, 1, np.inf], [0, 1, *[-np.inf] * 3]], np.float32)
    assert_same_bits(run_kernels(machine, op, inputs), [inclusive, exclusive, x[:0]])
    assert_same_bits(run_numpy(op, inputs), [inclusive, exclusive, x[:0]])


@on_kernels
def test_a_running_sum_between_other_steps(machine):
    r, x = Region(), whole_numbers((6, 40), "float32")
    sums = r.CumSum(r.Sub(r.ReduceMax(x, [-1]), x), [1])
    twice = r.CumSum(r.Transpose(sums), [1])
    op, *inputs = r.build(r.Neg(twice), sums, r.ReduceSum(twice, [-1]), sums)
    first = np.cumsum(x.max(-1, keepdims=True) - x, 1)
    second = np.cumsum(first.T, 1)
    assert_same_bits(run_kernels(machine, op, inputs), [-second, first, second.sum(-1, keepdims=True), first])


@on_kernels
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "kernels"),
    [
        ((9, 37), 1, "float32", ["rows"]),
        ((9, 1000), -1, "float64", ["rows"]),
        ((9, 64), 1, "int64", ["rows"]),
        ((2, 20000), 1, "float16", ["rows", "vectors"]),
        ((3, 70, 64), 1, "uint8", ["columns", "rows", "vectors"]),
    ],
)
def test_the_position_of_an_extreme(machine, shape, axis, dtype, kernels):
    r, x = Region(), whole_numbers(shape, "float32").astype("int64").astype(dtype)
    op, *inputs = r.build(r.ArgMax(x, axis=axis, keepdims=0), r.ArgMin(x, axis=axis, keepdims=0, select_last_index=1))
    assert sorted(set(schedules(op, *inputs))) == kernels
    last = shape[axis] - 1 - np.flip(x, axis).argmin(axis)
    assert_same_bits(run_kernels(machine, op, inputs), [x.argmax(axis), last])


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_position_of_an_extreme_among_special_values(machine, dtype):
    nan, inf = np.nan, np.inf
    r, x = (
        Region(),
        np.array([[nan, 1, 2], [1, nan, 2], [1, -nan, 1], [-inf] * 3, [-0.0, 0, -0.0], [-2, inf, -1]], dtype),
    )
    op, *inputs = r.build(r.ArgMax(x, axis=1, keepdims=0), r.ArgMin(x, axis=1, keepdims=0, select_last_index=1))
    expected = [np.array([0, 2, 0, 0, 0, 1]), np.array([0, 0, 2, 2, 2, 0])]
    assert_same_bits(run_kernels(machine, op, inputs), expected)


@on_kernels
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_reductions_saturate(machine, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    r, x = Region(), np.array([[high, high, 3], [low, low, 1], [-7, 1, -1], [low, low, low], [high] * 3], dtype)
    names = ["ReduceSum", "ReduceProd", "ReduceMin", "ReduceMax"]
    op, *inputs = r.build(
        *(getattr(r, name)(x, [1], keepdims=0) for name in names), r.ReduceMean(x[2:], [1], keepdims=0)
    )
    expected = [[high, low, -7, low, high], [high, high, 7, low, high], x.min(1), x.max(1), [-2, low, high]]
    assert_same_bits(run_kernels(machine, op, inputs), [np.array(each, dtype) for each in expected])


@on_kernels
@pytest.mark.parametrize(("shape", "axis"), [((2, 20001), 1), ((300, 40), 0)])
def test_integer_reductions_through_memory(machine, shape, axis):
    r, x = Region(), -np.abs(whole_numbers(shape, "float32").astype("int64")) - 2**33
    signs = np.where(x % 2, -1, 1).astype("int32")
    op, *inputs = r.build(
        r.ReduceMax(x, [axis]), r.ReduceSum(x, [axis]), r.ReduceProd(signs, [axis]), r.ReduceMin(x < 0, [axis])
    )
    expected = [x.max(axis), x.sum(axis), signs.prod(axis, "int32"), (x < 0).all(axis)]
    assert_same_bits(run_kernels(machine, op, inputs), [np.expand_dims(each, axis) for each in expected])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"), [((2**24 + 4,), 0), ((300, 70001), 1), ((500_000, 32), 0), ((4, 999, 4099), 1)]
)
def test_large_running_sums_and_positions(shape, axis):
    r, x = Region(), whole_numbers(shape, "int32")
    op, *inputs = r.build(r.CumSum(x, [axis], reverse=1), r.ArgMax(x, axis=axis))
    assert_same_bits(run_kernels("cuda", op, inputs), [running_sums(x, axis, 0, 1), x.argmax(axis, keepdims=True)])


@on_kernels
@pytest.mark.parametrize(
    ("axis", "shapes"), [(1, [(2, 9004), (3, 5), (2, 0), (0, 4)]), (0, [(1100, 4), (7, 1), (0, 3)])]
)
def test_the_general_plans_of_a_running_sum_fit_any_length(machine, axis, shapes):
    calls = []
    for shape in shapes:
        op, *inputs = (r := Region()).build(r.CumSum(whole_numbers(shape, "int32"), [axis]))
        calls.append(inputs)
    general.check_calls(op, calls, general_plans(op, general.described(op, calls, proven=False), H100), machine)
