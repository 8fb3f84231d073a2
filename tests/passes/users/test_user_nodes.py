"""`rewrite` and `InferenceSession` check users' nodes, and give them the types that ONNX Runtime cannot infer."""

import numpy as np
import pytest

import ort_ops
from ort_ops.errors import InvalidModel
from tests.support import models
from tests.support.user_ops import X, model_of


@ort_ops.custom_op("test::Convert", outputs=lambda x, *, to: [(x.shape, to)])
def convert(x, out, *, to: str, times: int = 1):
    out[...] = x * times


BETWEEN = """g (float[n, 3] x) => (int64[n, 3] y) {
    a = Neg (x)  b = Add (a, a)  c = test.Convert <to = "int64"> (b)  d = Abs (c)  y = Add (d, d) }"""
EXPECTED = [4 * X.astype(np.int64)]


def test_a_plain_session_needs_the_types_that_rewrite_gives(route, device):
    library, model = models.Library(device), model_of(BETWEEN)
    with pytest.raises(Exception, match="type inference failed"):
        library.session(model)
    result = ort_ops.rewrite(model, route)
    assert result.report.user_nodes == ["c"]
    models.assert_same(library.run(result.model, {"x": X}), EXPECTED)


def test_our_session_takes_the_model_as_it_is(providers):
    session = ort_ops.InferenceSession(model_of(BETWEEN).SerializeToString(), providers=providers)
    models.assert_same(session.run(None, {"x": X}), EXPECTED)
    assert not [note for note in session.report.notes if "before ONNX Runtime's optimiser" in note]


def test_a_node_in_a_local_function(providers):
    text = """g (float[2, 3] x) => (int64[2, 3] y) { y = test.Outer (x) }
        <domain: "test", opset_import: ["" : 21, "test" : 1]>
        Outer (p) => (q) { r = test.Convert <to = "int64", times = 2> (p)  q = Add (r, r) }"""
    session = ort_ops.InferenceSession(model_of(text).SerializeToString(), providers=providers)
    models.assert_same(session.run(None, {"x": X}), EXPECTED)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('y = test.Convert <to = "float32", time = 2> (x)', "no attribute 'time'"),
        ('y = test.Convert <to = ["float32"]> (x)', "the attribute 'to' is"),
        ("y = test.Convert (x)", "'to' is missing"),
        ('y = test.Convert <to = "int8"> (x)', "output 0 is int8, but the model says float"),
        ('y = test.Convert <to = "real"> (x)', "dtype 'real' is not supported"),
        ('y, z = test.Convert <to = "float32"> (x)', "it has 2 outputs"),
    ],
)
def test_a_wrong_node_is_named(node, message):
    model = model_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ {node} }}").SerializeToString()
    with pytest.raises(InvalidModel, match=f"test::Convert node 'y': .*{message}"):
        ort_ops.InferenceSession(model, providers=["CPUExecutionProvider"])


def test_errors_cross_the_extensions_route(device):
    @ort_ops.custom_op("test::Picky", outputs=lambda x, absent=None, z=None: [(x.shape, x.dtype)])
    def picky(x, absent, z, out):
        assert len(x) == 2 and absent is None, "two rows, please"
        out[...] = z

    model = model_of('g (float16[n, 3] x) => (float16[n, 3] y) { y = test.Picky (x, "", x) }')
    session, x = models.Library(device).session(ort_ops.rewrite(model, "extensions").model), X.astype(np.float16)
    with pytest.raises(Exception, match="test::Picky: the body raised AssertionError: two rows, please"):
        session.run(None, {"x": x[:1]})
    models.assert_same(session.run(None, {"x": x}), [x])


def test_a_rank_that_depends_on_a_size_is_not_written_down():
    @ort_ops.custom_op("test::Drop", outputs=lambda x: [([size for size in x.shape if size != 1], x.dtype)])
    def drop(x, out):
        out[...] = x.squeeze()

    model = model_of("g (float[n, 3] x) => (int64 y) { a = test.Drop (x)  s = Shape (a)  y = Size (s) }")
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=models.CPU)
    assert [session.run(None, {"x": x})[0] for x in (X, X[:1])] == [2, 1]
