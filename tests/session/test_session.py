"""`InferenceSession` stands in for ONNX Runtime's own."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest

import ort_ops
from ort_ops.cuda import driver, preparation
from ort_ops.errors import DeviceError, FileError
from ort_ops.runtime import native
from ort_ops.session import ort_options
from tests.support import models, stored_weights

CUDA = ["CUDAExecutionProvider"]
LEVELS = onnxruntime.GraphOptimizationLevel

# A region to fuse, with an overridable initializer in it.
TEXT = """g (float[batch,512] x, float[1] bias) => (int32[1024,batch] y) <int64[2] r = {1, 2}, float[1] bias = {1}> {
    t = Tile(x, r) u = Transpose(t) s = Add(u, bias) n = Neg(s) y = Cast<to = 6>(n)
}"""
X = np.arange(1024, dtype=np.float32).reshape(2, 512)


def expected(bias=1):
    return [-(np.tile(X, (1, 2)).T + bias).astype(np.int32)]


@pytest.fixture
def source():
    model = models.parse(TEXT)
    model.producer_name, model.doc_string, model.domain, model.model_version = "demo", "keep me", "my.domain", 7
    model.graph.doc_string = "and me"
    model.metadata_props.add(key="labels", value="cat,dog")
    return model.SerializeToString()


def test_it_runs_and_describes_the_model_as_stock_does(source, providers, setting):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        session = ort_ops.InferenceSession(source, providers=providers)
    stock = onnxruntime.InferenceSession(source, providers=providers)

    assert isinstance(session, onnxruntime.InferenceSession)
    assert (len(session.report.regions), session.report.notes) == (int(setting != "cpu"), [])
    models.assert_same(session.run(None, {"x": X}), expected())
    models.assert_same(session.run(None, {"x": X, "bias": np.array([5], np.float32)}), expected(5))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(str, getattr(session, method)())) == list(map(str, getattr(stock, method)()))
    for field in (
        "producer_name",
        "description",
        "graph_name",
        "graph_description",
        "domain",
        "version",
        "custom_metadata_map",
    ):
        assert getattr(session.get_modelmeta(), field) == getattr(stock.get_modelmeta(), field)
    assert session.get_providers() == stock.get_providers()


@pytest.mark.parametrize("write", [stored_weights.write, stored_weights.write_as_hub_cache])
def test_it_loads_external_data_and_what_stock_cannot(tmp_path, monkeypatch, providers, write):
    path = write(tmp_path / "source")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    session = ort_ops.InferenceSession(path, models.quiet_options(), providers)
    assert not list((tmp_path / "temporary").iterdir())
    assert not session.report.notes
    assert "OneHot" in [decision.op_type for decision in session.report.taken]
    models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


def test_it_loads_a_rewritten_file_with_external_data(tmp_path, providers):
    (path,) = ort_ops.rewrite(stored_weights.write(tmp_path), select="all").save(tmp_path / "rewritten.onnx")
    session = ort_ops.InferenceSession(path, models.quiet_options(), providers)
    assert not session.report.notes
    models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


def test_before_ir_version_4_an_initializer_is_no_input(providers):
    model = models.parse(TEXT.replace("float[1] bias) =>", "float[1] bias, int64[2] r) =>"), opset=9, ir_version=3)
    session = ort_ops.InferenceSession(model.SerializeToString(), models.quiet_options(), providers)
    assert ([value.name for value in session.get_inputs()], session.report.notes) == (["x"], [])
    models.assert_same(session.run(None, {"x": X}), expected())


def test_the_callers_options_are_honoured_and_left_as_they_were(source, providers):
    options = models.quiet_options()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_session_config_entry("my.key", "mine")

    def open_and_run(_):
        session = ort_ops.InferenceSession(source, options, providers)
        models.assert_same(session.run(None, {"x": X}), expected())
        return session

    with ThreadPoolExecutor(3) as pool:
        sessions = list(pool.map(open_and_run, range(3)))
    assert sessions[0].get_inputs()[0].shape == [2, 512]
    for seen in (options, sessions[0].get_session_options()):
        assert (seen.graph_optimization_level, seen.optimized_model_filepath) == (LEVELS.ORT_ENABLE_ALL, "")
        assert ort_options.entry(seen, "my.key") == "mine"
        assert ort_options.entry(seen, "session.disable_prepacking") is None


def test_profiling_writes_one_file_which_shows_our_nodes(source, providers, setting, tmp_path):
    options = models.quiet_options()
    ort_ops.register(options, "cpu")  # The session's copy of these must get the domain all the same.
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort_ops.InferenceSession(source, options, providers)
    session.run(None, {"x": X})
    name = session.end_profiling()
    (profile,) = tmp_path.iterdir()
    ran = {(e["args"].get("op_name"), e["args"].get("provider")) for e in json.loads(profile.read_text())}
    assert str(profile) == name
    assert (("Fused", providers[0]) in ran) == (setting != "cpu")


def test_the_optimised_model_is_saved_where_the_options_say(tmp_path, providers):
    options = models.quiet_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort_ops.InferenceSession(stored_weights.write(tmp_path), options, providers)
    session = ort_ops.InferenceSession(tmp_path / "saved.onnx", models.quiet_options(), providers)
    models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


def test_set_providers_starts_again_from_the_original(source, providers, monkeypatch):
    session = ort_ops.InferenceSession(source, models.quiet_options(), providers)
    monkeypatch.undo()
    session.set_providers(models.CPU)
    assert (session.get_providers(), session.report.regions) == (models.CPU, [])
    models.assert_same(session.run(None, {"x": X}), expected())


def test_the_callers_own_library_still_runs(providers):
    model = models.parse(
        """g (string[1] s, int32[1] i) => (string[1] u, int32[1,2] y) <int32 d = {2}, int32[2] v = {0, 1}> {
            u = ai.onnx.contrib.StringUpper(s) y = OneHot(i, d, v)
        }""",
        imports=', "ai.onnx.contrib" : 1',
    )
    options = models.quiet_options()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    for _ in range(2):
        session = ort_ops.InferenceSession(model.SerializeToString(), options, providers)
        u, y = session.run(None, {"s": np.array(["a"]), "i": np.array([1], np.int32)})
        assert (u.tolist(), y.tolist()) == (["A"], [[0, 1]])


def test_weights_that_the_options_supply_are_used(tmp_path, providers):
    model = models.parse("g (float[20000] x) => (int32[20000] y) { s = Add(x, w) n = Neg(s) y = Cast<to = 6>(n) }")
    weights = model.graph.initializer.add(name="w", data_type=1, dims=[20_000], data_location=1)
    weights.external_data.add(key="location", value="absent.bin")
    options, value = models.quiet_options(), onnxruntime.OrtValue.ortvalue_from_numpy(stored_weights.WEIGHTS)
    options.add_external_initializers(["w"], [value])
    session = ort_ops.InferenceSession(model.SerializeToString(), options, providers)
    (y,) = session.run(None, {"x": np.zeros(20_000, np.float32)})
    np.testing.assert_array_equal(y, -stored_weights.WEIGHTS)


@pytest.mark.parametrize("arguments", [{}, {"select": "all"}, {"select": "all", "target": "extensions"}], ids=str)
def test_a_rewritten_file_loads(source, providers, arguments):
    rewritten = ort_ops.rewrite(source, **arguments).model.SerializeToString()
    models.assert_same(ort_ops.InferenceSession(rewritten, providers=providers).run(None, {"x": X}), expected())


def test_a_rules_node_in_extensions_form_runs_as_the_users_operator(providers):
    @ort_ops.custom_op("test::Marked", outputs=lambda x: [(x.shape, x.dtype)])
    def marked(x, out):
        out[...] = 7  # Not what the pattern gives, which tells the operator from the body.

    model = models.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    stored = ort_ops.rewrite(model, "extensions", rules=[ort_ops.Rule(lambda g, x: g.op("Neg", x), marked)]).model
    session = ort_ops.InferenceSession(stored.SerializeToString(), providers=providers)
    assert (session.run(None, {"x": X[0, :2]})[0].tolist(), session.report.notes) == ([7, 7], [])


def test_on_the_cpu_a_fused_node_runs_as_its_body(source, tmp_path):
    rewritten = ort_ops.rewrite(source).model
    options = models.quiet_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort_ops.InferenceSession(rewritten.SerializeToString(), options, models.CPU)
    assert (models.ours(rewritten), models.ours(onnx.load(tmp_path / "saved.onnx"))) == (["Fused"], [])


@pytest.mark.parametrize("setting", ["cuda's steps on the cpu"])
def test_a_region_that_does_not_compile_is_put_back(source, providers, monkeypatch):
    monkeypatch.setattr(
        preparation,
        "prepare",
        lambda nodes, device_id: preparation.Prepared({}, {node.name: DeviceError("no luck") for node in nodes}),
    )
    with pytest.warns(RuntimeWarning, match="original nodes.*no luck"):
        session = ort_ops.InferenceSession(source, providers=providers)
    assert (session.report.regions, session.report.taken, len(session.report.declined)) == ([], [], 2)
    models.assert_same(session.run(None, {"x": X}), expected())


def test_it_warns_when_our_kernels_cannot_use_cuda(source, monkeypatch):
    monkeypatch.setattr(driver, "why_unusable", lambda: "NVRTC is missing. Install it.")
    with pytest.warns(RuntimeWarning) as heard:
        session = ort_ops.InferenceSession(source, models.quiet_options(), [*CUDA, *models.CPU])
    messages = " ".join(str(warning.message) for warning in heard)
    assert "NVRTC is missing" in messages
    assert ("runs on the CPU" in messages) == (session.get_providers() == models.CPU)
    models.assert_same(session.run(None, {"x": X}), expected())


def test_without_the_bridge_the_extensions_route_runs_what_stock_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "why_unavailable", lambda: "the bridge was not built.")
    session = ort_ops.InferenceSession(stored_weights.write(tmp_path), providers=models.CPU)
    assert session.report.target == "extensions"
    models.assert_same(session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


def test_an_ort_format_model_runs_as_it_is(source, tmp_path):
    options = models.quiet_options()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(source, options, models.CPU)
    session = ort_ops.InferenceSession(tmp_path / "model.ort", providers=models.CPU)
    assert "ORT format" in session.report.notes[0]
    models.assert_same(session.run(None, {"x": X}), expected())


def test_a_missing_file_is_named(tmp_path, providers):
    with pytest.raises(FileError, match=r"absent\.onnx"):
        ort_ops.InferenceSession(tmp_path / "absent.onnx", providers=providers)


@pytest.mark.gpu
def test_provider_options_reach_the_session(source):
    given = {"device_id": 0, "use_tf32": 0}
    for arguments in (([(CUDA[0], given)],), (CUDA, [given])):
        session = ort_ops.InferenceSession(source, None, *arguments)
        assert session.get_provider_options()[CUDA[0]]["use_tf32"] == "0"
        assert session.report.regions


@pytest.mark.gpu
def test_a_node_that_stock_moves_to_the_cpu_stays_on_the_gpu():
    text = "g (bool[2,2] x) => (bool[2,4] y) <int64[2] r = {1, 2}> { y = Tile(x, r) }"
    options = models.quiet_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort_ops.InferenceSession(models.parse(text).SerializeToString(), options, CUDA)
    x = np.eye(2, dtype=bool)
    models.assert_same(session.run(None, {"x": x}), [np.tile(x, (1, 2))])


def test_it_loads_where_no_temporary_folder_can_be_made(source, providers, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    session = ort_ops.InferenceSession(source, providers=providers)
    models.assert_same(session.run(None, {"x": X}), expected())


def test_a_model_that_only_onnx_runtime_can_read_runs_as_it_is():
    model = models.parse("g (float[2] x) => (int32[2] y) { [name] y = Cast<to = 6>(x) }")
    content = model.SerializeToString().replace(b"name", b"\xff\xfe\xfd\xfc")
    session = ort_ops.InferenceSession(content, providers=models.CPU, select="all")
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [1, 2]
    assert "Not rewritten" in session.report.notes[0]
