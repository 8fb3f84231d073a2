"""Reductions, in registers and through memory."""

import numpy as np
import pytest

from ort_ops.cuda import store
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule import tuning
from tests.support.kernels import Region, on_kernels, run_kernels, schedules, sources


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def assert_close_to_twin(machine, op, *inputs):
    for got, wanted in zip(run_kernels(machine, op, inputs), run_numpy(op, inputs), strict=True):
        # The sums run in another order.
        tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def masked_softmax(length, dtype="float32"):
    r = Region()
    scores = r.Where(normal(5, 1, length) < 1, normal(5, 3, length, dtype=dtype), np.dtype(dtype).type(-1e4))
    return r.build(r.Softmax(scores))


@on_kernels
@pytest.mark.parametrize(
    ("length", "dtype"), [(7, "float32"), (64, "float16"), (100, "float16"), (768, "float32"), (4099, "float32")]
)
def test_softmax_with_its_mask_is_one_kernel(machine, length, dtype):
    built = masked_softmax(length, dtype)
    assert schedules(*built) == ["rows"]
    assert_close_to_twin(machine, *built)


@on_kernels
@pytest.mark.parametrize(
    ("length", "dtype", "items"),
    [
        (7, "float32", 7),
        (49, "float32", 13),
        (257, "float16", 9),
        (4099, "float16", 17),
        (300, "float16", 3),
        (3072, "float16", 3),
    ],
)
def test_large_tensors_get_a_closer_fit(machine, monkeypatch, length, dtype, items):
    monkeypatch.setattr(tuning, "WORTH_A_CLOSER_FIT", 0)
    store.shared.cache_clear()
    built = masked_softmax(length, dtype)
    assert [f"Rows<{items}," in source for source in sources(*built).values()] == [True]
    assert_close_to_twin(machine, *built)


def test_row_lengths_share_two_kernels():
    assert len({source for length in range(2, 600, 7) for source in sources(*masked_softmax(length)).values()}) == 2


@on_kernels
def test_residual_norm_and_row_statistic_come_from_one_pass(machine):
    r = Region()
    residual = r.Add(normal(2, 9, 200), normal(9, 200))
    built = r.build(residual, r.LayerNormalization(residual, normal(200), normal(200)), r.ReduceMin(residual, [-1]))
    assert schedules(*built) == ["rows"]
    assert_close_to_twin(machine, *built)


@on_kernels
@pytest.mark.parametrize("length", [20000, 20001, 24576])
def test_rows_too_long_for_registers(machine, length):
    r = Region()
    built = r.build(r.LogSoftmax(normal(2, length)))
    assert schedules(*built) == ["rows"] * 4 + ["vectors"]
    assert_close_to_twin(machine, *built)


def test_many_long_rows_are_not_cut_into_pieces():
    r = Region()
    assert schedules(*r.build(r.ReduceSum(np.broadcast_to(np.float32(0), (4096, 20000)), [-1]))) == ["rows", "vectors"]


@on_kernels
@pytest.mark.parametrize("step", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize(
    ("shape", "dtype", "kernels"),
    [
        ((3, 7, 24), "float32", ["columns", "vectors"]),
        ((2, 203, 16), "float16", ["columns", "rows", "vectors"]),
        ((1, 1030, 9), "float32", ["columns", "rows", "vectors"]),
        ((1, 50, 3), "float32", ["columns", "vectors"]),
        ((2, 50, 3), "float32", ["rows"]),
    ],
)
def test_a_reduction_across_memory(machine, step, shape, dtype, kernels):
    r = Region()
    scaled = r.Mul(normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype))
    built = r.build(getattr(r, step)(r.Transpose(scaled, perm=(0, 2, 1)), [-1]))
    assert schedules(*built) == kernels
    assert_close_to_twin(machine, *built)


@on_kernels
@pytest.mark.parametrize("channels", [5, 70])
def test_a_norm_across_memory(machine, channels):
    r = Region()
    norm = r.LayerNormalization(r.Transpose(normal(2, channels, 3, 4), perm=(0, 2, 3, 1)), normal(channels))
    built = r.build(r.Transpose(norm, perm=(0, 3, 1, 2)))
    assert schedules(*built).count("columns") == 2
    assert_close_to_twin(machine, *built)


@on_kernels
def test_a_reduction_that_is_not_read_as_rows(machine):
    r, x = Region(), normal(12, 12)
    norm = r.RMSNormalization(x, normal(12))
    assert_close_to_twin(machine, *r.build(r.Transpose(norm), r.Concat(r.Softmax(x), x, axis=1)))


@on_kernels
def test_nan_and_infinity_reach_their_own_rows_only(machine):
    r, x = Region(), normal(4, 40)
    x[0, 3], x[1, 39], x[2] = np.nan, -np.inf, -np.inf
    assert_close_to_twin(machine, *r.build(r.Softmax(x), r.ReduceMax(x, [1], keepdims=0)))
