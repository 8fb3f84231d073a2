"""Host and GPU memory stay flat over many runs, and over many sessions."""

import contextlib
import ctypes
import gc
import resource
import sys
import tempfile
from pathlib import Path

import onnxruntime
import pytest

import ort_ops
from ort_ops.cuda.cupy_arrays import cupy
from tests.soak import workload
from tests.support import models
from tests.support.nodes import feeds_of

_SHAPES = 3000
_MIB = 1 << 20
# Allocators keep some memory that was freed. A leak of one object in each repeat still shows in the count of objects.
_SLACK_BYTES = 8 * _MIB
_SLACK_OBJECTS = 100
_FUSIBLE = "g (int8[N, 4] x) => (int8[4, M] y) { r = Constant<value_ints = [2, 1]>() t = Tile(x, r) y = Transpose(t) }"


def check_runs(size, device):
    """Each run is of one node, and one in fifty fails. The slower extensions route gets a twentieth as many."""
    lines = []
    with workload.machine(device):
        options = workload.options_for(device)
        for route in workload.routes(device):
            runs = size if route == "native" else size // 20
            nodes = workload.good(0, route)[0]
            sessions = [workload.open_session(workload.model_bytes([call], route), options, device) for call in nodes]
            # The largest shapes come first, so that ONNX Runtime's arena has its full size before it is measured.
            cases = []
            for turn in reversed(range(min(_SHAPES, runs // 2))):
                fails = turn % 50 == 13
                node = workload.refusing_node(turn) if fails else turn % len(nodes)
                call = (workload.bad if fails else workload.good)(turn, route)[0][node]
                cases.append((sessions[node], feeds_of([call]), fails))

            def run(turn, cases=cases):
                session, feeds, fails = cases[turn % len(cases)]
                with pytest.raises(Exception, match="node 'call/0'") if fails else contextlib.nullcontext():
                    session.run(None, feeds)

            growth = flat(run, runs, len(cases), device)
            lines.append(f"{runs} {route} runs of {len(cases)} shapes: {growth}")
    return f"on {device}, " + "; ".join(lines)


def check_sessions(size, device):
    """Each session is run once. One in ten is of the extensions route, and one in fifty rewrites its model."""
    with workload.machine(device), tempfile.TemporaryDirectory() as folder:
        options, cases = workload.options_for(device), []
        for route in workload.routes(device):
            calls = workload.good(0, route)[0]
            cases.append((workload.model_bytes(calls, route), feeds_of(calls)))
        original = Path(folder, "original.onnx")
        original.write_bytes(models.parse(_FUSIBLE).SerializeToString())
        providers = ["CUDAExecutionProvider"] if device == "cuda" else models.CPU
        x = workload.good(0, "native")[0][0].inputs[0].astype("int8").reshape(-1, 4)

        def run(turn):
            if turn % 50 == 1:
                ort_ops.InferenceSession(original, models.quiet_options(), providers).run(None, {"x": x})
            else:
                model, feeds = cases[-1 if turn % 10 == 0 else 0]
                workload.open_session(model, options, device).run(None, feeds)

        def run_stock(turn):
            onnxruntime.InferenceSession(original, models.quiet_options(), providers).run(None, {"x": x})

        # ONNX Runtime's CUDA provider keeps some host and GPU memory for every session, with or without our nodes.
        warm_up, stock, control = max(size // 10, 3), (0, 0), ""
        if device == "cuda":
            stock = [max(each, 0) for each in _growth(run_stock, size, warm_up, device)[:2]]
            control = f" (stock alone: host {stock[0] / _MIB:+.1f} MiB, GPU {stock[1] / _MIB:+.1f} MiB)"
        growth = flat(run, size, warm_up, device, stock)
        return f"on {device}, {size} sessions made and dropped: {growth}{control}"


def _growth(action, repeats, warm_up, device):
    for turn in range(warm_up):
        action(turn)
    before = _in_use(device)
    for turn in range(warm_up, repeats):
        action(turn)
    return [now - then for now, then in zip(_in_use(device), before, strict=True)]


def flat(action, repeats, warm_up, device, stock=(0, 0)):
    host, gpu, objects = _growth(action, repeats, warm_up, device)
    growth = f"host {host / _MIB:+.1f} MiB, " + f"GPU {gpu / _MIB:+.1f} MiB, " * (device == "cuda")
    growth += f"{objects:+d} Python objects"
    assert max(host - stock[0], gpu - stock[1]) < _SLACK_BYTES, f"{growth}, beside {stock} bytes for stock"
    assert objects < max(_SLACK_OBJECTS, (repeats - warm_up) // 2), growth
    return growth


def _in_use(device):
    gc.collect()
    gpu = 0
    if device == "cuda":  # First, so that importing CuPy does not count as growth on the host.
        cupy().get_default_memory_pool().free_all_blocks()
        free, total = cupy().cuda.runtime.memGetInfo()
        gpu = total - free
    ctypes.CDLL(None).malloc_trim(0)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return host, gpu, sys.getallocatedblocks()
