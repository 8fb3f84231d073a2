"""Whatever stock's options, config entries and keywords say holds in our session too."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state

import ort_ops
from ort_ops import stock_ort
from ort_ops.cuda import driver
from ort_ops.passes import pipeline
from ort_ops.session import ort_options
from tests.support import models, stored_weights
from tests.support.releases import OLD_ORT, since

CUDA = ["CUDAExecutionProvider"]
FOLDER = "session.model_external_initializers_file_folder_path"
STEPS = "cuda's steps on the cpu"

# Stock has no kernel for this OneHot, so a model that holds it is rewritten for every provider.
HOT = "h = OneHot(i, d, v)"
HOT_CONSTANTS = "int32[1] i = {0}, int32 d = {2}, int32[2] v = {0, 1}"
X = np.arange(4, dtype=np.float32)


def chain(size=4, weight=None, hot=False):
    """y = -|x + w|, and w is all ones by default."""
    model = models.parse(
        f"""g (float[n,{size}] x) => (float[n,{size}] y{", int32[1,2] h" * hot}) <{HOT_CONSTANTS * hot}> {{
            s = Add(x, w) a = Abs(s) y = Neg(a) {HOT * hot}
        }}""".replace("<>", "")
    )
    weight = np.ones(size, np.float32) if weight is None else weight
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def save_with_external_w(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (tensor,) = [each for each in model.graph.initializer if each.name == "w"]
    (folder / "w.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "w.bin", 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def weight_of(session, size=4):
    """The w that a `chain` computes with."""
    return -session.run(["y"], {"x": np.zeros((1, size), np.float32)})[0][0]


def supply(options, way, weight):
    """Returns what must stay alive."""
    if way == "by name":
        value = onnxruntime.OrtValue.ortvalue_from_numpy(weight)
        options.add_external_initializers(["w"], [value])
        return value
    if not hasattr(options, "add_external_initializers_from_files_in_memory"):
        pytest.skip("This ONNX Runtime takes no files in memory.")
    content = weight.tobytes()
    options.add_external_initializers_from_files_in_memory(["./w.bin"], [content], [len(content)])
    return content


@pytest.mark.parametrize("way", ["by name", "files in memory"])
@pytest.mark.parametrize(("size", "hot"), [(1, False), (4, True), (20_000, False), (20_000, True)])
@pytest.mark.parametrize("file", ["stale", "absent"])
def test_supplied_external_data_is_used(tmp_path, providers, setting, capfd, way, size, hot, file):
    path = save_with_external_w(chain(size, hot=hot), tmp_path)
    if file == "absent":
        (tmp_path / "w.bin").unlink()
    weight, options = np.arange(size, dtype=np.float32) + 5, models.quiet_options()
    _alive = supply(options, way, weight)
    session = ort_ops.InferenceSession(path, options, providers)
    np.testing.assert_array_equal(weight_of(session, size), weight)
    assert (len(session.report.regions), session.report.notes) == (int(setting != "cpu"), [])
    assert ([value.name for value in session.get_inputs()], session.get_overridable_initializers()) == (["x"], [])
    assert hot or "overwritten" not in capfd.readouterr().err


@pytest.mark.parametrize("way", ["by name", "files in memory"])
def test_a_supplied_weight_that_the_optimiser_transposes_is_not_supplied_again(tmp_path, providers, way):
    weight = np.arange(128 * 128, dtype=np.float32).reshape(1, 128, 128)
    model = models.parse("""g (float[n,128,128] x) => (float[n,128,128] y) {
        t = Transpose<perm=[0,2,1]>(x) a = Add(t, w) r = Relu(a) y = Transpose<perm=[0,2,1]>(r)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(0 * weight, "w"))
    options = models.quiet_options()
    _alive = supply(options, way, weight)
    session = ort_ops.InferenceSession(save_with_external_w(model, tmp_path), options, providers)
    models.assert_same(session.run(None, {"x": 0 * weight}), [weight.transpose(0, 2, 1)])


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("hot", [False, True])
def test_the_folder_of_external_data_can_be_chosen(tmp_path, providers, as_bytes, hot):
    if OLD_ORT and not as_bytes:
        pytest.skip("stock ignores the folder for a model that it reads from a path")
    path = save_with_external_w(chain(hot=hot), tmp_path / "model")
    save_with_external_w(chain(weight=X), tmp_path / "data")
    options = models.quiet_options()
    options.add_session_config_entry(FOLDER, str(tmp_path / "data"))
    assert not ort_options.supplies_external_data(options)
    session = ort_ops.InferenceSession(path.read_bytes() if as_bytes else path, options, providers)
    np.testing.assert_array_equal(weight_of(session), X)
    _alive = supply(options, "by name", X)
    assert ort_options.supplies_external_data(options)


def sharing(name, array):
    options = models.quiet_options()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    options.add_initializer(name, value)
    return options, value


@pytest.mark.parametrize(("size", "hot"), [(1, False), (1, True), (4, False)])
def test_a_shared_initializer_is_no_constant_of_a_region(providers, setting, size, hot):
    weight = np.full(size, 5, np.float32)
    options, _alive = sharing("w", weight)
    session = ort_ops.InferenceSession(chain(size, hot=hot).SerializeToString(), options, providers)
    # Stock does not use a value in host memory for a weight that it keeps on the GPU.
    np.testing.assert_array_equal(weight_of(session, size), np.ones(size) if setting == "cuda" else weight)
    assert (len(session.report.regions), session.get_overridable_initializers()) == (int(setting != "cpu"), [])


def test_a_shared_initializer_that_stock_folds_is_folded_alike(providers):
    model = models.parse("""g (float[n] x) => (float[n] y) <float[1] w = {1}> {
        k = Neg(w) s = Add(x, k) a = Abs(s) y = Neg(a)
    }""").SerializeToString()
    options, _alive = sharing("w", np.float32([5]))
    expected = onnxruntime.InferenceSession(model, options, providers).run(None, {"x": X})
    models.assert_same(ort_ops.InferenceSession(model, options, providers).run(None, {"x": X}), expected)


@pytest.mark.filterwarnings("ignore:The model runs without a rewrite")
def test_a_shared_initializer_of_a_subgraph_keeps_the_model_as_it_is(providers, setting):
    model = models.parse("""g (float[n] x, bool c) => (float[n] y) {
        y = If<then_branch = a () => (float[n] p) <float[1] w = {1}> { s = Add(x, w) m = Abs(s) p = Neg(m) },
               else_branch = b () => (float[n] q) { q = Neg(x) }>(c)
    }""")
    options, _alive = sharing("w", np.float32([5]))
    session = ort_ops.InferenceSession(model.SerializeToString(), options, providers)
    models.assert_same(session.run(None, {"x": X, "c": np.array(True)}), [-(X + (1 if setting == "cuda" else 5))])
    assert "add_initializer gives 'w'" in session.report.notes[0]


@pytest.mark.filterwarnings("error")
def test_it_can_be_assigned_over_stocks(providers, setting, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", ort_ops.InferenceSession)
    opened, real = [], ort_ops.InferenceSession._open
    monkeypatch.setattr(ort_ops.InferenceSession, "_open", lambda *given: opened.append(real(*given)))
    ort_ops.register(models.quiet_options(), "cpu")
    session = onnxruntime.InferenceSession(chain(hot=True).SerializeToString(), providers=providers)
    assert (len(opened), len(session.report.regions), weight_of(session).tolist()) == (1, setting != "cpu", [1] * 4)


IN_A_NEW_PROCESS = """
import sys, numpy as np, onnxruntime, ort_ops
onnxruntime.InferenceSession = ort_ops.InferenceSession
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.set_denormal_as_zero", "1")
options.use_per_session_threads = False
onnxruntime.set_global_thread_pool_sizes(1, 1)
tiny = np.float32([1e-40])
session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), options, ["CPUExecutionProvider"])
print(len(session.report.taken), session.run(None, {"x": tiny})[0].view(np.int32))
"""


@since("1.23")
def test_probes_neither_fail_on_global_thread_pools_nor_lose_the_flush_of_subnormals():
    model = models.parse(f"""g (float[1] x) => (float[1] y, int32[1,2] h) <float[1] two = {{2}}, {HOT_CONSTANTS}> {{
        k = Sqrt(two) y = Mul(x, k) {HOT}
    }}""")
    done = subprocess.run(
        [sys.executable, "-c", IN_A_NEW_PROCESS], input=model.SerializeToString(), capture_output=True
    )
    assert done.stdout.strip() == b"1 [0]", done.stderr


@pytest.mark.parametrize("hot", [False, True])
def test_a_path_through_a_link_and_back_opens_stocks_file(tmp_path, providers, monkeypatch, hot):
    save_with_external_w(chain(hot=hot), tmp_path)
    save_with_external_w(chain(weight=X, hot=hot), tmp_path / "real")
    (tmp_path / "real" / "inner").mkdir()
    (tmp_path / "link").symlink_to("real/inner")
    monkeypatch.chdir(tmp_path)
    session = ort_ops.InferenceSession("link/../m.onnx", providers=providers)
    assert (weight_of(session).tolist(), session._model_path) == (X.tolist(), "link/../m.onnx")


def test_a_model_is_read_from_a_pipe(tmp_path, providers):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[chain(weight=X).SerializeToString()])
    writer.start()
    np.testing.assert_array_equal(weight_of(ort_ops.InferenceSession(tmp_path / "pipe", providers=providers)), X)
    writer.join()


@pytest.mark.parametrize("setting", [STEPS, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["add_provider", "add_provider_for_devices"])
@since("1.23")
def test_a_provider_in_the_options_is_used_with_a_warning(providers, way):
    options = models.quiet_options()
    if way == "add_provider":
        options.add_provider(providers[0], {})
    elif devices := [device for device in onnxruntime.get_ep_devices() if device.ep_name == providers[0]]:
        options.add_provider_for_devices(devices[:1], {})
    else:
        pytest.skip("ONNX Runtime lists no such device.")
    with pytest.warns(RuntimeWarning, match="Nothing is fused.*added to the options"):
        session = ort_ops.InferenceSession(chain(weight=X, hot=True).SerializeToString(), options)
    assert (session.get_providers()[0], weight_of(session).tolist()) == (providers[0], X.tolist())


@pytest.mark.parametrize(("name", "stated"), [("saved.ort", None), ("SAVED.ORT", None), ("saved.bin", "ORT")])
def test_a_model_that_is_saved_in_ort_format_loads(tmp_path, providers, name, stated):
    saving, loading = models.quiet_options(), models.quiet_options()
    saving.optimized_model_filepath = str(tmp_path / name)
    if stated:
        saving.add_session_config_entry("session.save_model_format", stated)
        loading.add_session_config_entry("session.load_model_format", stated)
    ort_ops.InferenceSession(stored_weights.write(tmp_path), saving, providers)
    assert (tmp_path / name).read_bytes()[4:8] == b"ORTM"
    for source in (tmp_path / name, (tmp_path / name).read_bytes()):
        session = ort_ops.InferenceSession(source, loading, providers)
        models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)
        assert ort_options.entry(session.get_session_options(), "session.load_model_format") == stated


def test_the_stated_format_outranks_the_files_name(tmp_path, providers):
    saving, loading = models.quiet_options(), models.quiet_options()
    saving.optimized_model_filepath = str(tmp_path / "saved.ort")
    saving.add_session_config_entry("session.save_model_format", "ONNX")
    saving.add_session_config_entry("session.optimized_model_external_initializers_file_name", "mine.bin")
    loading.add_session_config_entry("session.load_model_format", "ONNX")
    ort_ops.InferenceSession(stored_weights.write(tmp_path), saving, providers)
    assert (tmp_path / "mine.bin").stat().st_size >= stored_weights.WEIGHTS.nbytes
    session = ort_ops.InferenceSession(tmp_path / "saved.ort", loading, providers)
    models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("select", "stored_as", "rest"),
    [("profitable", None, CUDA), ("all", None, []), ("profitable", "native", CUDA), ("profitable", "extensions", [])],
)
def test_other_providers_get_standard_nodes_only(monkeypatch, select, stored_as, rest):
    model = models.parse(f"""g (float[4] x) => (float[2] a, float[2] b, int32[1,2] h) <{HOT_CONSTANTS}> {{
        a, b = Split<num_outputs = 2>(x) {HOT}
    }}""")
    model = ort_ops.rewrite(model, stored_as, "all").model if stored_as else model
    given, start = [], stock_ort.StockSession.__init__

    def on_the_cpu(session, model, options, providers=None, **kwargs):
        given.append(model)
        start(session, model, options, models.CPU, **kwargs)

    monkeypatch.setattr(stock_ort.StockSession, "__init__", on_the_cpu)
    monkeypatch.setattr(driver, "why_unusable", lambda: None)
    monkeypatch.setattr("ort_ops.cuda.libraries.load", lambda: None)
    session = ort_ops.InferenceSession(
        model.SerializeToString(), None, ["TensorrtExecutionProvider", *rest], select=select
    )
    assert {node.domain for node in onnx.load_from_string(given[-1]).graph.node} == {""}
    models.assert_same(session.run(None, {"x": X}), [X[:2], X[2:], np.int32([[1, 0]])])


@pytest.mark.parametrize("setting", [STEPS])
def test_an_entry_that_names_the_models_nodes_keeps_them(tmp_path, providers):
    options = models.quiet_options()
    options.add_session_config_entry("session.collect_node_memory_stats_to_file", "stats.csv")
    with pytest.warns(RuntimeWarning, match="Nothing is fused.*collect_node_memory_stats"):
        session = ort_ops.InferenceSession(save_with_external_w(chain(), tmp_path), options, providers)
    assert (session.report.regions, weight_of(session).tolist()) == ([], [1] * 4)


def test_a_compiled_model_is_asked_for_beside_the_source(tmp_path):
    options = models.quiet_options()
    options.add_session_config_entry("ep.context_enable", "1")
    session = ort_ops.InferenceSession(stored_weights.write(tmp_path), options, models.CPU)
    assert (
        session._sess.session_options.get_session_config_entry("ep.context_file_path") == f"{tmp_path}/model_ctx.onnx"
    )


def test_options_are_read_from_the_model(tmp_path, providers, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    model = chain(20_000, hot=True)
    model.metadata_props.add(key="ort_config", value=json.dumps({"session_options": {"intra_op_num_threads": 3}}))
    session = ort_ops.InferenceSession(save_with_external_w(model, tmp_path), None, providers)
    assert (session.get_session_options().intra_op_num_threads, weight_of(session, 20_000).min()) == (3, 1)


def test_disabled_optimisers_may_be_given_once(tmp_path, providers):
    model = models.parse(f"""g (float[1] x) => (float y, int32[1,2] h) <float[1] w = {{4}}, {HOT_CONSTANTS}> {{
        k = Hardmax(w) y = MatMul(x, k) {HOT}
    }}""")
    options = models.quiet_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort_ops.InferenceSession(
        model.SerializeToString(), options, providers, disabled_optimizers=iter(["ConstantFolding"])
    )
    assert "Hardmax" in [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node]


@since("1.23")
def test_a_load_can_be_cancelled_while_it_is_rewritten(providers, monkeypatch):
    options, run = models.quiet_options(), pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *given: options.set_load_cancellation_flag(True) or run(*given))
    with pytest.raises(_pybind_state.ModelLoadCanceled):
        ort_ops.InferenceSession(chain(hot=True).SerializeToString(), options, providers)


@pytest.mark.parametrize("fault", [KeyError, AssertionError, RuntimeError, OSError])
def test_a_fault_of_ours_raises(providers, monkeypatch, fault):
    def broken(*given, **named):
        raise fault("our fault")

    monkeypatch.setattr("ort_ops.shapes.infer", broken)
    with pytest.raises(fault, match="our fault"):
        ort_ops.InferenceSession(chain().SerializeToString(), providers=providers)


@pytest.mark.gpu
def test_a_bad_provider_option_falls_back_as_in_stock():
    providers, model = [(CUDA[0], {"no_such_option": 1})], chain(weight=X).SerializeToString()
    with pytest.warns(RuntimeWarning, match="runs on the CPU"), pytest.warns(RuntimeWarning, match="no_such_option"):
        session = ort_ops.InferenceSession(model, providers=providers)
    assert (session.report.regions, weight_of(session).tolist()) == ([], X.tolist())
    with pytest.raises(RuntimeError, match="no_such_option"):
        ort_ops.InferenceSession(model, providers=providers, enable_fallback=0)
