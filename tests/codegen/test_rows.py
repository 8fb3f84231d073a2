"""Reductions, in registers and through memory."""

import numpy as np
import pytest

from ort_ops.runtime.execute import run_numpy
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
def test_rows_too_long_for_registers(machine):
    r = Region()
    built = r.build(r.LogSoftmax(normal(2, 20000)))
    assert schedules(*built) == ["rows", "rows", "gather"]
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
