"""Every cast of a chain takes effect, since ours are not named Cast, which ONNX Runtime would merge."""

import functools
import itertools

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support import models

X = np.array([0, -1, 2.99999999999, 300, -300, 70_000, 2**31, 2**60 + 2**36, np.inf, np.nan])


def test_built_chains_give_what_the_array_function_does():
    names = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"]
    chains = [*itertools.product(names, repeat=3), ("int8", "float16", "float32", "uint8")]
    g = ort_ops.GraphBuilder()
    inputs = {name: g.input(name, name, X.shape) for name in names}
    model = g.build({" ".join(chain): functools.reduce(g.cast, chain[1:], inputs[chain[0]]) for chain in chains})

    outputs = models.Library("cpu").run(model, {name: ort_ops.cast(X, name) for name in names})

    models.assert_same(outputs, [functools.reduce(ort_ops.cast, chain, X) for chain in chains])


@pytest.mark.parametrize("between", ["b = Identity(a) y = Cast<to = 2>(b)", "y = Cast<to = 2>(a)"])
def test_a_rewritten_chain_wraps_everywhere_and_can_be_restored(device, providers, between):
    model = models.parse(f"g (float[n] x) => (uint8[n] y) {{ [first] a = Cast<to = 6>(x) {between} }}")
    model.graph.node[-1].name = "last"
    rewritten = ort_ops.rewrite(model, select="all").model
    onnx.checker.check_model(rewritten, full_check=True)
    assert ort_ops.rewrite(rewritten, select="all").model == rewritten
    restored = ort_ops.restore(rewritten)
    for index in (0, -1):
        got, wanted = restored.graph.node[index], model.graph.node[index]
        for field in ("name", "domain", "op_type", "input", "output", "attribute"):
            assert getattr(got, field) == getattr(wanted, field)
    assert not restored.functions

    ours = ort_ops.InferenceSession(rewritten.SerializeToString(), providers=providers)
    for session in (models.Library(device).session(rewritten), ours):
        assert session.run(None, {"x": np.float32([300, -1, 2.5])})[0].tolist() == [44, 255, 2]


@pytest.mark.parametrize(("first", "middle"), [("float", 10), ("float16", 1)])
def test_a_round_trip_keeps_its_cast_nodes(first, middle):
    text = f"g ({first}[n] x) => ({first}[n] y) {{ a = Cast<to = {middle}>(x) y = Cast<to = {11 - middle}>(a) }}"
    assert models.ours(ort_ops.rewrite(models.parse(text), select="all").model) == ["Cast", "Cast"]


def test_a_cast_beside_float16_work_skips_the_rounding_that_stock_skips(stock):
    text = """g (float16[1] h, float[1] x) => (float[1] a, int32[1] b, float16[1] c) {
        square = Mul(h, h)  a = Cast<to = 1>(square)  sum = Add(square, h)  b = Cast<to = 6>(sum)
        wide = Mul(x, x)  narrow = Cast<to = 10>(wide)  c = Sqrt(narrow)
    }"""
    rewritten = ort_ops.rewrite(models.parse(text), select="all").model
    onnx.checker.check_model(rewritten, full_check=True)
    assert models.ours(rewritten) == ["Cast"] * 3
    feeds = {"h": np.float16([300]), "x": np.float32([300])}
    expected = [np.float32([90_000]), np.int32([90_300]), np.float16([300])]
    models.assert_same(models.Library("cpu").run(rewritten, feeds), expected)
    for version in (rewritten, ort_ops.restore(rewritten)):
        models.assert_same(stock(version, feeds), stock(models.parse(text), feeds))
