import numpy as np
import pytest

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.ops import OneHot
from tests.support.kernels import assert_matches_twin, on_kernels, random_bits, run_kernels, sources


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "depth", "axis", "schedule"),
    [
        ("float32", (3, 700), 21, -1, "one_hot_stretch"),
        ("float32", (), 5, 0, "one_hot_stretch"),
        ("float32", (3,), 10007, -1, "one_hot_stretch"),
        ("uint8", (40001,), 1, -1, "one_hot_stretch"),
        ("int64", (30, 7), 33, 1, "one_hot_stretch"),
        ("float16", (2, 4096), 11, 1, "one_hot_classes"),
        ("float32", (1501,), 16, 0, "one_hot_classes"),
        ("uint8", (2, 8195), 3, 1, "one_hot_classes"),
        ("int64", (16700,), 9, 0, "one_hot_classes"),
        ("int64", (513,), 1, 0, "one_hot_classes"),
    ],
)
def test_schedules(machine, dtype, shape, depth, axis, schedule):
    x = np.random.default_rng(0).integers(-depth - 2, depth + 2, shape)
    op = OneHot(depth, dtypes.ONNX_CODE[np.dtype(dtype)], axis, allow_out_of_range=True, wrap_negative=True)
    inputs = (np.asarray(x), None, random_bits((2,), dtype))
    assert [f"{schedule}<ITEMS>(block" in source for source in sources(op, *inputs).values()] == [True]
    assert_matches_twin(machine, op, *inputs)


@on_kernels
def test_misaligned_output(machine):
    assert_matches_twin(machine, OneHot(7), np.arange(100, dtype=np.int32) % 7, skew=1)


@on_kernels
@pytest.mark.parametrize(("bad", "cause"), [(-1, "index -1 is negative"), (2**32, "4294967296 is not below depth 3")])
def test_a_bad_index_is_found_and_a_good_call_follows(machine, bad, cause):
    x = np.zeros(3000, np.int64)
    assert_matches_twin(machine, OneHot(3), x)
    with pytest.raises(InvalidInput, match=cause):
        run_kernels(machine, OneHot(3), [np.where(np.arange(3000) == 2999, bad, x)])
    assert_matches_twin(machine, OneHot(3), x + 2)
