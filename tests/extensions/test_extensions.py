"""The extensions route, in plain ONNX Runtime sessions whose models have no bodies to fall back on."""

import contextlib
import logging
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest
from onnx import helper

import ort_ops
from ort_ops import dtypes
from ort_ops.cli import running
from ort_ops.errors import InvalidInput, Unavailable
from ort_ops.extensions import carriers, python_ops

CPU = ["CPUExecutionProvider"]
SPLIT = """
<ir_version: 8, opset_import: ["" : 18]>
g (float[n] x, int64[2] sections) => (float[a] head, float[b] tail) {
    ["head/split"] head, rest = Split (x, sections)
    tail = Neg (rest)
}
"""


def kernels_only(model):
    model = onnx.parser.parse_model(model) if isinstance(model, str) else model
    result = ort_ops.rewrite(model, target="extensions", select="all").model
    assert any(node.domain == python_ops.DOMAIN for node in result.graph.node)
    del result.functions[:]
    return result


def open_session(model, device="cpu", options=None):
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    python_ops.register(options, device)
    providers = ["CUDAExecutionProvider"] if device == "cuda" else CPU
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def one_node(node, inputs, output_dtype, opset):
    graph = helper.make_graph(
        [node],
        "g",
        [helper.make_tensor_value_info(name, dtypes.ONNX_CODE[a.dtype], a.shape) for name, a in inputs.items()],
        [helper.make_tensor_value_info(name, dtypes.ONNX_CODE[output_dtype], None) for name in node.output],
    )
    return kernels_only(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10))


def split_feeds(size, first):
    return {"x": np.arange(size, dtype=np.float32), "sections": np.array([first, 2])}


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL - dtypes.FLOAT8S - {dtypes.BOOL}, key=str), ids=str)
def test_tile_keeps_every_bit(dtype, device):
    # For the 16-bit floats this is every value, with each NaN and -0.0.
    x = np.tile(np.arange(1 << 16, dtype=np.uint16), 4).view(dtype)
    feeds = {"x": x, "repeats": np.array([2])}
    model = one_node(helper.make_node("Tile", ["x", "repeats"], ["y"]), feeds, dtype, opset=13)

    y = running.run(open_session(model, device), feeds)["y"]

    assert (y.dtype, y.tobytes()) == (dtype, x.tobytes() * 2)


@pytest.mark.parametrize(
    ("saturate", "bits"), [(1, [0x7B, 0xFB, 0x80, 0x3C]), (0, [0x7C, 0xFC, 0x80, 0x3C])], ids=["saturating", "not"]
)
def test_cast_to_float8_honours_saturate(saturate, bits, device):
    feeds = {"x": np.array([1e6, -np.inf, -0.0, 1.0], np.float32)}
    node = helper.make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT8E5M2, saturate=saturate)
    model = one_node(node, feeds, dtypes.from_onnx(onnx.TensorProto.FLOAT8E5M2), opset=19)

    assert running.run(open_session(model, device), feeds)["y"].view(np.uint8).tolist() == bits


def test_split_gives_a_thousand_outputs(device):
    feeds = {"x": np.arange(3000, dtype=np.float16)}
    node = helper.make_node("Split", ["x"], [f"y{i}" for i in range(1000)])

    parts = open_session(one_node(node, feeds, dtypes.FLOAT16, opset=11), device).run(None, feeds)

    np.testing.assert_array_equal(np.stack(parts), feeds["x"].reshape(1000, 3), strict=True)


def test_an_error_names_the_node_and_values_and_the_session_runs_on(device):
    session = open_session(kernels_only(SPLIT), device)

    with pytest.raises(Exception, match=r"Split node 'head/split': sections \(4, 2\) add up to 6, .* has size 5"):
        session.run(None, split_feeds(5, 4))

    assert [part.tolist() for part in session.run(None, split_feeds(5, 3))] == [[0, 1, 2], [-3, -4]]


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_each_thread_gets_its_own_result_or_error(mode, device):
    options = onnxruntime.SessionOptions()
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    session = open_session(kernels_only(SPLIT), device, options)

    def run(size):
        if size % 10:
            assert session.run(["tail"], split_feeds(size, size - 2))[0].tolist() == [2 - size, 1 - size]
        else:
            with pytest.raises(Exception, match=f"has size {size}\\."):
                session.run(None, split_feeds(size, size))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(3, 203)))


def test_run_async_gives_each_callback_its_own_error():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session, answers = open_session(kernels_only(SPLIT), "cpu", options), queue.Queue()
    feeds = {size: split_feeds(size, size - 2 * (size % 2)) for size in range(3, 23)}

    for size, feed in feeds.items():
        session.run_async(
            ["head"], feed, lambda out, size, error: answers.put((size, [len(y) for y in out], error)), size
        )

    for size, lengths, error in (answers.get(timeout=60) for _ in feeds):
        assert (lengths, error) == ([size - 2], "") if size % 2 else f"has size {size}." in error


def test_more_axes_than_numpy_has_is_an_error():
    model = kernels_only("""
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[1] x, int64[n] shape) => (int32[1] y) <int64[1] flat = {1}> {
            deep = Reshape (x, shape)
            cast = Cast <to = 6> (deep)
            y = Reshape (cast, flat)
        }""")

    with pytest.raises(Exception, match="64"):
        open_session(model).run(None, {"x": np.ones(1, np.float32), "shape": np.ones(70, np.int64)})


@pytest.mark.parametrize(
    "call",
    [b"", b"\xff\xfe", b"[]", b'{"node":1}', b'{"node":"n","attributes":{"axis":[]},"outputs":2}', b"[" * 100_000],
    ids=lambda call: repr(call[:12]),
)
def test_a_damaged_call_is_an_error(call):
    model = kernels_only(SPLIT)
    constant = next(node for node in model.graph.node if node.op_type == "Constant")
    constant.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.frombuffer(call, np.uint8)))

    with pytest.raises(Exception, match="Split node"):
        open_session(model).run(None, split_feeds(5, 3))


def test_an_output_declared_with_another_type_is_an_error():
    model = kernels_only(SPLIT)
    for value in (*model.graph.output, *model.graph.value_info):
        if value.name == "head":
            value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE

    with pytest.raises(Exception, match="declared as float64"):
        open_session(model).run(None, split_feeds(5, 3))


def test_a_string_input_is_an_error():
    node = helper.make_node(carriers.PACK, ["x"], ["data", "layout"], domain=carriers.DOMAIN)
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.STRING, [1])]
    graph = helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info("data", 2, None)])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(carriers.DOMAIN, 1)]

    with pytest.raises(Exception, match="not supported"):
        open_session(helper.make_model(graph, opset_imports=opsets, ir_version=8)).run(None, {"x": np.array(["a"])})


@pytest.mark.parametrize("steps", ["library", "register register", "library register"])
def test_the_ops_run_however_the_library_is_loaded(steps):
    python_ops.register(onnxruntime.SessionOptions(), "cpu")
    options = onnxruntime.SessionOptions()
    for step in steps.split():
        if step == "library":
            options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
        else:
            python_ops.register(options, "cpu")

    session = onnxruntime.InferenceSession(kernels_only(SPLIT).SerializeToString(), options, providers=CPU)

    assert session.run(["head"], split_feeds(4, 2))[0].tolist() == [0, 1]


def test_threads_may_register_the_same_options(monkeypatch):
    knows, both_looked = python_ops._knows, threading.Barrier(2)

    def slowly(*arguments):
        answer = knows(*arguments)
        with contextlib.suppress(threading.BrokenBarrierError):
            both_looked.wait(0.2)
        return answer

    monkeypatch.setattr(python_ops, "_knows", slowly)
    options = onnxruntime.SessionOptions()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(python_ops.register, [options] * 2, ["cpu"] * 2))

    session = onnxruntime.InferenceSession(kernels_only(SPLIT).SerializeToString(), options, providers=CPU)
    assert session.run(["head"], split_feeds(4, 2))[0].tolist() == [0, 1]


def test_register_leaves_no_file_behind(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")

    for _ in range(2):
        python_ops.register(options, "cpu")

    assert options.enable_profiling
    assert not list(tmp_path.iterdir())


LATE_IMPORT = """
import sys, numpy as np, onnx, onnxruntime as ort, onnxruntime_extensions as ext
ext.onnx_op(op_type="Twice")(lambda x: 2 * x)
own = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 18, "ai.onnx.contrib" : 1]>
    g (float[1] x) => (float[1] y) { y = ai.onnx.contrib.Twice (x) }''').SerializeToString()
early_options, options = ort.SessionOptions(), ort.SessionOptions()
early_options.register_custom_ops_library(ext.get_library_path())
early = ort.InferenceSession(own, early_options)

from ort_ops.extensions import python_ops
python_ops.register(options, "cpu")
python_ops.register(early_options, "cpu")
sessions = [early, ort.InferenceSession(own, options)]
ours = ort.InferenceSession(sys.stdin.buffer.read(), options)
x = np.ones(1, np.float32)
print([s.run(None, {"x": x})[0].item() for s in sessions], ours.run(None, {"x": x, "sections": np.array([1, 0])})[0])
"""


def test_a_late_import_works_beside_the_users_own_ops_and_exits_cleanly():
    model = kernels_only(SPLIT).SerializeToString()

    done = subprocess.run([sys.executable, "-c", LATE_IMPORT], input=model, capture_output=True, check=True)

    assert done.stdout == b"[2.0, 2.0] [1.]\n"
    assert b"Import ort_ops first" in done.stderr


def test_without_a_gpu_the_default_is_numpy_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(python_ops.cupy_arrays, "why_unusable", lambda: "the test hid the GPU. Show it.")

    with caplog.at_level(logging.WARNING):
        python_ops.register(onnxruntime.SessionOptions())

    assert python_ops.current_device() == "cpu"
    assert "NumPy" in caplog.text and "the test hid the GPU" in caplog.text
    with pytest.raises(Unavailable, match="Show it"):
        python_ops.register(onnxruntime.SessionOptions(), "cuda")
    with pytest.raises(InvalidInput, match="'tpu'"):
        python_ops.register(onnxruntime.SessionOptions(), "tpu")


@pytest.mark.gpu
def test_on_cuda_the_kernels_compute(monkeypatch):
    monkeypatch.delattr(python_ops.execute, "run_numpy")

    assert open_session(kernels_only(SPLIT), "cuda").run(["head"], split_feeds(4, 2))[0].tolist() == [0, 1]
