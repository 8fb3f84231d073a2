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


def decoder(total, new="sequence_length"):
    shapes = {
        "input_ids": (7, ["batch", new]),
        "past_key_values.0.key": (1, ["batch", 2, "past_sequence_length", 8]),
        "attention_mask": (7, ["batch", total]),
        "position_ids": (7, ["batch", new]),
        "use_cache_branch": (9, [1]),
    }
    inputs = [onnx.helper.make_tensor_value_info(name, *described) for name, described in shapes.items()]
    return onnx.helper.make_model(onnx.helper.make_graph([], "decoder", inputs, []))


@pytest.mark.parametrize(
    ("model", "dims", "past", "new"),
    [
        (decoder("past_sequence_length + sequence_length"), [], 4, 4),
        (decoder("past_sequence_length + 1"), [], 4, 1),
        (decoder("past_sequence_length + 1", new=1), ["past_sequence_length=9"], 9, 1),
        (decoder("past_sequence_length + 1"), ["past_sequence_length=0", "sequence_length=6"], 0, 6),
        (decoder("total_sequence_length"), ["sequence_length=2"], 4, 2),
        (decoder(None), [], 4, 4),
    ],
)
def test_a_decoders_mask_and_positions_fit_its_cache(model, dims, past, new):
    arrays = feeds.generate(model, feeds.Recipe.parse(dims, ()))

    assert (arrays["input_ids"].shape, arrays["past_key_values.0.key"].shape) == ((4, new), (4, 2, past, 8))
    assert arrays["attention_mask"].tolist() == [[1] * (past + new)] * 4
    assert arrays["position_ids"].tolist() == [list(range(past, past + new))] * 4
    assert arrays["use_cache_branch"].tolist() == [past > 0]


def test_every_assorted_set_fits_a_decoder():
    for arrays in feeds.assorted(decoder("total_sequence_length")):
        past, new = arrays["past_key_values.0.key"].shape[2], arrays["input_ids"].shape[1]
        assert arrays["attention_mask"].shape[1] == past + new


def test_an_axis_that_is_named_by_a_formula_follows_its_terms():
    value = onnx.helper.make_tensor_value_info("x", 1, ["2*a + b + 1", "a", "num-boxes", "a + a"])
    model = onnx.helper.make_model(onnx.helper.make_graph([], "formula", [value], []))

    assert feeds.generate(model, feeds.Recipe.parse(["a=3", "b=5", "a + a=1"], ()))["x"].shape == (12, 3, 4, 1)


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
