"""What a worker measures of fixed costs: tiny nodes, new lengths, array functions and the extensions route."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

import ort_ops
from ort_ops.cuda.compiler import compile_count
from tools.benchmark.harness.sessions import DeviceRun, open_session, quiet_options
from tools.benchmark.harness.wall_time import elapsed_us, take_turns
from tools.benchmark.nodes import node_models
from tools.benchmark.nodes.workloads import Workload

_CHAIN_PAIRS = (5, 105)
_LARGE_ELEMENTS = 64 * 2**20 // 4
_CAST = Workload("", "cast", "float32", (_LARGE_ELEMENTS,), to="int32")

# Two nodes that give back the dtype and shape they took, and the constants they need.
_PAIRS: dict[str, tuple[Callable[[str, str, str], list[onnx.NodeProto]], dict[str, np.ndarray]]] = {
    "Cast, Cast": (
        lambda x, between, y: [
            helper.make_node("Cast", [x], [between], to=onnx.TensorProto.FLOAT),
            helper.make_node("Cast", [between], [y], to=onnx.TensorProto.INT64),
        ],
        {},
    ),
    "Tile, Split": (
        lambda x, between, y: [
            helper.make_node("Tile", [x, "repeats"], [between]),
            helper.make_node("Split", [between], [y, f"{y}_unused"], axis=1, num_outputs=2),
        ],
        {"repeats": np.array([1, 2])},
    ),
    "OneHot, stock ArgMax": (
        lambda x, between, y: [
            helper.make_node("OneHot", [x, "depth", "values"], [between]),
            helper.make_node("ArgMax", [between], [y], axis=2, keepdims=0),
        ],
        {"depth": np.array(8), "values": np.array([0, 1], np.float32)},
    ),
}


def tiny_nodes() -> dict[str, dict[str, float]]:
    """Microseconds a node, from the difference between a long chain and a short one."""
    feeds = {"x": np.arange(32).reshape(4, 8) % 8}
    results = {}
    for name in _PAIRS:
        runs = {
            f"{side} {pairs}": DeviceRun(_session(_chain(name, pairs), side), feeds)
            for side in ("stock", "ours")
            for pairs in _CHAIN_PAIRS
        }
        short, long = _CHAIN_PAIRS
        np.testing.assert_array_equal(runs[f"ours {long}"].outputs()[0], feeds["x"])
        us = take_turns(runs, rounds=10)
        added_nodes = 2 * (long - short)
        results[name] = {
            side: (us[f"{side} {long}"] - us[f"{side} {short}"]) / added_nodes for side in ("stock", "ours")
        }
    return results


def new_lengths(count: int) -> dict[str, dict[str, float]]:
    """How much longer the first run at a new sequence length takes than the second, and the compiles on the way."""
    workloads = [
        Workload("Cast", "cast", "float32", (4, 128, 96), to="float16"),
        Workload("Tile", "tile", "float32", (4, 128, 96), repeats=(1, 1, 2)),
        Workload("Split", "split", "float32", (4, 128, 96), axis=2, sections=(64, 16, 16)),
        Workload("OneHot", "one_hot", "int64", (4, 128), depth=21, to="float32"),
        Workload("WhereIndex", "where_index", "float32", (4, 128, 96), density=1),
    ]
    lengths = np.random.default_rng(0).choice(np.arange(1, 128), count, replace=False).tolist()
    results: dict[str, dict[str, float]] = {}
    for workload in workloads:
        result = results[workload.name] = {}
        for side in ("stock", "ours"):
            session, before = _session(node_models.standard(workload), side), compile_count()
            _first_run_extra_us(session, workload, workload.shape[1])
            first = compile_count()
            result[side] = statistics.median(_first_run_extra_us(session, workload, length) for length in lengths)
        result |= {"first_compiles": first - before, "later_compiles": compile_count() - first}
    return results


def array_functions() -> dict[str, dict[str, Any]]:
    """Host microseconds a call on tiny CuPy arrays, and whether the call has to wait for the device."""
    x, indices = cupy.asarray(np.ones((8, 24), np.float32)), cupy.asarray(np.arange(8))
    calls: dict[str, tuple[Callable[[], object], bool]] = {
        "cast": (lambda: ort_ops.cast(x, "float16"), False),
        "tile": (lambda: ort_ops.tile(x, (2, 2)), False),
        "split": (lambda: ort_ops.split(x, 3, 1), False),
        "one_hot (allow_out_of_range)": (lambda: ort_ops.one_hot(indices, 8, allow_out_of_range=True), False),
        "one_hot": (lambda: ort_ops.one_hot(indices, 8), True),
        "where_index": (lambda: ort_ops.where_index(x), True),
    }
    us = take_turns({name: call for name, (call, _) in calls.items()}, rounds=30)
    return {name: {"us": us[name], "waits": waits} for name, (_, waits) in calls.items()}


def extensions_route() -> dict[str, float]:
    options = quiet_options()
    ort_ops.register(options, device="cuda")
    model = node_models.rewritten(node_models.standard(_CAST), target="extensions")
    return _time_large_cast(open_session(model.SerializeToString(), options), repeats=5)


def plain_extensions_op() -> dict[str, float]:
    """The same cast as an ordinary `@onnx_op`. Needs a fresh process: ops must be registered before any session."""
    from onnxruntime_extensions import PyCustomOpDef, default_opset_domain, get_library_path, onnx_op

    @onnx_op(op_type="PlainCast", inputs=[PyCustomOpDef.dt_float], outputs=[PyCustomOpDef.dt_int32])
    def plain_cast(x: np.ndarray) -> np.ndarray:
        return cupy.asnumpy(cupy.asarray(x).astype(np.int32))

    model = node_models.standard(_CAST)
    model.graph.node[0].CopyFrom(helper.make_node("PlainCast", ["x"], ["y0"], domain=default_opset_domain()))
    model.opset_import.append(helper.make_opsetid(default_opset_domain(), 1))
    options = quiet_options()
    options.register_custom_ops_library(get_library_path())
    return _time_large_cast(open_session(model.SerializeToString(), options), repeats=1)


def _session(model: onnx.ModelProto, side: str) -> ort.InferenceSession:
    options = quiet_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if side == "ours":
        node_models.register(options)
        model = node_models.rewritten(model)
    return open_session(model.SerializeToString(), options)


def _chain(name: str, pairs: int) -> onnx.ModelProto:
    make_pair, constants = _PAIRS[name]
    values = ["x", *(f"y{number}" for number in range(pairs))]
    nodes = [node for x, y in itertools.pairwise(values) for node in make_pair(x, f"before_{y}", y)]
    source, output = (node_models.tensor_info(value, "int64", 2) for value in (values[0], values[-1]))
    return node_models.assemble(nodes, source, [output], constants)


def _first_run_extra_us(session: ort.InferenceSession, workload: Workload, length: int) -> float:
    batch, _, *rest = workload.shape
    run = DeviceRun(session, {"x": np.ones((batch, length, *rest), workload.dtype)})
    return elapsed_us(run) - elapsed_us(run)


def _time_large_cast(session: ort.InferenceSession, repeats: int) -> dict[str, float]:
    x = np.random.default_rng(0).random(_LARGE_ELEMENTS, np.float32) * 1000
    tiny_us = take_turns({"tiny": DeviceRun(session, {"x": x[:16]})}, rounds=5)["tiny"]
    run = DeviceRun(session, {"x": x})
    np.testing.assert_array_equal(run.outputs()[0], x.astype(np.int32), strict=True)
    return {"tiny_us": tiny_us, "large_us": statistics.median(elapsed_us(run) for _ in range(repeats))}
