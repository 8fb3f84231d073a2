"""A session's weights stay where the model has them."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import FileError
from ort_ops.passes import pipeline
from ort_ops.storage import raw_proto
from tests.support import models

STEPS = "cuda's steps on the cpu"
fusing = pytest.mark.parametrize("setting", [STEPS, pytest.param("cuda", marks=pytest.mark.gpu)])
N = 128
W = np.random.default_rng(0).integers(-9, 9, (N, N)).astype(np.float32)
FEEDS = {"x": np.eye(N, dtype=np.float32)}
EXPECTED = [np.abs(FEEDS["x"] + W - W.T + W), np.linalg.det(np.triu(W, 1) + FEEDS["x"]).astype(np.float32)]


def model_with_weights(padding=0):
    """A region reads `a` and `c`, ORT folds `b`, and a stock node reads `d`. `padding` shifts them all."""
    model = models.parse(f"""g (float[n,{N}] x) => (float[n,{N}] y, float z) {{
        t = Transpose(b) u = Neg(t) p = Add(x, a) q = Add(p, u) r = Add(q, c) y = Abs(r)
        both = Mean(d, x) z = Det(both)
    }}""")
    constant = onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(W))
    model.graph.node.insert(0, constant)
    arrays = {"a": W, "b": W, "d": np.triu(W, 1) + FEEDS["x"]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    model.doc_string = "." * (1 + padding)
    return model


def inline_in(session):
    return len(onnx.load_from_string(session.started_on).SerializeToString()) // W.nbytes


@pytest.fixture(autouse=True)
def remembered(monkeypatch):
    start = ort_ops.InferenceSession._start

    def remembering(session, request, loadable):
        session.started_on = loadable.model
        start(session, request, loadable)

    monkeypatch.setattr(ort_ops.InferenceSession, "_start", remembering)


@fusing
@pytest.mark.parametrize("padding", range(4))
def test_those_in_the_file_are_read_there_at_any_alignment(tmp_path, providers, padding):
    onnx.save(model_with_weights(padding), tmp_path / "blob")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to("../blob")
    session = ort_ops.InferenceSession(tmp_path / "snapshot" / "m.onnx", providers=providers, keep=["Mean"])
    models.assert_same(session.run(None, FEEDS), EXPECTED)
    assert inline_in(session) == 1


@fusing
@pytest.mark.parametrize("name", ["a..b.onnx", "a\\b ü.onnx", "\udcff.onnx", "hard link", "memory"])
def test_the_file_may_have_any_name_or_none(tmp_path, providers, name):
    path, content = tmp_path / name, model_with_weights().SerializeToString()
    with open(os.memfd_create("model"), "wb") as unnamed:
        if name == "memory":
            path = Path(f"/proc/self/fd/{unnamed.fileno()}")
        path.write_bytes(content)
        if name == "hard link":
            os.link(path, tmp_path / "other")
        models.assert_same(ort_ops.InferenceSession(path, providers=providers).run(None, FEEDS), EXPECTED)


@fusing
def test_one_that_a_stock_node_reads_outlasts_the_file(tmp_path, providers):
    onnx.save(model_with_weights(), path := tmp_path / "m.onnx")
    session = ort_ops.InferenceSession(path, providers=providers, keep=["Mean"])
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    models.assert_same(session.run(["z"], FEEDS), EXPECTED[1:])


@fusing
def test_those_in_bytes_are_copied_once_and_never_parsed(providers, monkeypatch):
    content, parsed, parse = model_with_weights().SerializeToString(), [], ort_ops.storage.files._parse
    monkeypatch.setattr("ort_ops.storage.files._parse", lambda part, what: parsed.append(part) or parse(part, what))
    session = ort_ops.InferenceSession(content, providers=providers)
    models.assert_same(session.run(None, FEEDS), EXPECTED)
    assert parsed and max(map(len, parsed)) < W.nbytes // 4

    graph, view = raw_proto.without_weights(content), memoryview(content)
    tracemalloc.start()
    whole = raw_proto.relocated(graph, lambda each: view[int(each.record[b"offset"]) :][: W.nbytes])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (onnx.load_from_string(whole), peak < 1.2 * len(content)) == (onnx.load_from_string(content), True)


@fusing
def test_a_file_that_is_replaced_during_the_load_is_an_error(tmp_path, providers, monkeypatch):
    onnx.save(model_with_weights(), path := tmp_path / "m.onnx")
    onnx.save(model_with_weights(padding=3), newer := tmp_path / "newer.onnx")
    run = pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *given: os.replace(newer, path) or run(*given))
    with pytest.raises(FileError, match="changed while it was loaded"):
        ort_ops.InferenceSession(path, providers=providers)


@fusing
@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_saved_model_is_portable_and_has_its_own_weights(tmp_path, providers, as_bytes):
    onnx.save(model_with_weights(), path := tmp_path / "m.onnx")
    options = models.quiet_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort_ops.InferenceSession(path.read_bytes() if as_bytes else path, options, providers)
    path.unlink()
    assert set(models.ours(onnx.load(tmp_path / "saved.onnx"))) == {"Fused"}
    models.assert_same(models.plain_session(tmp_path / "saved.onnx").run(None, FEEDS), EXPECTED)
