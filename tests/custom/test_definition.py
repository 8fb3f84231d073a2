"""Defining an operator, calling it on arrays, and sending it to another process."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ort_ops
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.errors import InvalidInput
from tests.support import models, user_ops
from tests.support.user_ops import X


def like(x):
    return [(x.shape, x.dtype)]


@pytest.mark.parametrize(
    ("name", "arguments", "body", "message"),
    [
        ("Scale", {}, None, "as in 'my.domain::Scale'"),
        ("a::b\0", {}, None, "not an operator's name"),
        ("ort_ops::Tile", {}, None, "belongs to another library"),
        ("ai.onnx.contrib::X", {}, None, "belongs to another library"),
        ("test::Where", {}, None, "takes any node named Where for the standard one"),
        ("test::Constant", {}, None, "Choose another name"),
        ("test::Bad", {"outputs": [((1,), "float32")]}, None, "test::Bad: .* must be functions"),
        ("test::Bad", {"outputs": lambda: []}, None, "takes no input"),
        ("test::Bad", {"outputs": lambda x, k=2: []}, None, "put it after `\\*`"),
        ("test::Bad", {"host_inputs": ["y"]}, None, r"names from \['x'\]"),
        ("test::Bad", {}, lambda x: x, "no parameter for an output"),
        ("test::Bad", {}, lambda x, out, **attributes: None, "Name each one"),
    ],
)
def test_a_wrong_definition_is_refused(name, arguments, body, message):
    with pytest.raises(InvalidInput, match=message):
        ort_ops.custom_op(name, **{"outputs": like, **arguments})(body or (lambda x, out: None))


def test_a_name_that_onnx_runtime_may_optimise_away_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="may drop or fold it") as heard:
        ort_ops.custom_op("test::Identity", outputs=like)(lambda x, out: None)
    assert heard[0].filename == __file__


def test_an_operator_can_be_called_on_arrays(device):
    x = cupy().asarray(X) if device == "cuda" else X
    result = user_ops.shift(x.T, by=2)
    assert type(result) is type(x)
    assert result.tolist() == (X.T + 2).tolist()
    with pytest.raises(InvalidInput, match="test::Shift: it has no attribute 'bye'"):
        user_ops.shift(x, bye=2)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (lambda x, *, k: [((x.shape[1] * k, *x.shape[2:]), x.dtype), ((), bool)], ("float16", "bool")),
        (lambda x, y=None: [(x.shape, np.result_type(x.dtype, np.float32))], ("float32",)),
        (lambda x, *, to: [(x.shape, to)], None),
        (lambda x, *, wide=False: [(x.shape, "float64" if wide else x.dtype)], None),
        (lambda x, *, mode: [(x.shape, "int64" if mode == "index" else x.dtype)], None),
        (lambda x, *, to=None: [(x.shape, x.dtype if to is None else "int8")], None),
        (lambda x, y: [(x.shape, y.dtype)], None),
        (lambda x, y=None: [(x.shape, x.dtype if y is None else "int8")], None),
        (lambda *xs: [(xs[0].shape, np.result_type(*(x.dtype for x in xs)))], None),
        (lambda x, *, count: like(x) * count, None),
    ],
)
def test_onnx_runtime_is_told_only_types_that_always_hold(outputs, expected):
    op = ort_ops.custom_op("test::Traced", outputs=outputs)(lambda *arrays: None)
    assert op.output_types.get(np.dtype("float16")) == expected


def test_a_worker_process_runs_an_operator_that_it_was_sent():
    assert pickle.loads(pickle.dumps(user_ops.shift)) is user_ops.shift
    text = "g (float[2, 3] x) => (float[2, 6] y) <int64[2] r = {1, 2}> { a = test.Shift <by = 1> (x)  y = Tile (a, r) }"
    model = ort_ops.rewrite(user_ops.model_of(text), select="all").model
    assert models.ours(model) == ["Tile"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = pool.submit(user_ops.run_with, user_ops.shift, model, {"x": X}).result()
    models.assert_same(results, [np.tile(X + 1, (1, 2))])
