"""Builds small models, and runs them with the library and without it."""

import ctypes
import json
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ort_ops
from ort_ops import dtypes
from ort_ops.ops import names

DATA = Path(__file__).parent.parent / "data"
CPU = ["CPUExecutionProvider"]


def cases(file_name):
    return [json.loads(line) for line in (DATA / file_name).read_text().splitlines()]


def tensor(record):
    """The array of a {"dtype", "shape", "values"} record, in which NaN and the infinities are strings."""
    values = [float(value) if isinstance(value, str) else value for value in record["values"]]
    return np.array(values, dtypes.resolve(record["dtype"])).reshape(record["shape"])


def parse(text, opset=18, ir_version=10, imports=""):
    """A model from the ONNX text of its graph and functions."""
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}{imports}]>\n{text}')


def nodes(graph):
    """Every node, in subgraphs too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def ours(model):
    """The operators of the model's custom nodes, of either route."""
    return [names.operator_of(n.op_type) for n in nodes(model.graph) if n.domain in ("ort_ops", "ort_ops.ext")]


def quiet_options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Starting threads is most of the time that a tiny session takes.
    options.log_severity_level = 4
    return options


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)


def plain_session(model, optimise=True):
    """A CPU session that knows nothing of the library."""
    options = quiet_options()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(_source(model), options, CPU)


class Library:
    """Makes sessions that have both routes, on one device."""

    def __init__(self, device):
        self.providers = ["CUDAExecutionProvider"] if device == "cuda" else CPU
        self.options = quiet_options()
        ort_ops.register(self.options, device)

    def session(self, model):
        session = onnxruntime.InferenceSession(_source(model), self.options, self.providers, enable_fallback=False)
        assert session.get_providers()[0] == self.providers[0]
        return session

    def run(self, model, feeds):
        return run(self.session(model), feeds)


def run(session, feeds):
    """Like `session.run`, for the ml_dtypes types too."""
    values = {}
    for name, array in feeds.items():
        array = np.array(array, order="C")
        code = dtypes.ONNX_CODE[array.dtype]
        raw = array.view(dtypes.bits_of(array.dtype))
        values[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, code)
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cpu")
    session.run_with_iobinding(binding)
    return [_array(value) for value in binding.get_outputs()]


def _array(value):
    dtype, size = dtypes.from_onnx(value.element_type()), math.prod(value.shape())
    content = ctypes.string_at(value.data_ptr(), size * dtype.itemsize) if size else b""
    return np.frombuffer(content, dtype).reshape(value.shape())


def assert_same(actual, expected):
    """The same dtypes, shapes and bits, except that one NaN is as good as another."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        wanted = np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype in dtypes.FLOATS:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(wanted) | np.isnan(wanted))
        np.testing.assert_array_equal(got, wanted)
