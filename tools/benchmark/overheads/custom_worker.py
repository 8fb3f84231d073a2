"""What a worker measures of users' operators."""

import functools
from typing import Any

import cupy
import numpy as np
import onnxruntime as ort

import ort_ops
from tools.benchmark.harness.sessions import DeviceRun, open_session, quiet_options
from tools.benchmark.harness.wall_time import take_turns

_CHAINS = (5, 55)
_LARGE_ELEMENTS = 64 * 2**20 // 4
_THREADS = 256
_SOURCE = """extern "C" __global__ void negate(const float4* x, float4* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) {
        const float4 v = x[i];
        out[i] = make_float4(-v.x, -v.y, -v.z, -v.w);
    }
}"""

_raw = cupy.RawKernel(_SOURCE, "negate")
_elementwise = cupy.ElementwiseKernel("float32 x", "float32 y", "y = -x", "negate")


def _launch(x: Any, out: Any) -> None:
    count = x.size // 4
    _raw((-(-count // _THREADS),), (_THREADS,), (x, out, np.int32(count)))


def _defined(name: str, body: Any) -> Any:
    return ort_ops.custom_op(f"benchmark::{name}", outputs=lambda x: [(x.shape, x.dtype)])(body)


_OPERATORS = {
    "stock Neg": "Neg",
    "empty": _defined("Empty", lambda x, out: None),
    "RawKernel": _defined("Raw", _launch),
    "ElementwiseKernel": _defined("Elementwise", lambda x, out: _elementwise(x, out)),
}


def tiny_calls() -> dict[str, float]:
    x, (short, long) = np.arange(16, dtype=np.float32), _CHAINS
    runs = {f"{name} {n}": _chain(op, n, x) for name, op in _OPERATORS.items() for n in _CHAINS}
    for name in _OPERATORS.keys() - {"empty"}:
        np.testing.assert_array_equal(runs[f"{name} {long}"].outputs()[0], -x)
    us = take_turns(runs, rounds=5)
    return {name: (us[f"{name} {long}"] - us[f"{name} {short}"]) / (long - short) for name in _OPERATORS}


def large_call() -> dict[str, float]:
    """A chain gives the cost of a node without that of the run around it."""
    x = np.random.default_rng(0).random(_LARGE_ELEMENTS, np.float32)
    source, target, stream = cupy.asarray(x), cupy.empty(x.shape, x.dtype), cupy.cuda.get_current_stream()

    def bare(count: int) -> None:
        for _ in range(count):
            _launch(source, target)
        stream.synchronize()

    runs = {"one node": _chain(_OPERATORS["RawKernel"], 1, x), "chain": _chain(_OPERATORS["RawKernel"], 11, x)}
    np.testing.assert_array_equal(runs["chain"].outputs()[0], -x)
    us = take_turns(runs | {f"bare {n}": functools.partial(bare, n) for n in (1, 11)}, rounds=10)
    return {
        "bare": (us["bare 11"] - us["bare 1"]) / 10,
        "ort_ops, a node in a chain": (us["chain"] - us["one node"]) / 10,
        "one bare launch on an idle device": us["bare 1"],
        "a whole run of a one-node model": us["one node"],
    }


def _chain(op: Any, length: int, x: np.ndarray) -> DeviceRun:
    graph = ort_ops.GraphBuilder()
    value = graph.input("x", x.dtype, x.shape)
    for _ in range(length):
        value = graph.op(op, value)
    options = quiet_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort_ops.register(options)
    return DeviceRun(open_session(graph.build({"y": value}).SerializeToString(), options), {"x": x})
