"""Users' operators in plain ONNX Runtime sessions, on both providers."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops import dtypes
from tests.support import models
from tests.support.user_ops import X, array_module, model_of, session_of


def like(x, **_):
    return [(x.shape, x.dtype)]


@ort_ops.custom_op("test::Scale", outputs=lambda x, *, factor: [(x.shape, x.dtype)])
def scale(x, out, *, factor):
    out[...] = x * factor


@pytest.mark.parametrize("shape", ["[n, 3]", "[]"], ids=["ranked", "unranked"])
def test_intermediate_values_need_no_value_info(device, shape):
    session = session_of(
        f"""g (float{shape} x) => (float{shape} y) {{
            a = test.Scale <factor = 2.0> (x)
            b = Neg (a)
            c = Cast <to = 7> (b)
            d = test.Scale <factor = 3> (c)
            e = Cast <to = 1> (d)
            y = test.Scale <factor = 0.5> (e)
        }}""",
        device,
    )
    for x in (X, X[:1], X[:0], X):
        models.assert_same(session.run(None, {"x": x}), [-(x * 3) + 0])


def test_types_are_inferred_from_the_first_of_several_inputs(device):
    @ort_ops.custom_op("test::Take", outputs=lambda x, at: [((*at.shape, *x.shape[1:]), x.dtype), ((), "int64")])
    def take(x, at, out, count):
        out[...], count[...] = x[at], at.size

    text = """g (float[2, 3] x, int32[n] at) => (float[n, 3] y, int64 z) {
        a, b = test.Take (x, at)  y = Neg (a)  z = Neg (b) }"""
    at = np.array([1, 1, 0], np.int32)
    models.assert_same(session_of(text, device).run(None, {"x": X, "at": at}), [-X[at], np.array(-3)])


def test_every_dtype_crosses_unchanged(device):
    @ort_ops.custom_op("test::Copy", outputs=like)
    def copy(x, out):
        out.view(f"u{x.itemsize}")[...] = x.view(f"u{x.itemsize}")

    arrays = {f"x{code}": X.astype(dtype) for code, dtype in dtypes.BY_ONNX_CODE.items()}
    names = {code: onnx.TensorProto.DataType.Name(code).lower() for code in dtypes.BY_ONNX_CODE}
    inputs, outputs = (", ".join(f"{name}[2, 3] {v}{code}" for code, name in names.items()) for v in "xy")
    nodes = " ".join(f"y{code} = test.Copy (x{code})" for code in names)
    results = models.run(session_of(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", device), arrays)
    models.assert_same(results, list(arrays.values()))


def test_attributes_arrive_as_python_values():
    seen = []

    @ort_ops.custom_op("test::Attributes", outputs=like)
    def attributes(x, out, *, a, b, c, d, e, f: float = 0.0, g: bool = False, h: "list[float]" = (), i=7, j=None):
        seen.append((a, b, c, d, e, f, g, h, i, j))
        out[...] = 0

    given = 'a = 1, b = 0.5, c = "é", d = [1, 2], e = [0.25], f = 2, g = 1, h = [3]'
    session_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = test.Attributes <{given}> (x) }}").run(None, {"x": X})
    assert repr(seen) == repr([(1, 0.5, "é", (1, 2), (0.25,), 2.0, True, (3.0,), 7, None)])


@pytest.mark.parametrize(
    ("inputs", "expected"), [("x", X), ("x, x", X * X), ('x, "", x', X + X), ("x, x, x", X * X + X)]
)
def test_optional_inputs(device, inputs, expected):
    @ort_ops.custom_op("test::Affine", outputs=lambda x, weight=None, bias=None: like(x))
    def affine(x, weight, bias, out):
        out[...] = x * (1 if weight is None else weight) + (0 if bias is None else bias)

    session = session_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = test.Affine ({inputs}) }}", device)
    models.assert_same(session.run(None, {"x": X}), [expected])


def test_variadic_inputs_and_outputs(device):
    @ort_ops.custom_op("test::Reverse", outputs=lambda *xs: [(x.shape, x.dtype) for x in reversed(xs)])
    def reverse(*arrays):
        for position in range(len(arrays) // 2):
            arrays[-1 - position][...] = arrays[position]

    text = "g (float[2, 3] x, int64 n) => (int64 a, float[2, 3] b, int64 c) { a, b, c = test.Reverse (n, x, n) }"
    n = np.array(5)
    models.assert_same(session_of(text, device).run(None, {"x": X, "n": n}), [n, X, n])


@pytest.mark.parametrize("outputs", ["y", 'y, ""', 'y, "", ""'])
def test_outputs_that_the_node_leaves_off(device, outputs):
    @ort_ops.custom_op("test::Three", outputs=lambda x: like(x) * 3)
    def three(x, out, spare, costly=None):
        assert costly is None
        spare[...] = x + 1
        out[...] = spare

    session = session_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ {outputs} = test.Three (x) }}", device)
    models.assert_same(session.run(None, {"x": X}), [X + 1])


def test_a_host_input_sets_a_shape(device):
    @ort_ops.custom_op("test::Head", outputs=lambda n, x: [((int(n), *x.shape[1:]), x.dtype)], host_inputs=["n"])
    def head(n, x, out):
        assert isinstance(n, np.ndarray)
        out[...] = x[: int(n)]

    session = session_of("g (float[2, 3] x, int64 n) => (float[m, 3] y) { y = test.Head (n, x) }", device)
    for n in (2, 1, 0, 1):
        models.assert_same(session.run(None, {"x": X, "n": np.array(n)}), [X[:n]])


def test_a_size_that_depends_on_the_data(device):
    @ort_ops.custom_op("test::Positive", outputs=lambda x: [((None,), x.dtype)])
    def positive(x, out):
        found = x[x > 0]
        out(found.shape)[...] = found

    session = session_of("g (float[2, 3] x) => (float[n] y) { a = test.Positive (x)  y = Neg (a) }", device)
    for x in (X, X - 3, -X, X + 1):
        models.assert_same(session.run(None, {"x": x}), [-x[x > 0]])


_kept = []


def _raises(x, out):
    raise ZeroDivisionError("no luck")


FAULTS = {
    "raises": (like, _raises, r"the body raised ZeroDivisionError: no luck \(test_node.py, line \d+, in _raises\)"),
    "returns": (like, lambda x, out: x * 2, "returned an array"),
    "keeps an input": (like, lambda x, out: _kept.append(x[1]), "kept an input or output"),
    "keeps an output": (like, lambda x, out: _kept.append(out), "kept an input or output"),
    "bad outputs": (lambda x: (x.shape, x.dtype), _raises, r"must give a list of \(shape, dtype\) pairs|not supported"),
    "outputs raises": (lambda x: [(x.shape[5], x.dtype)], _raises, "outputs= raised IndexError"),
    "negative": (lambda x: [((-1, 3), x.dtype)], _raises, "negative size"),
    "overflows": (lambda x: [((2**40, 2**40), x.dtype)], _raises, "too large"),
    "too large": (lambda x: [((2**29, 2**29), x.dtype)], _raises, "too large"),
    "wrong dtype": (lambda x: [(x.shape, "int8")], _raises, "output 0 is int8, but the model says float32"),
    "too many": (lambda x: like(x) * 2, _raises, r"1 inputs and 2 outputs, but the body takes \['x', 'out'\]"),
    "not allocated": (lambda x: [((None, 3), x.dtype)], lambda x, out: None, "did not allocate output 0"),
    "allocated twice": (lambda x: [((None, 3), x.dtype)], lambda x, out: [out((1, 3)), out((1, 3))], "once"),
    "allocated wrongly": (lambda x: [((None, 3), x.dtype)], lambda x, out: out((1, 4)), r"says \(None, 3\)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_the_node_and_leaves_the_session_usable(device, fault):
    outputs, body, message = FAULTS[fault]

    @ort_ops.custom_op("test::Faulty", outputs=lambda x: outputs(x) if x.shape[0] == 2 else like(x))
    def faulty(x, out):
        return body(x, out) if len(x) == 2 else array_module(x).negative(x, out=out)

    session = session_of('g (float[n, 3] x) => (float[m, 3] y) { ["it"] y = test.Faulty (x) }', device)
    with pytest.raises(Exception, match=f"Faulty node 'it': .*({message})"):
        session.run(None, {"x": X})
    _kept.clear()
    models.assert_same(session.run(None, {"x": X[:1]}), [-X[:1]])


def test_garbage_that_holds_a_view_is_not_a_fault(device):
    @ort_ops.custom_op("test::Cycle", outputs=like)
    def cycle(x, out):
        loop = [x]
        loop.append(loop)
        out[...] = x

    session = session_of("g (float[2, 3] x) => (float[2, 3] y) { y = test.Cycle (x) }", device)
    models.assert_same(session.run(None, {"x": X}), [X])


def test_garbage_is_no_kept_input_while_another_thread_collects():
    collecting, body_ran = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            collecting.set()
            body_ran.wait(10)
            time.sleep(0.05)

    def collect():
        slow = Slow()
        slow.itself = slow
        del slow
        gc.collect()

    @ort_ops.custom_op("test::BusyCycle", outputs=like)
    def cycle(x, out):
        loop = [x]
        loop.append(loop)
        out[...] = x
        body_ran.set()

    session = session_of("g (float[2, 3] x) => (float[2, 3] y) { y = test.BusyCycle (x) }")
    collector = threading.Thread(target=collect)
    collector.start()
    assert collecting.wait(10)
    models.assert_same(session.run(None, {"x": X}), [X])
    collector.join()


def test_inputs_are_read_only_on_the_cpu():
    ort_ops.custom_op("test::Scribble", outputs=like)(lambda x, out: x.fill(0))
    with pytest.raises(Exception, match=r"Scribble.*read-only"):
        session_of("g (float[2, 3] x) => (float[2, 3] y) { y = test.Scribble (x) }").run(None, {"x": X})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("test.Typed (x)", "Typed node.*the attribute 'k' is missing"),
        ("test.Typed <k = 0.5> (x)", "Typed node.*the attribute 'k' is 0.5. Give an integer"),
        ("test.Typed <k = 1> (x, x)", "Typed.*input size 2"),
        ("test.Absent (x)", "test:Absent.* is not a registered"),
    ],
)
def test_a_wrong_node_is_refused_when_the_model_loads(node, message):
    @ort_ops.custom_op("test::Typed", outputs=like)
    def typed(x, out, *, k: int):
        out[...] = k

    with pytest.raises(Exception, match=message):
        session_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = {node} }}")


def test_defining_again_changes_new_sessions_only(device):
    library = models.Library(device)
    one, two = (model_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = test.Again ({x}) }}") for x in ("x", "x, x"))
    sessions = []
    for outputs, body, model in [
        (like, lambda x, out: out.__setitem__(..., x + 1), one),
        (like, lambda x, out: out.__setitem__(..., x + 2), one),
        (lambda x, y: like(x), lambda x, y, out: out.__setitem__(..., x + y), two),
        (like, lambda x, out: out.__setitem__(..., x + 3), one),
    ]:
        ort_ops.custom_op("test::Again", outputs=outputs)(body)
        sessions.append(library.session(model))
    models.assert_same([session.run(None, {"x": X})[0] for session in sessions], [X + 1, X + 2, X + X, X + 3])


def test_a_new_domain_works_after_registering_again():
    library = models.Library("cpu")
    ort_ops.custom_op("test.late::Seven", outputs=like)(lambda x, out: out.fill(7))
    ort_ops.register(library.options, "cpu")
    model = models.parse("g (float[2, 3] x) => (float[2, 3] y) { y = test.late.Seven (x) }", imports=', "test.late": 1')
    models.assert_same(library.run(model, {"x": X}), [X * 0 + 7])


def test_threads_share_a_session(device):
    session = session_of("g (float[n] x) => (float[n] y) { y = test.Scale <factor = 2.0> (x) }", device)
    inputs = [np.arange(size % 7, dtype=np.float32) + size for size in range(200)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda x: session.run(None, {"x": x})[0], inputs))
    models.assert_same(results, [x * 2 for x in inputs])
