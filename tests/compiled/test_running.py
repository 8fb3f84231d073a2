"""A compiled folder in a stock session: its results, and what it says of bad input."""

import concurrent.futures
import ctypes

import numpy as np
import pytest
from onnxruntime import OrtValue

from tests.support import compiled, cuda_ops, emulator, engines, models
from tests.support.engines import assert_close, assert_like_stock, noise
from tests.support.kernels import on_kernels
from tests.support.user_ops import model_of


@pytest.fixture
def session(machine, sample_folder, tmp_path):
    if machine == "cuda":
        compiled.compiled(compiled.sample(), sample_folder := tmp_path / "out", machine, specialise=True)
    return compiled.session_on(machine, sample_folder)


@on_kernels
def test_every_size_runs_as_in_stock_and_sizes_that_recur_as_a_graph(machine, session):
    before = engines.counts()
    for rows, skipped in [(3, 3), (1, 5), (40, 1), (0, 1)]:
        compiled.assert_runs_the_sample(session.run, rows=rows, skipped=skipped)
    feeds = compiled.sample_feeds()
    for _ in range(40):
        compiled.assert_runs_the_sample(lambda *_: session.run(None, feeds))
    assert machine == "cuda" or engines.counts(before).replays


@on_kernels
def test_sizes_that_do_not_broadcast_are_named_and_the_session_runs_on(session):
    message = r"INVALID_ARGUMENT.* node '.*': in its Add step, shapes \(3, 8\) and \(5, 8\) do not broadcast"
    with pytest.raises(Exception, match=message):
        session.run(None, compiled.sample_feeds(3, 5))
    compiled.assert_runs_the_sample(session.run)


@on_kernels
def test_threads_share_a_session(session):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: compiled.assert_runs_the_sample(session.run, rows=n % 3 + 1), range(24)))


@on_kernels
def test_an_input_that_is_not_as_the_model_declares_is_described(machine, tmp_path):
    text = "g (float x) => (float[2] y) { [twice] y = ort_ops.Tile<repeats = [2]>(x) }"
    compiled.compiled(models.parse(text, imports=', "ort_ops" : 2'), tmp_path / "out", machine)
    session = compiled.session_on(machine, tmp_path / "out")
    with pytest.raises(
        Exception, match=r"'twice': its inputs are float32\[2, 3\], but it was compiled for float32\[\]"
    ):
        session.run(None, {"x": noise(2, 3)})


@on_kernels
def test_a_node_that_waits_for_the_gpu_runs_for_every_count_at_fixed_sizes(machine, tmp_path):
    text = """g (float[6, 7] x) => (int64[2, k] y) {
      zero = Constant<value = float {0}>()
      above = Greater(x, zero)
      y = NonZero(above) }"""
    report = compiled.compiled(model := models.parse(text), tmp_path / "out", machine)
    assert report.changed and not report.notes
    session = compiled.session_on(machine, tmp_path / "out")
    for x in (noise(6, 7), noise(6, 7) - 9, noise(6, 7) + 9):
        assert_like_stock(session, model, x=x)


@on_kernels
def test_an_index_that_the_gpu_finds_out_of_range_is_named(machine, tmp_path):
    text = "g (int64[3] x) => (float[3, 4] y) { [hot] y = ort_ops.OneHot<depth = 4>(x) }"
    compiled.compiled(models.parse(text, imports=', "ort_ops" : 2'), tmp_path / "out", machine)
    session = compiled.session_on(machine, tmp_path / "out")
    for index, cause in [(7, "index 7 is not below depth 4"), (-2, "index -2 is negative")]:
        with pytest.raises(Exception, match=f"OneHot node 'hot': {cause}"):
            session.run(None, {"x": np.int64([1, index, 0])})
    models.assert_same(session.run(None, {"x": np.int64([3, 0, 1])}), [np.eye(4, dtype=np.float32)[[3, 0, 1]]])


@on_kernels
def test_a_users_cuda_operator_ships_with_each_of_its_branches_and_refusals(machine, tmp_path):
    text = """g (float[n, m] x, float[k] bias) => (float[n, m] y) {
        [shift] shifted = test.Affine <gain = 3.0> (x, bias)
        kept = Relu (shifted)
        y, "" = test.LessSums (kept) }"""
    report = compiled.compiled(model_of(text), tmp_path / "out", machine)
    assert [len(engine.stages) for engine in report.engines] == [3]
    session = compiled.session_on(machine, tmp_path / "out")
    for rows in (2, 9):
        x = cuda_ops.whole_numbers(rows, 5)
        kept = np.maximum(3 * x + x[0], 0)
        assert_close(session.run(None, {"x": x, "bias": x[0]}), [kept - kept.sum(1, keepdims=True)])
    with pytest.raises(Exception, match=r"test::Affine node 'shift': .*the bias has shape \(4,\), but x \(9, 5\)"):
        session.run(None, {"x": x, "bias": x[0, :4]})


def test_the_callers_own_capture_needs_no_python_and_refuses_a_wait(sample_folder, tmp_path):
    text = "g (float[2, 3] x) => (float[2, 6] y) { y = ort_ops.Tile<repeats = [1, 2]>(x) }"
    compiled.compiled(models.parse(text, imports=', "ort_ops" : 2'), tmp_path / "out")
    lone, waiting = (compiled.session_on("emulator", folder) for folder in (tmp_path / "out", sample_folder))
    capturing, x = ctypes.c_int.in_dll(emulator.gpu().library, "capturing"), noise(2, 3)
    capturing.value = 1
    try:
        models.assert_same(lone.run(None, {"x": x}), [np.tile(x, (1, 2))])
        with pytest.raises(Exception, match="must wait for the GPU"):
            waiting.run(None, compiled.sample_feeds())
    finally:
        capturing.value = 0


@pytest.mark.gpu
def test_enable_cuda_graph_replays_a_compiled_model(tmp_path):
    compiled.compiled(model := engines.model_of(engines.CHAIN), tmp_path / "out", "cuda")
    session = compiled.session_of(tmp_path / "out", [("CUDAExecutionProvider", {"enable_cuda_graph": 1})])
    x, y, z = (OrtValue.ortvalue_from_numpy(noise(*shape), "cuda") for shape in [(3, 5), (3, 5), (3,)])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("z", z)
    for seed in range(5):
        x.update_inplace(feed := noise(3, 5, seed=seed))
        session.run_with_iobinding(binding)
        assert_close([y.numpy(), z.numpy()], models.plain_session(model).run(None, {"x": feed}))


@pytest.mark.gpu
def test_ptx_for_the_oldest_card_runs_on_this_one(tmp_path):
    compiled.compiled(model := engines.model_of(engines.CHAIN), tmp_path / "out", "cuda", ["sm_75"])
    session = compiled.session_on("cuda", tmp_path / "out")
    for shape in [(300, 500)] * 5:
        assert_like_stock(session, model, x=noise(*shape))
