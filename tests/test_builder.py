"""Built models are valid, typed and right: on both routes, and without the library."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidInput
from ort_ops.graph.schemas import spec_of
from tests.support import models
from tests.support.user_ops import X, shift

FEEDS = {"x": X, "ids": np.array([2, 0], np.int32), "two": np.array(2, np.int32)}

# The outputs from a builder and its inputs, their shapes as the builder should know them, and their values.
CASES = {
    "cast": (lambda g, x, ids, two: [g.cast(x, "int8")], [("n", 3)], [X.astype(np.int8)]),
    "tile": (lambda g, x, ids, two: [g.tile(x, (2, 1, 3))], [(2, "n", 9)], [np.tile(X, (2, 1, 3))]),
    "tile by scalars": (lambda g, x, ids, two: [g.tile(x, [two, 1])], [(None, None)], [np.tile(X, (2, 1))]),
    "tile by a constant": (lambda g, x, ids, two: [g.tile(x, g.constant([2]))], [("n", 6)], [np.tile(X, 2)]),
    "split": (lambda g, x, ids, two: g.split(x, [1, -1], -1), [("n", 1), ("n", 2)], [X[:, :1], X[:, 1:]]),
    "split in equal parts": (lambda g, x, ids, two: g.split(x, 2), [(None, 3)] * 2, [X[:1], X[1:]]),
    "split by tensors": (
        lambda g, x, ids, two: g.split(x, [two, -1], g.op("Sub", two, np.int32(1))),
        [(None, None)] * 2,
        [X[:, :2], X[:, 2:]],
    ),
    "one_hot": (lambda g, x, ids, two: [g.one_hot(ids, 3, bool)], [("n", 3)], [np.eye(3, dtype=bool)[[2, 0]]]),
    "one_hot by a tensor": (
        lambda g, x, ids, two: [g.one_hot(ids, two, allow_out_of_range=True)],
        [("n", None)],
        [np.float32([[0, 0], [1, 0]])],
    ),
    "where_index": (lambda g, x, ids, two: [g.where_index(x)], [(None, 2)], [np.argwhere(X)]),
    "where_index of a size": (
        lambda g, x, ids, two: g.where_index(ids, size=2),
        [(2, 1), ()],
        [np.array([[0], [-1]]), np.array(1)],
    ),
    "standard": (
        lambda g, x, ids, two: [*g.op("TopK", g.op("Mul", x, 2.0), [1]), x, x],
        [("n", 1), ("n", 1), ("n", 3), ("n", 3)],
        [2 * X[:, 2:], np.array([[2], [2]]), X, X],
    ),
}


def start():
    g = ort_ops.GraphBuilder()
    return g, g.input("x", "float32", ("n", 3)), g.input("ids", "int32", ["n"]), g.input("two", "int32", ())


def test_the_model_is_valid_and_right(route, device):
    g, *inputs = start()
    outputs = [value for add, _, _ in CASES.values() for value in add(g, *inputs)]
    model = g.build({f"y{number}": value for number, value in enumerate(outputs)}, route)

    expected = [array for _, _, arrays in CASES.values() for array in arrays]
    onnx.checker.check_model(model, full_check=True)
    models.assert_same(models.Library(device).run(model, FEEDS), expected)
    models.assert_same(models.run(models.plain_session(model), FEEDS), expected)
    assert not models.ours(ort_ops.restore(model))


@pytest.mark.parametrize("name", CASES)
def test_shapes_are_filled_in(name):
    add, shapes, arrays = CASES[name]
    g, *inputs = start()
    model = g.build({f"y{number}": value for number, value in enumerate(add(g, *inputs))})
    described = [tuple(spec_of(output.type)) for output in model.graph.output]
    assert described == [(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]


def test_a_users_operator_joins_in(route, device):
    @ort_ops.custom_op("test::Widen", outputs=lambda x, y=None, *, to: [((*x.shape[:-1], 2 * x.shape[-1]), to)])
    def widen(x, y, out, *, to: str, weights: list[float]):
        out[:, :3], out[:, 3:] = x * weights[0], x * weights[1]

    g, x, _, _ = start()
    wide = g.op(widen, g.op(shift, x, by=1), to="float16", weights=[1, 0.5])
    g.op(shift, wide)  # Nothing reads it.
    model = g.build({"y": g.tile(wide, [2, 1])}, route)

    assert (wide.shape, wide.dtype) == (("n", 6), np.float16)
    assert len(model.graph.node) == {"native": 3, "extensions": 12}[route]
    expected = [np.tile(np.hstack([X + 1, (X + 1) / 2]), (2, 1)).astype(np.float16)]
    library = models.Library(device)
    models.assert_same(library.run(model, FEEDS), expected)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=library.providers)
    models.assert_same(session.run(None, FEEDS), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.tile(x, [0, 1]), "Tile: .*zero repeat"),
        (lambda g, x: g.tile(x, [1.5]), "not an integer"),
        (lambda g, x: g.tile(x, [x]), "not of integers"),
        (lambda g, x: g.split(x, 2, 1), "Split: .*not divisible"),
        (lambda g, x: g.split(x, [1, 1], 1), "add up to 2"),
        (lambda g, x: g.split(x, 1, 2), "Split: .*axis"),
        (lambda g, x: g.split(x, g.input("s", "int64", [None])), "number of sections is not known"),
        (lambda g, x: g.one_hot(x, 3), "OneHot: the indices are float32"),
        (lambda g, x: g.cast(x, "complex64"), "not supported"),
        (lambda g, x: g.op("Nope", x), "Nope: .*no such operator"),
        (lambda g, x: g.op("Add", x, np.zeros(4, np.float32)), "Add: .*Incompatible"),
        (lambda g, x: g.op("Relu", x, alpha=1), "Relu: .*alpha"),
        (lambda g, x: g.op(shift, x, by=0.5), "test::Shift: the attribute 'by' is 0.5"),
        (lambda g, x: g.op(shift, x, x), "test::Shift: it was given 2 inputs"),
        (lambda g, x: g.input("x", "int8", ()), "taken"),
        (lambda g, x: g.input("z", "int8", (-1,)), "list of sizes"),
        (lambda g, x: g.build({"x": x}), "taken"),
        (lambda g, x: g.build([x]), "by name"),
        (lambda g, x: start()[0].cast(x, "int8"), "another GraphBuilder"),
    ],
)
def test_a_mistake_is_refused_at_once(mistake, message):
    g, x, _, _ = start()
    with pytest.raises(InvalidInput, match=message):
        mistake(g, x)
