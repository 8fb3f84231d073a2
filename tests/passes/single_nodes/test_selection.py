"""What `select="profitable"` takes one for one, and what it leaves."""

import numpy as np
import pytest

import ort_ops
from tests.support import models

TILE = "g ({0}[{1},4] x) => ({0}[A,B] y) <int64[2] r = {{1, 2}}> {{ y = Tile(x, r) }}"
ONE_HOT = "g ({0}[2] x) => ({1}[2,3] y) <{0} d = {{3}}, {1}[2] v = {{0, 1}}> {{ y = OneHot(x, d, v) }}"
SHAPE_CAST = "g (float[N,4] x) => (int8[4] y) <int64[1] r = {2}> { s = Shape(x) t = Cast<to = 3>(s) y = Tile(t, r) }"


@pytest.mark.parametrize(
    ("text", "taken", "reason"),
    [
        (TILE.format("float", 100_000), True, "is faster"),
        (TILE.format("float", 2), False, "too small"),
        (TILE.format("int8", 2), True, "move it to the CPU"),
        (ONE_HOT.format("int32", "int32"), True, "no CPU kernel"),
        (ONE_HOT.format("float", "float"), True, "fractional"),
        ("g (float[9] x) => (int64[1,N] y) { y = NonZero(x) }", True, "is faster"),
        ("g (float[1000000] x) => (float16[1000000] y) { y = Cast<to = 10>(x) }", False, "as fast"),
        (SHAPE_CAST, False, "shape arithmetic"),
    ],
)
def test_each_decision_has_its_reason(text, taken, reason):
    result = ort_ops.rewrite(models.parse(text))
    decisions = result.report.taken if taken else result.report.declined
    assert decisions
    assert all(reason in decision.reason for decision in decisions)
    assert bool(models.ours(result.model)) == taken


@pytest.mark.parametrize(("rows", "taken"), [(2, []), (100_000, ["Tile"])])
def test_example_inputs_size_the_dynamic_axes(rows, taken):
    example = {"x": np.zeros((rows, 4), np.float32)}
    assert models.ours(ort_ops.rewrite(models.parse(TILE.format("float", "N")), example_inputs=example).model) == taken


def test_the_extensions_route_profits_only_where_stock_cannot_run():
    for text, taken in ((TILE.format("float", 100_000), []), (ONE_HOT.format("int32", "int32"), ["OneHot"])):
        assert models.ours(ort_ops.rewrite(models.parse(text), target="extensions").model) == taken
