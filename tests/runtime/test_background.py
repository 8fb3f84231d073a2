"""General plans serve every request, and specialised ones come from another process."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_ops
from ort_ops import ops, release
from ort_ops.cuda import background, cache, compiler, contests, preparation, store
from ort_ops.cuda.driver import Gpu
from ort_ops.indexmap.sizes import Code, Instruction
from ort_ops.plan import program
from ort_ops.runtime import nodes, shelf
from tests.support import emulated, models
from tests.support.kernels import on_kernels
from tests.support.nodes import Call, feeds_of, model_of

pytestmark = on_kernels

TEXT = "g (float[r,c] x, float[k] w) => (float[r,c] y) { a = Abs(x) m = Mul(a, w) y = Neg(m) }"


@pytest.fixture
def providers(machine):
    with emulated.providers_of(machine) as providers:
        yield providers
        background.wait()


def run(session, rows, columns, weights=None):
    x = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns) - 7
    feeds = {"x": x, "w": np.arange(columns if weights is None else weights, dtype=np.float32) + 1}
    models.assert_same(session.run(None, feeds), [-(np.abs(x) * feeds["w"])])
    return feeds


def plans_of(session):
    (only,) = session._plans._shelves.values()
    return only.plans


@pytest.fixture
def python_calls(monkeypatch):
    calls, compute = [], nodes.Node.compute
    monkeypatch.setattr(nodes.Node, "compute", lambda node, call: calls.append(call.words) or compute(node, call))
    return calls


@pytest.fixture
def workers(monkeypatch):
    started, answers = [], background._answers
    monkeypatch.setattr(background, "_answers", lambda order: started.append(order) or answers(order))
    return started


def test_no_size_needs_python_or_a_compiler(providers, python_calls, workers):
    session = emulated.session_of(TEXT, providers)
    compiles = compiler.compile_count()
    for sizes in [(3, 64), (1, 1), (0, 5), (5, 0), (2, 7, 1), (1, 4099), (70, 3)]:
        run(session, *sizes)
    background.wait()
    assert (python_calls, workers, compiler.compile_count()) == ([], [], compiles)


def test_nodes_that_have_no_names_get_their_plans_too(providers, python_calls):
    calls = [Call(ops.Cast(6), [np.ones(shape, np.float32)], [np.int32]) for shape in [(3,), (3, 2)]]
    model = model_of(calls)
    for node in model.graph.node:
        node.name = ""
    outputs = ort_ops.InferenceSession(model.SerializeToString(), providers=providers).run(None, feeds_of(calls))
    models.assert_same(outputs, [call.inputs[0].astype(np.int32) for call in calls])
    assert python_calls == []


def test_a_size_that_recurs_gets_a_plan_once(providers, python_calls, workers):
    session = emulated.session_of(TEXT, providers)
    for _ in range(3):
        run(session, 5, 64), run(session, 5, 64)
        background.wait()
    assert (len(plans_of(session).specialised), len(workers), python_calls) == (1, 1, [])


def test_sizes_that_keep_growing_get_a_plan_too(providers):
    session = emulated.session_of(TEXT, providers)
    for rows in range(2, 40):
        run(session, rows, 8)
    background.wait()
    assert plans_of(session).specialised


def test_specialising_can_be_turned_off(providers, workers):
    session = emulated.session_of(TEXT, providers, specialise=False)
    for _ in range(40):
        feeds = run(session, 5, 64)
    session.warm(feeds)
    background.wait()
    assert (plans_of(session).specialised, workers) == ((), [])


def marked(plans, *numbers):
    """Plans that fit every call, and launch nothing. The shape of the output tells which one ran."""
    for number in numbers:
        steps = [Instruction(Code.CONSTANT, number, ()), Instruction(Code.OUTPUT, 0, (0, 0))]
        plans.add(store.Loaded(program.Plan(steps, (), {0: np.dtype(np.float32)}), ()))


def mark_of(session):
    return len(session.run(None, {"x": np.ones((50, 4), np.float32), "w": np.ones(4, np.float32)})[0])


@pytest.mark.parametrize("in_python", [False, True])
def test_without_specialising_a_recorded_plan_takes_no_call_from_the_general_ones(providers, in_python):
    session = emulated.session_of(TEXT, providers, specialise=False)
    (only,) = session._plans._shelves.values()
    marked(only.plans, 1)
    only.stock()
    only.watch((lambda *_: None) if in_python else None)
    assert mark_of(session) == 50


def test_the_newest_plan_takes_over_from_one_that_still_fits(providers):
    session = emulated.session_of(TEXT, providers)
    (only,) = session._plans._shelves.values()
    marked(only.plans, 1)
    only.plans.add(store.Loaded(program._NEVER_FITS, ()))
    only.stock()
    before = mark_of(session)
    marked(only.plans, 2, 3)
    only.stock()
    assert (before, mark_of(session)) == (1, 3)


@pytest.mark.parametrize("all_new", [False, True])
def test_a_node_stops_asking_for_plans_that_do_not_help(providers, monkeypatch, all_new):
    granted = []

    def build(jobs):
        for number in range(len(jobs)):
            steps = [*program._NEVER_FITS.instructions, Instruction(Code.CONSTANT, len(granted) * all_new, ())]
            granted.append(store.Loaded(program.Plan(steps, (), {}), ()))
            yield number, contests.Contest("", [{}], granted[-1:])

    session = emulated.session_of(TEXT, providers)
    monkeypatch.setattr(background, "build", build)
    monkeypatch.setattr(background, "_GATHER_S", 0)
    for _ in range(store.MAX_SPECIALISED + 5):
        run(session, 1, 4)
        background.wait()
    assert len(granted) == (store.MAX_SPECIALISED if all_new else 1 + shelf._MOST_REPEATS)


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_warming_leaves_other_threads_to_the_bridge(providers, python_calls, monkeypatch, mode):
    options = models.quiet_options()
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    session = emulated.session_of(TEXT, providers, sess_options=options)
    feeds, real = run(session, 5, 64), session.run

    def beside_a_request(*given):
        with ThreadPoolExecutor() as pool:
            pool.submit(real, None, {**feeds, "x": feeds["x"][:2]}).result()
        return real(*given)

    monkeypatch.setattr(session, "run", beside_a_request)
    session.warm(feeds)
    assert plans_of(session).specialised
    assert len(python_calls) == (1 if mode == "ORT_SEQUENTIAL" else 2)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(sys, "executable", "/bin/false"), (sys, "executable", "/no/such/python"), (release, "_IMPORTED_NS", 1)],
    ids=["fails", "missing", "upgraded meanwhile"],
)
def test_a_compiler_that_fails_costs_only_speed(providers, workers, monkeypatch, caplog, owner, name, value):
    session = emulated.session_of(TEXT, providers)
    monkeypatch.setattr(owner, name, value)
    for _ in range(3):
        run(session, 5, 64), run(session, 5, 64)
        background.wait()
    assert (plans_of(session).specialised, len(workers)) == ((), 1)
    assert caplog.text.count("stay on their general plans, because the compiler's process failed") == 1


def test_threads_run_while_plans_arrive(providers):
    session, enough = emulated.session_of(TEXT, providers), threading.Event()

    def serve(columns):
        while not enough.wait(0.002):
            run(session, 3, columns)

    with ThreadPoolExecutor() as pool:
        servers = [pool.submit(serve, columns) for columns in (1, 7, 64)]
        while len(plans_of(session).specialised) < 2 and not any(server.done() for server in servers):
            background.wait()
        enough.set()
    assert [server.result() for server in servers] == [None] * 3


def test_warming_times_the_candidates_and_keeps_the_winner(providers, monkeypatch, tmp_path, python_calls):
    timed = []

    def the_second_is_fastest(run, launches):
        seconds(run, launches[:1])
        timed.append(launches[0][0])
        return 1.0 if list(dict.fromkeys(timed)).index(launches[0][0]) == 1 else 2.0

    session, seconds = emulated.session_of(TEXT, providers), contests._seconds
    # A card so small that these sizes fill it, and that no earlier contest was held on.
    gpu = plans_of(session).gpu
    monkeypatch.setattr(gpu, "card", gpu.card._replace(multiprocessors=1, memory_bytes=hash(tmp_path) % 2**30 + 2**30))
    monkeypatch.setattr(contests, "_seconds", the_second_is_fastest)
    monkeypatch.setattr(contests, "_RUNS_A_ROUND", 1)
    session.warm(feeds := run(session, 40, 256))
    winner = list(dict.fromkeys(timed))[1]
    assert plans_of(session).specialised[0].functions == (winner,)

    timed.clear()
    later = emulated.session_of(TEXT, providers)
    later.warm(feeds)
    python_calls.clear()
    run(later, 40, 256)
    assert ([each.functions for each in plans_of(later).specialised], timed, python_calls) == ([(winner,)], [], [])


def test_a_captured_graph_gets_the_specialised_plan(providers, monkeypatch):
    session = emulated.session_of(TEXT, providers)
    feeds = run(session, 5, 64)
    run(session, 5, 64)
    plans = plans_of(session)
    monkeypatch.setattr(Gpu, "is_capturing", lambda gpu, stream: True)
    session._plans._watch([lambda: session.run(None, feeds)], lambda shelf, call: None)
    assert len(plans.specialised) == 1


def test_waiting_for_no_request_takes_no_pause(providers, monkeypatch):
    emulated.session_of(TEXT, providers)
    background.wait()
    pauses = []
    monkeypatch.setattr(background.time, "sleep", pauses.append)
    background.wait()
    assert pauses == []


def test_plans_are_restored_without_recording_or_compiling(providers, monkeypatch):
    prepared = emulated.session_of(TEXT, providers)._plans._prepared
    exported = prepared.export()
    monkeypatch.setattr(cache, "read", None)
    restored = preparation.restore(exported)
    ((name, plans),) = prepared.plans.items()
    assert restored.plans[name].op == plans.op
    assert [each.encoded for each in restored.plans[name].general] == [each.encoded for each in plans.general] != []


ENDINGS = {
    "exit": "",
    "fork": """
    if not (child := os.fork()):
        background.wait()
        background._stop()
        os._exit(7)  # Stock ONNX Runtime's threads and CUDA's exit handlers do not survive a fork.
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    background.wait()
    assert plans_of(session).specialised
    run(session, 5, 64)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_may_end_or_fork_while_a_plan_is_compiled(machine, ending):
    script = f"""
import os, sys, time
from ort_ops.cuda import background
from tests.runtime.test_background import TEXT, emulated, plans_of, run
with emulated.providers_of(machine := {machine!r}) as providers:
    session = emulated.session_of(TEXT, providers)
    run(session, 5, 64), run(session, 5, 64)
    while not (started := [worker.pid for worker in background._workers]):
        time.sleep(0.001)
    print(*started, flush=True)
    {ENDINGS[ending]}
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr and "general plan" not in done.stderr, done.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), 0)


def test_a_process_that_ends_just_after_asking_starts_no_worker(machine):
    """It would have to wait for the worker's imports."""
    script = f"""
import time
from ort_ops.cuda import background
from tests.runtime.test_background import TEXT, emulated, run
answer, start = background._Service._answer, background.subprocess.Popen

def answer_at_the_exit(service, askers):
    while not background._exiting:
        time.sleep(0.001)
    time.sleep(0.1)
    background.subprocess.Popen = lambda *given, **named: print("started") or start(*given, **named)
    answer(service, askers)
    print(len(askers), "asked")

background._Service._answer = answer_at_the_exit
with emulated.providers_of({machine!r}) as providers:
    session = emulated.session_of(TEXT, providers)
    run(session, 5, 64), run(session, 5, 64)
    time.sleep(0.2)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1 asked\n"), done.stderr
