"""The bridge's replay of plans. Without a GPU, nodes on the CPU provider launch their kernels on the emulator."""

import ctypes
import gc

import numpy as np
import pytest

from ort_ops import ops
from ort_ops.cuda import compiler, store
from ort_ops.errors import CompileError
from ort_ops.runtime import nodes
from ort_ops.runtime.bridge import operators
from ort_ops.runtime.execute import run_numpy
from tests.support import emulator, fusing, models, random_regions
from tests.support.kernels import on_kernels, random_bits
from tests.support.nodes import Call, feeds_of, model_of


@pytest.fixture
def library(machine, monkeypatch):
    if machine == "emulator":
        monkeypatch.setattr("ort_ops.runtime.nodes.gpu_for", lambda node: emulator.gpu())
        monkeypatch.setattr(compiler, "function", emulator.function)
    return models.Library("cpu" if machine == "emulator" else "cuda")


@pytest.fixture
def python_calls(monkeypatch):
    """The calls that the bridge could not run by itself."""
    calls, compute = [], nodes.Node.compute
    monkeypatch.setattr(nodes.Node, "compute", lambda node, call: calls.append(call.words) or compute(node, call))
    return calls


@on_kernels
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (ops.Cast(6), lambda n: [np.arange(n * 5, dtype=np.float32).reshape(n, 5)]),
        (ops.Tile(), lambda n: [random_bits((n, 8), "float32"), np.array([n + 1, 3], np.int32)]),
        (ops.Split(2, 1), lambda n: [random_bits((n, 6, 8), "int16"), np.array([n % 4 + 1, -1])]),
        (ops.OneHot(), lambda n: [np.arange(n), np.array(n + 2)]),
        (ops.WhereIndex(), lambda n: [np.arange(n * 7).reshape(n, 7) % n > 8]),
    ],
    ids=["Cast", "Tile", "Split", "OneHot", "WhereIndex"],
)
def test_new_sizes_are_replayed_without_python(machine, library, python_calls, op, inputs):
    store.shared.cache_clear()
    session = None
    for size in range(5, 40):
        expected = run_numpy(op, inputs(size))
        call = Call(op, inputs(size), [each.dtype for each in expected])
        session = session or library.session(model_of([call]))
        models.assert_same(session.run(None, feeds_of([call])), expected)
    assert len(python_calls) == 1


@on_kernels
def test_more_kinds_of_input_than_the_bridge_keeps_plans_for(machine, library):
    op = ops.OneHot(cast_indices=True, allow_out_of_range=True)
    # A depth that is a float gets a plan of its own for each value.
    calls = [
        Call(op, [np.arange(3), np.array(n, np.float32)], [np.float32]) for n in range(2, store.MAX_SPECIALISED + 6)
    ]
    session = library.session(model_of([calls[0]]))
    for call in calls * 2:
        models.assert_same(session.run(None, feeds_of([call])), run_numpy(op, call.inputs))


@on_kernels
def test_a_bad_index_fails_a_replay_and_is_explained(machine, library):
    good, bad = (Call(ops.OneHot(3), [np.array(x)], [np.float32]) for x in ([0, 2], [0, 9]))
    session = library.session(model_of([good]))
    for _ in range(2):
        models.assert_same(session.run(None, feeds_of([good])), [np.eye(3, dtype=np.float32)[[0, 2]]])
        with pytest.raises(Exception, match="OneHot node 'call/0': index 9 is not below depth 3"):
            session.run(None, feeds_of([bad]))


@on_kernels
def test_an_output_of_another_type_than_the_model_says_is_refused(machine, library):
    call = Call(ops.Cast(7), [np.zeros(100, np.int8)], [np.int8])
    model = model_of([call])
    del model.functions[:]
    with pytest.raises(Exception, match="output 0 is int64, but the model says int8"):
        library.run(model, feeds_of([call]))


@pytest.mark.parametrize("machine", ["emulator"])
def test_a_node_that_waits_says_so_under_capture(library):
    call = Call(ops.WhereIndex(), [np.ones(3, bool)], [np.int64])
    session = library.session(model_of([call]))
    session.run(None, feeds_of([call]))
    capturing = ctypes.c_int.in_dll(emulator.gpu().library, "capturing")
    capturing.value = 1
    try:
        with pytest.raises(Exception, match=r"cannot be captured in a CUDA graph\. Give WhereIndex a fixed size"):
            session.run(None, feeds_of([call]))
    finally:
        capturing.value = 0


@on_kernels
def test_a_region_that_does_not_compile_still_runs(machine, library, monkeypatch):
    def refuse(*_):
        raise CompileError("a kernel did not compile: planted")

    monkeypatch.setattr(compiler, "function", refuse)
    model, _ = fusing.fused(models.parse("g (int8[N] x) => (int8[N] y) { a = Abs(x) b = Neg(a) y = Sub(b, x) }"))
    with pytest.warns(RuntimeWarning, match="runs step by step on the CPU, because a kernel did not compile"):
        outputs = library.run(model, {"x": np.array([3, -4], np.int8)})
    models.assert_same(outputs, [np.array([-6, 0], np.int8)])


@on_kernels
@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_regions_agree_with_stock(machine, library, first):
    for seed in range(1000 + first, 1000 + first + 6):
        model, feeds = random_regions.random_region(seed)
        session = library.session(fusing.fused(model)[0])
        for _ in ("recorded", "replayed"):
            random_regions.assert_agree(model, session.run(None, feeds), random_regions.run_stock(model, feeds))


def test_python_forgets_the_nodes_of_dropped_sessions():
    library, model = models.Library("cpu"), model_of([Call(ops.Cast(1), [np.zeros(1)], [np.float32])])
    gc.collect()
    library.session(model)
    before = len(operators._nodes)
    for _ in range(20):
        library.session(model)
    assert len(operators._nodes) <= before


@pytest.mark.parametrize(
    "region", ["a = Abs(p)  m = Mul(a, half)", "c = Cast<to=1>(p)  e = Exp(c)  m = Cast<to=10>(e)"]
)
def test_a_float16_region_runs_where_the_cpu_provider_widens_it(region):
    model = models.parse(f"""g (float16[1,2,n] x) => (y) <float16 half = {{14336}}> {{
        p = LpPool<kernel_shape=[1]>(x)  {region}  y = LpPool<kernel_shape=[1]>(m)
    }}""")
    feeds = fusing.random_feeds(model, n=5)
    (got,) = models.Library("cpu").run(fusing.fused(model)[0], feeds)
    np.testing.assert_allclose(got, *random_regions.run_stock(model, feeds), rtol=4e-3, strict=True)
