"""Eight threads share sessions, with changing shapes and one bad input in ten."""

import faulthandler
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from tests.soak import workload
from tests.support.nodes import feeds_of

THREADS = 8
_DEADLOCK_SECONDS = 120


def check(size, device):
    for route in workload.routes(device):
        check_route(size, device, route)
    routes = " and ".join(workload.routes(device))
    return f"{size} runs from {THREADS} threads on {device} ({routes}) each got their own result or error"


def check_route(size, device, route):
    with workload.machine(device):
        model, sessions = workload.model_bytes(workload.good(0, route)[0], route), []
        for mode in (onnxruntime.ExecutionMode.ORT_SEQUENTIAL, onnxruntime.ExecutionMode.ORT_PARALLEL):
            options = workload.options_for(device)
            options.execution_mode = mode
            options.intra_op_num_threads = options.inter_op_num_threads = 3  # `run_async` needs a pool.
            for pool in ("intra", "inter"):
                options.add_session_config_entry(f"session.{pool}_op.allow_spinning", "0")
            sessions.append(workload.open_session(model, options, device))

        def one_run(turn):
            # Sessions are made and dropped while the others run.
            session = workload.open_session(model, options, device) if turn % 53 == 52 else sessions[turn // 10 % 2]
            run, number = _run_async if turn % 7 == 0 and session in sessions else _run, turn * 37
            if turn % 10 == 9:
                calls, message = workload.bad(number, route)
                _, error = run(session, feeds_of(calls))
                assert message in error, f"run {turn} should fail with {message!r}, and got {error!r}"
                return
            calls, expected = workload.good(number, route)
            outputs, error = run(session, feeds_of(calls))
            assert not error, error
            for got, wanted in zip(outputs, expected, strict=True):
                assert got.dtype == wanted.dtype and np.array_equal(got, wanted), f"run {turn} is wrong"

        try:
            with ThreadPoolExecutor(THREADS) as pool:
                for run in [pool.submit(one_run, turn) for turn in range(size)]:
                    # A deadlock may hold the GIL, so only this watchdog could report it.
                    faulthandler.dump_traceback_later(_DEADLOCK_SECONDS, exit=True, file=2)
                    run.result()
        finally:
            faulthandler.cancel_dump_traceback_later()


def _run(session, feeds):
    try:
        return session.run(None, feeds), ""
    except Exception as error:  # ONNX Runtime's have no common base.
        return [], str(error)


def _run_async(session, feeds):
    answers = queue.Queue()
    session.run_async(None, feeds, lambda outputs, _, error: answers.put(([y.copy() for y in outputs], error)), None)
    return answers.get()
