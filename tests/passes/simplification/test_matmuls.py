"""A matrix product that takes over a Transpose gives what the two gave."""

import itertools

import numpy as np
import onnxruntime
import pytest

from ort_ops.passes.simplification import matmuls
from tests.support import models
from tests.support.fusing import fused, random_feeds, stock_nodes
from tests.support.releases import OLD_ORT


@pytest.mark.skipif(OLD_ORT, reason="the products stay")
@pytest.mark.parametrize(
    ("queries", "keys", "perm", "nodes"),
    [
        ("b,m,d", "b,n,d", [0, 2, 1], "u = Mul(s, t)  y = MatMul(q, u)"),
        ("m,d", "n,b,d", [1, 2, 0], "u = Mul(t, s)  v = Mul(u, s)  y = MatMul(q, v)"),
        ("b,2,m,d", "1,n,2,d", [0, 2, 3, 1], "y = MatMul(q, t)"),
        ("b,m,d", "b,d,n", [0, 2, 1], "y = com.microsoft.FusedMatMul<transB = 2>(q, t)"),
    ],
)
def test_the_result_is_stocks_at_sizes_of_zero_and_one_too(device, queries, keys, perm, nodes):
    text = f"g (float[{queries}] q, float[{keys}] k, float[1] s) => (y) {{ t = Transpose<perm = {perm}>(k) {nodes} }}"
    model = models.parse(text, imports=', "com.microsoft" : 1')
    rewritten, _ = fused(model)
    assert "FusedMatMul" in stock_nodes(rewritten)
    library = models.Library(device)
    library.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ours, stock = library.session(rewritten), library.session(model)
    for sizes in itertools.product([0, 1, 3], repeat=4):
        # Small whole numbers make every sum exact, in any order and in TF32.
        feeds = {
            name: np.rint(3 * x) for name, x in random_feeds(model, **dict(zip("bmnd", sizes, strict=True))).items()
        }
        np.testing.assert_array_equal(ours.run(None, feeds)[0], stock.run(None, feeds)[0], strict=True)


@pytest.mark.parametrize(
    "nodes", ["u = Div(s, t)  y = MatMul(q, u)", "u = Mul(t, q)  y = MatMul(q, u)", "y = MatMul(vector, t)"]
)
def test_any_other_product_stays(nodes):
    inputs = "float[b,4,4] q, float[b,4,4] k, float[1] s, float[4] vector"
    model = models.parse(f"g ({inputs}) => (y) {{ t = Transpose<perm = [0, 2, 1]>(k) {nodes} }}")
    assert "MatMul" in stock_nodes(fused(model)[0])


@pytest.mark.parametrize(("inner", "product"), [("d", "MatMul"), ("4", "FusedMatMul")])
def test_an_older_release_gets_no_product_that_may_have_no_terms(monkeypatch, inner, product):
    monkeypatch.setattr(matmuls, "RIGHT_WHEN_EMPTY", False)
    inputs = f"float[b,m,{inner}] q, float[b,n,{inner}] k"
    model = models.parse(f"g ({inputs}) => (y) {{ t = Transpose<perm = [0, 2, 1]>(k)  y = MatMul(q, t) }}")
    assert product in stock_nodes(fused(model)[0])
