"""Timing by CUDA events on PyTorch's current stream."""

import statistics
import time
from collections.abc import Mapping

import torch

from tools.benchmark.harness.sessions import DEVICE, settle
from tools.benchmark.harness.wall_time import Call, elapsed_us

CALLS = 20
COPY_BYTES = 512 * 2**20
_CYCLES_PER_US = 2000  # Near the top clock of any card, so that a sleep is at least as long as asked.


def copy_bytes_per_us() -> float:
    """The rate of a large copy, counting bytes read and written."""
    source = torch.rand(COPY_BYTES // 4, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / measure({"copy": lambda: target.copy_(source)}, rounds=9)["copy"]["us"]


def finished_us(call: Call) -> float:
    """One call, from an idle device until it is idle again."""
    torch.cuda.synchronize()
    return elapsed_us(lambda: (call(), torch.cuda.synchronize()))


def measure(calls: Mapping[str, Call], rounds: int, waits: bool = False) -> dict[str, dict[str, float]]:
    """For each call, the median `us` on the device and `host_us` to queue it. The calls take turns.

    A sleep kernel holds the device while a batch of calls is queued, so host time is hidden. That cannot be done for
    calls that wait for the device (`waits`): they run back to back, and their host time counts.
    """
    settle(*calls.values())
    sleeps_us = {name: 0.0 if waits else _sleep_to_hide(call) for name, call in calls.items()}
    batches: dict[str, list[dict[str, float]]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            batches[name].append(_batch(call, sleeps_us[name]))
    return {
        name: {key: statistics.median(batch[key] for batch in timed) for key in timed[0]}
        for name, timed in batches.items()
    }


def _sleep_to_hide(call: Call) -> float:
    torch.cuda.synchronize()
    return 500 + 2 * CALLS * statistics.median(elapsed_us(call) for _ in range(3))


def _batch(call: Call, sleep_us: float) -> dict[str, float]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if sleep_us:
        torch.cuda._sleep(int(sleep_us * _CYCLES_PER_US))
    start.record()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    host_us = (time.perf_counter() - began) * 1e6
    host_hidden = not start.query()
    end.record()
    end.synchronize()
    return {"us": start.elapsed_time(end) * 1e3 / CALLS, "host_us": host_us / CALLS, "host_hidden": host_hidden}
