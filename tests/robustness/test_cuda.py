"""CUDA graphs, a user's stream, and a second device."""

import gc

import numpy as np
import pytest

import ort_ops
from ort_ops import ops
from ort_ops.cuda import compiler, driver, store
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.runtime.execute import run_numpy
from tests.soak import workload
from tests.support import models
from tests.support.kernels import Region
from tests.support.nodes import Call, feeds_of

pytestmark = pytest.mark.gpu


def calls_that_never_wait(seed):
    random, region = np.random.default_rng(seed), Region()
    x = random.integers(-9, 9, (3, 20000)).astype(np.float32)
    # These rows are too long for registers, so the region takes scratch memory, as WhereIndex does.
    fused, *inputs = region.build(region.Sub(x, region.ReduceSum(x, [-1])))
    cases = [
        (ops.Cast(6), [x]),
        (ops.Tile((1, 2)), [x]),
        (ops.Split(2, 1, (8, -1)), [x]),
        (ops.OneHot(9, allow_out_of_range=True), [random.integers(-1, 10, 50)]),
        (ops.WhereIndex(size=10000), [x < seed - 7]),
        (fused, inputs),
    ]
    outputs = [run_numpy(op, inputs) for op, inputs in cases]
    calls = [Call(*case, [y.dtype for y in ys]) for case, ys in zip(cases, outputs, strict=True)]
    return calls, [y for ys in outputs for y in ys]


def provider_options(stream, graph=True):
    return {"user_compute_stream": str(stream.ptr), "enable_cuda_graph": str(int(graph))}


def assert_bound_runs_are_right(session, stream, cases):
    """Each case is feeds and their outputs, of the same shapes."""
    cp, binding = cupy(), session.io_binding()
    inputs = {name: cp.empty(x.shape, x.dtype) for name, x in cases[0][0].items()}
    outputs = [cp.empty(y.shape, y.dtype) for y in cases[0][1]]
    for name, x in inputs.items():
        binding.bind_input(name, "cuda", 0, x.dtype, x.shape, x.data.ptr)
    for output, y in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(output.name, "cuda", 0, y.dtype, y.shape, y.data.ptr)
    for feeds, expected in cases:
        for name, x in feeds.items():
            inputs[name].set(x, stream)
        session.run_with_iobinding(binding)
        models.assert_same([y.get(stream) for y in outputs], expected)


@pytest.mark.parametrize("graph", [False, True], ids=["stream", "graph"])
def test_every_node_replays_on_new_data(graph):
    cases = [calls_that_never_wait(seed) for seed in range(5)]
    model, stream = workload.model_bytes(cases[0][0], "native"), cupy().cuda.Stream(non_blocking=True)
    session = workload.open_session(model, workload.options_for("cuda"), "cuda", **provider_options(stream, graph))
    assert_bound_runs_are_right(session, stream, [(feeds_of(calls), expected) for calls, expected in cases])
    del session  # It must go before its stream does.


def test_a_session_that_rewrites_its_model_is_captured():
    model = models.parse("""g (float[64, 32] x) => (float[32, 128] y) {
        r = Constant<value_ints = [2, 1]>()  t = Tile(x, r)  n = Neg(t)  y = Transpose(n) }""")
    stream = cupy().cuda.Stream(non_blocking=True)
    providers = [("CUDAExecutionProvider", provider_options(stream))]
    session = ort_ops.InferenceSession(model.SerializeToString(), models.quiet_options(), providers)
    assert session.report.changed
    arrays = np.random.default_rng(0).random((5, 64, 32), np.float32)
    assert_bound_runs_are_right(session, stream, [({"x": x}, [-np.tile(x, (2, 1)).T]) for x in arrays])
    del session


def forget_kernels():
    """As happens when a long-lived process has used enough others."""
    compiler._recent.clear()
    store.shared.cache_clear()
    gc.collect()


def test_a_captured_array_function_outlives_the_caches():
    cp, x = cupy(), np.arange(3 * 5 * 7, dtype=np.int16).reshape(3, 5, 7)
    with cp.cuda.Stream(non_blocking=True) as stream, cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc):
        on_device = cp.asarray(x)
        ort_ops.tile(on_device, [2, 3, 2])  # Leaves the output's memory in the pool: a capture cannot allocate.
        stream.begin_capture()
        y = ort_ops.tile(on_device, [2, 3, 2])
        graph = stream.end_capture()
        forget_kernels()
        on_device.set(-x)
        graph.launch()
        models.assert_same([y.get()], [np.tile(-x, (2, 3, 2))])


def test_a_captured_node_outlives_its_plan(monkeypatch):
    monkeypatch.setattr(gpu := driver.gpu(0), "captured", set())
    calls, expected = calls_that_never_wait(0)
    model, stream = workload.model_bytes(calls, "native"), cupy().cuda.Stream(non_blocking=True)
    session = workload.open_session(model, workload.options_for("cuda"), "cuda", **provider_options(stream))
    assert_bound_runs_are_right(session, stream, [(feeds_of(calls), expected)] * 4)
    assert len(gpu.captured) >= len(calls)
    del session


@pytest.mark.parametrize("op", [ops.WhereIndex(), ops.OneHot(3)], ids=["WhereIndex", "OneHot"])
def test_a_node_that_waits_says_so_at_capture(op):
    expected = run_numpy(op, [x := np.arange(3)])
    call, stream = Call(op, [x], [expected[0].dtype]), cupy().cuda.Stream(non_blocking=True)
    model, options = workload.model_bytes([call], "native"), workload.options_for("cuda")
    session = workload.open_session(model, options, "cuda", **provider_options(stream))
    with pytest.raises(Exception, match=r"node 'call/0': it must wait .* or turn enable_cuda_graph off") as failure:
        assert_bound_runs_are_right(session, stream, [(feeds_of([call]), expected)] * 4)
    del failure, session
    models.assert_same(workload.open_session(model, options, "cuda").run(None, feeds_of([call])), expected)


def test_a_second_device_is_honoured(monkeypatch):
    cp = cupy()
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")
    ordinals, function = set(), compiler.function
    monkeypatch.setattr(compiler, "function", lambda gpu, *rest: ordinals.add(gpu.ordinal) or function(gpu, *rest))
    calls, expected = workload.good(5, "native")
    model = workload.model_bytes(calls, "native")
    session = workload.open_session(model, workload.options_for("cuda"), "cuda", device_id="1")
    for _ in ("recorded", "replayed"):
        models.assert_same(session.run(None, feeds_of(calls)), expected)
    with cp.cuda.Device(1):
        x = cp.asarray(np.arange(4))
    with cp.cuda.Device(0):
        y = ort_ops.tile(x, [2])
    assert (y.device.id, y.get().tolist(), ordinals) == (1, [0, 1, 2, 3] * 2, {1})
