"""Memory stays flat, input past a limit takes little of it, and a process with live sessions exits cleanly."""

import gc
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np

from ort_ops import ops
from ort_ops.graph import editing
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.runtime.execute import run_numpy
from tests.soak import memory

ROOT = Path(__file__).parents[2]


def run_script(text, *arguments):
    done = subprocess.run([sys.executable, "-c", text, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert "Exception ignored" not in done.stderr


def test_runs_leave_nothing_behind():
    memory.check_runs(3000, "cpu")


def test_sessions_leave_nothing_behind():
    memory.check_sessions(120, "cpu")


def test_the_interpreter_exits_with_sessions_alive(device):
    script = """
import atexit, ctypes, sys
from tests.support.nodes import feeds_of
from tests.soak import workload

device, kept = sys.argv[1], []
for route in ("native", "extensions"):
    calls = workload.good(5, route)[0]
    model, options, feeds = workload.model_bytes(calls, route), workload.options_for(device), feeds_of(calls)
    global_one, in_a_cycle, leaked = (workload.open_session(model, options, device) for _ in range(3))
    in_a_cycle.itself = in_a_cycle
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
    kept += [(session, session.run(None, feeds)) for session in (global_one, in_a_cycle, leaked)]
    atexit.register(global_one.run, None, feeds)
print("done")
"""
    run_script(script, device)


def test_a_thread_runs_on_after_the_main_one_has_ended(device):
    script = """
import sys, threading
import numpy as np
import ort_ops
from tests.support import models

def serve():
    threading.main_thread().join()
    model = models.parse("g (float[N] x) => (int32[N] y) { y = Cast<to = 6>(x) }")
    for route in ("native", "extensions"):
        session = models.Library(sys.argv[1]).session(ort_ops.rewrite(model, route, "all").model)
        assert session.run(None, {"x": np.ones(1 << 22, np.float32)})[0].all()
    model = models.parse("g (float[N] x) => (float[N] y) { a = Neg(x)  y = Abs(a) }").SerializeToString()
    session = ort_ops.InferenceSession(model, models.quiet_options(), models.Library(sys.argv[1]).providers)
    assert not session.report.notes and session.run(None, {"x": np.ones(9, np.float32)})[0].all()
    print("done")

threading.Thread(target=serve).start()
"""
    run_script(script, device)


def test_a_long_region_on_the_host_keeps_only_the_values_that_it_needs():
    steps = tuple(Step("Neg", (number,)) for number in range(100))
    op, x = ops.Fused(Program(0, 1, (), steps, (51, 100)).encode()), np.ones(1 << 18, np.float32)
    tracemalloc.start()
    try:
        middle, last = run_numpy(op, [*[None] * HOST_SLOTS, x])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (middle == -1).all() and (last == 1).all()
    assert peak_bytes < 8 * x.nbytes


def test_rewrites_that_overlap_leave_the_collector_on(monkeypatch):
    first, is_enabled = editing.collector_paused(), gc.isenabled

    def as_the_first_ends():
        answer = is_enabled()
        first.__exit__(None, None, None)
        return answer

    first.__enter__()
    monkeypatch.setattr(gc, "isenabled", as_the_first_ends)
    with editing.collector_paused():
        monkeypatch.undo()
    assert gc.isenabled()


def test_input_far_past_the_limits_is_refused_under_a_cap():
    script = """
import json, resource
import numpy as np, pytest
import ort_ops
from ort_ops import ops
from ort_ops.schedule.card import H100
from ort_ops.plan.recording import record
from ort_ops.plan.signature import TensorSpec, words_of
from ort_ops.errors import OrtOpsError

def region(steps, constants=(), outputs=None):
    stored = {"host_inputs": 0, "device_inputs": 1, "constants": constants, "steps": steps}
    return ops.Fused(json.dumps({**stored, "outputs": outputs or [len(steps)]}, separators=(",", ":")))

def plan(op):
    record(op, words_of([*[None] * 8, TensorSpec(np.dtype("float32"), (3, 3))]), H100)

# Each step reads the one before at two indices, which doubles the kernel.
doubling = [["Concat", [n, n], {"axis": 0}, 1] for n in range(500)]
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for refused in [
    lambda: ort_ops.split(np.zeros(4), 10**12),
    lambda: ort_ops.tile(np.zeros(4), [1] * 10**5),
    lambda: ort_ops.tile(np.zeros(4), [2**30]),
    lambda: region([["Neg", [0], {}, 1]] * 20_000),
    lambda: region([["Neg", [0], {}, 1]] * 10**5),
    lambda: region([["Split", [0], {}, 10**12]]),
    lambda: region([], [[7, [2**20, 2**20], []]]),
    lambda: ops.Fused("[" * 10**5),
    lambda: plan(region(doubling[:25])),
    lambda: plan(region(doubling)),
    lambda: plan(region([[("Transpose", "Softmax")[n % 2], [n], {}, 1] for n in range(500)])),
    lambda: plan(region([["Concat", [0] * 400_000, {"axis": 0}, 1]])),
    lambda: plan(region([["Sum", [0] * 400_000, {}, 1]])),
    lambda: plan(region([["Split", [0, 1], {}, 4096]] * 500, [[7, [4096], [3] + [0] * 4095]])),
]:
    with pytest.raises(OrtOpsError):
        refused()
print("done")
"""
    run_script(script)
