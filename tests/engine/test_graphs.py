"""When an engine launches directly, and when it captures, updates and replays a CUDA graph."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ort_ops.cuda import background
from ort_ops.cuda.cupy_arrays import cupy
from tests.support import emulator, models
from tests.support.engines import CHAIN, assert_close, counts, model_of, noise, session_of

on_emulator = pytest.mark.parametrize("machine", ["emulator"])
MODEL = model_of(CHAIN)
STOCK = models.plain_session(MODEL, optimise=False)


class Bound:
    """A call whose input and outputs stay where they are. With `in_place`, `y` is written over `x`."""

    def __init__(self, session, machine, shape, in_place=False):
        self._xp, device = (cupy(), "cuda") if machine == "cuda" else (np, "cpu")
        self._session, self.binding, self._runs = session, session.io_binding(), 0
        self._x, y, z = (self._xp.zeros(each, np.float32) for each in (shape, shape, shape[:1]))
        self._outputs = [self._x if in_place else y, z]
        binders = [self.binding.bind_input, *[self.binding.bind_output] * 2]
        for bind, name, array in zip(binders, "xyz", [self._x, *self._outputs], strict=True):
            bind(name, device, 0, np.float32, array.shape, array.ctypes.data if device == "cpu" else array.data.ptr)

    def check(self, times=1):
        for _ in range(times):
            self._runs += 1
            self._x[...] = self._xp.asarray(x := noise(*self._x.shape, seed=self._runs))
            if self._xp is not np:
                self._xp.cuda.get_current_stream().synchronize()
            self._session.run_with_iobinding(self.binding)
            assert_close([each if self._xp is np else each.get() for each in self._outputs], STOCK.run(None, {"x": x}))


@pytest.fixture(autouse=True)
def _no_older_sessions():
    gc.collect()


@on_emulator
def test_a_call_that_recurs_is_one_graph(machine, providers):
    call, start = Bound(session_of(MODEL, providers), machine, (5, 8)), counts()
    call.check()
    assert counts(start).direct >= 5 and not counts(start).captures
    start = counts()
    call.check(4)
    assert counts(start) == (0, 1, 0, 4, 1)


@on_emulator
def test_a_call_that_needs_no_workspace_is_one_graph_too(machine, providers):
    model = model_of("""g (float[4, 8] x) => (float[4, 8] a, float[8, 8] b, float[8, 16] c) {
      a = Exp(x)  b = Concat<axis = 0>(a, x)  c = Concat<axis = 1>(b, b)
    }""")
    session, x = session_of(model, providers), noise(4, 8)
    binding, outputs = session.io_binding(), [np.zeros(shape, np.float32) for shape in [(4, 8), (8, 8), (8, 16)]]
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    for name, array in zip("abc", outputs, strict=True):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    start = counts()
    for _ in range(100):
        session.run_with_iobinding(binding)
    assert (counts(start).captures, counts(start).replays) == (1, 99)
    assert_close(outputs, models.plain_session(model).run(None, {"x": x}))


@on_emulator
def test_new_sizes_and_addresses_update_one_graph(machine, providers):
    session = session_of(MODEL, providers)
    calls = [Bound(session, machine, (rows, 7)) for rows in (21, 19, 17, 15, 13, 11)]
    for call in calls[:2]:
        call.check()
    start = counts()
    for call in calls[2:]:
        call.check()
    assert counts(start)._replace(updates=0) == (0, 0, 0, 4, 0) and counts(start).updates >= 4


@on_emulator
def test_calls_that_take_turns_end_with_a_graph_each(machine, providers):
    session = session_of(MODEL, providers)
    calls = [Bound(session, machine, (rows, 7)) for rows in (5, 3)]
    for call in calls * 11:
        call.check()
    start = counts()
    for call in calls * 2:
        call.check()
    assert counts(start) == (0, 0, 0, 4, 0)


@on_emulator
def test_the_graphs_are_bounded_and_go_with_the_session(machine, providers):
    start, session = counts(), session_of(model_of(CHAIN.replace("n, m", "2, 2")), providers)
    calls = [Bound(session, machine, (2, 2)) for _ in range(66)]
    for call in calls:
        for _ in range(9):
            session.run_with_iobinding(call.binding)
    assert counts(start).captures == counts(start).graphs == 64
    calls[-1].check()
    del session, calls, call
    gc.collect()
    assert counts(start).graphs == 0


@on_emulator
@pytest.mark.parametrize("switch", ["keyword", "variable"])
def test_graphs_can_be_turned_off(machine, providers, switch, monkeypatch):
    monkeypatch.setenv("ORT_OPS_CUDA_GRAPHS", "0" if switch == "variable" else "1")
    call, start = Bound(session_of(MODEL, providers, cuda_graphs=switch != "keyword"), machine, (5, 8)), counts()
    call.check(4)
    assert counts(start).direct and not counts(start).captures


@on_emulator
def test_under_the_callers_capture_it_launches_directly(machine, providers):
    call = Bound(session_of(MODEL, providers), machine, (5, 8))
    call.check(3)
    capturing, start = ctypes.c_int.in_dll(emulator.gpu().library, "capturing"), counts()
    capturing.value = 1
    try:
        call.check()
    finally:
        capturing.value = 0
    assert counts(start).direct >= 5 and not counts(start).replays
    call.check()


def test_an_output_may_be_bound_over_the_input(machine, providers):
    Bound(session_of(MODEL, providers), machine, (6, 8), in_place=True).check(4)


def test_threads_share_a_session(machine, providers):
    session, rounds = session_of(MODEL, providers), 200 if machine == "cuda" else 4

    def work(number):
        for turn in range(rounds):
            feeds = {"x": noise(3 + number % 2 + turn // 3 % 5, 8, seed=number + turn)}
            assert_close(session.run(None, feeds), STOCK.run(None, feeds))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_warming_gives_each_stage_a_specialised_plan(machine, providers):
    session = session_of(MODEL, providers, specialise=True)
    session.warm({"x": noise(5, 8)})
    shelves = [shelf for shelf in session._plans._shelves.values() if shelf.specialises]
    assert shelves and all(shelf.plans.specialised for shelf in shelves)
    Bound(session, machine, (5, 8)).check(3)


@pytest.mark.gpu
def test_other_threads_may_synchronise_the_device_during_captures():
    session, done = session_of(MODEL, ["CUDAExecutionProvider"]), threading.Event()

    def synchronise():
        while not done.is_set():
            cupy().cuda.runtime.deviceSynchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronise)
        try:
            for rows in range(2, 50):
                Bound(session, "cuda", (rows, 8)).check(10)
        finally:
            done.set()
    other.result()


@pytest.mark.gpu
def test_results_hold_while_specialised_plans_arrive():
    call = Bound(session_of(MODEL, ["CUDAExecutionProvider"], specialise=True), "cuda", (300, 64))
    call.check(20)
    background.wait()
    call.check(20)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["enable_cuda_graph", "user_compute_stream"])
def test_the_callers_graph_and_stream(option):
    stream = cupy().cuda.Stream()
    given = {option: str(stream.ptr) if option == "user_compute_stream" else "1"}
    session = session_of(MODEL, [("CUDAExecutionProvider", given)], specialise=True)
    assert session.report.engines
    Bound(session, "cuda", (300, 64)).check(8)
