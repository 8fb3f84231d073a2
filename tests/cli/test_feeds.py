"""Inputs, read and generated."""

import numpy as np
import onnx
import pytest

from ort_ops.cli import feeds
from ort_ops.dtypes import BFLOAT16
from ort_ops.errors import FileError, InvalidInput

MODEL = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["" : 18]>
g (int64[batch, length] ids, bfloat16[batch, ?, 3] x, bool flag, float[1] bias) => (bool y) <float[1] bias = {1}> {
    y = Not (flag)
}""")


def generated(dims=(), shapes=(), ranges=(), seed=0):
    return feeds.generate(MODEL, feeds.Recipe.parse(dims, shapes, ranges, seed))


def test_dynamic_axes_take_the_given_sizes():
    assert feeds.describe(generated(["length=7"], ["x=2,5,3"])) == {
        "ids": "int64[2, 7]",
        "x": "bfloat16[2, 5, 3]",
        "flag": "bool[]",
    }


def test_values_follow_the_range_and_the_seed():
    first, again, other = (generated(["batch=50"], ranges=["ids=5:7"], seed=seed)["ids"] for seed in (1, 1, 2))

    assert set(first.flat) == {5, 6, 7}
    assert first.tolist() == again.tolist() != other.tolist()


def test_no_row_of_a_mask_starts_hidden():
    ids = generated(["batch=50"])["ids"]

    assert ids[:, 0].all() and not ids.all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dims": ["bach=2"]}, "no dynamic axis 'bach'. It has 'batch', 'length'"),
        ({"dims": ["batch=-1"]}, "NAME=SIZE"),
        ({"dims": ["batch=99999999999"]}, "too large"),
        ({"shapes": ["z=1"]}, "no input 'z'"),
        ({"shapes": ["x=1,2,4"]}, "does not fit"),
        ({"shapes": ["x=1x2"]}, "INPUT=SIZE"),
        ({"ranges": ["ids=3:1"]}, "LOW:HIGH"),
        ({"ranges": ["ids=0:inf"]}, "LOW:HIGH"),
        ({"ranges": ["ids=0.2:0.3"]}, "no 64-bit integer"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InvalidInput, match=words):
        generated(**options)


def test_a_file_gives_back_bfloat16_and_may_hold_more(tmp_path):
    arrays = generated()
    np.savez(tmp_path / "x.npz", **arrays, out0=np.ones(1))

    read = feeds.read(MODEL, tmp_path / "x.npz")

    assert list(read) == ["ids", "x", "flag"]
    assert (read["x"].dtype, read["x"].tobytes()) == (BFLOAT16, arrays["x"].tobytes())


@pytest.mark.parametrize(
    ("ids", "error", "words"),
    [
        (np.ones((1, 1), np.int32), InvalidInput, "is int64, but its array is int32"),
        (np.ones(1, np.int64), InvalidInput, "does not fit"),
        (np.array([{}]), FileError, "not a sound .npz"),  # Reading it would need pickle.
    ],
)
def test_a_wrong_array_is_named(tmp_path, ids, error, words):
    np.savez(tmp_path / "x.npz", **{**generated(), "ids": ids})

    with pytest.raises(error, match=words):
        feeds.read(MODEL, tmp_path / "x.npz")
