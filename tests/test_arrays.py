"""The array functions, on NumPy and CuPy arrays."""

import ml_dtypes
import numpy as np
import pytest

import ort_ops
from ort_ops.cuda.cupy_arrays import cupy
from tests.support import models
from tests.support.kernels import random_bits, to_cupy, to_numpy

VECTORS = models.cases("paddle-vectors.jsonl")


def call(device, function, x, *arguments, **keywords):
    result = function(to_cupy(x) if device == "cuda" else x, *arguments, **keywords)
    outputs = result if isinstance(result, list | tuple) else [result]
    assert all(isinstance(each, cupy().ndarray if device == "cuda" else np.ndarray) for each in outputs)
    assert all(each.flags.c_contiguous for each in outputs)
    return [to_numpy(each) if device == "cuda" else each for each in outputs]


@pytest.mark.parametrize("op", ["one_hot", "where_index", "cast", "tile", "split"])
def test_paddles_results_and_refusals(device, op):
    for vector in (vector for vector in VECTORS if vector["op"] == op):
        x, arguments = models.tensor(vector["x"]), dict(vector["args"])
        if op == "split":
            arguments["num_or_sections"] = arguments.pop("num" if "num" in arguments else "sections")
        if "error" in vector:
            with pytest.raises(ValueError, match=f"^{op.title().replace('_', '')}: "):
                call(device, getattr(ort_ops, op), x, **arguments)
        else:
            expected = [models.tensor(each) for each in vector["expected"]]
            models.assert_same(call(device, getattr(ort_ops, op), x, **arguments), expected)


def test_sizes_may_be_tensors_or_lists_of_scalar_tensors(device):
    xp = cupy() if device == "cuda" else np
    x = np.array([[0, 1, 2]])
    for repeats in (xp.array([2, 1]), [xp.array(2), 1], [xp.array([2]), xp.array([1])]):
        models.assert_same(call(device, ort_ops.tile, x, repeats), [np.array([[0, 1, 2], [0, 1, 2]])])
    for sections in (xp.array([1, -1], np.int32), [xp.array(1), xp.array(2)]):
        models.assert_same(call(device, ort_ops.split, x, sections, xp.array(1)), [x[:, :1], x[:, 1:]])
    models.assert_same(
        call(device, ort_ops.one_hot, x[0], xp.array(3), ml_dtypes.bfloat16), [np.eye(3, dtype="bfloat16")]
    )


def test_strided_arrays(device):
    x = random_bits((24, 10), "int16")[::-2, 1:].T
    models.assert_same(call(device, ort_ops.split, x, 12, 1), np.split(x, 12, 1))
    models.assert_same(call(device, ort_ops.cast, x, "int64"), [x.astype(np.int64)])
    models.assert_same(call(device, ort_ops.where_index, x), [np.argwhere(x)])


def test_a_fixed_size_is_padded_or_cut_off(device):
    x = np.array([0, 5, 0, 7], np.int8)
    models.assert_same(call(device, ort_ops.where_index, x, size=3), [np.array([[1], [3], [-1]]), np.array(2)])
    models.assert_same(call(device, ort_ops.where_index, x, size=1, fill=9), [np.array([[1]]), np.array(2)])


def test_outputs_never_share_memory_with_the_input():
    x = np.arange(4.0)
    for output in (ort_ops.cast(x, "float64"), ort_ops.tile(x, [1]), *ort_ops.split(x, 2, 0)):
        assert output.flags.writeable
        assert not np.shares_memory(x, output)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (ort_ops.cast, ("complex64",), "dtype 'complex64' is not supported"),
        (ort_ops.cast, ("no such type",), "is not supported"),
        (ort_ops.tile, ([1.5],), "not an integer"),
        (ort_ops.tile, ([2**70],), "too large for int64"),
        (ort_ops.tile, ([2**40],), "too large to allocate"),
        (ort_ops.tile, ([2**40, 2**40],), "too large to allocate"),
        (ort_ops.tile, ([1] * 33,), "rank 33 is above the limit"),
        (ort_ops.split, (10**9, 0), "Use 1 to 4096"),
        (ort_ops.split, ([-1, -1], 0), "single -1"),
        (ort_ops.one_hot, (2**41,), "too large to allocate"),
    ],
)
def test_bad_arguments(device, function, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        call(device, function, np.arange(4), *arguments)


@pytest.mark.gpu
def test_the_current_stream_is_used():
    cp = cupy()
    with cp.cuda.Stream(non_blocking=True):
        x = cp.zeros(1 << 26, np.float32)
        for _ in range(20):
            x += 1
        assert bool((ort_ops.cast(x, "int32") == 20).all())
