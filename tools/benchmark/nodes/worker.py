"""What a worker does with a workload: check each peer's result, then time the peers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tools.benchmark.harness import device_time
from tools.benchmark.harness.workers import describe
from tools.benchmark.nodes import tensors
from tools.benchmark.nodes.peers import PEERS, Peer
from tools.benchmark.nodes.workloads import Workload

# A slower peer is given the time of its checked call, and is not run again.
SLOW_US = 30_000


def floor_rate() -> float:
    _use_own_stream()
    return device_time.copy_bytes_per_us()


def run(workload: Workload, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """The bytes moved, and each peer's times, `error` or `skipped`. With no rounds it only checks."""
    _use_own_stream()
    torch.cuda.empty_cache()
    x = tensors.random_input(workload)
    expected = tensors.expected_outputs(workload, x)
    torch.cuda.synchronize()  # When a node falls to the CPU, ORT copies its input on binding, and on another stream.
    peers: dict[str, Peer | None] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in names:
        try:
            peer = peers[name] = PEERS[name](workload, x)
            if peer:
                results[name] = {"us": _check(peer, expected)}
        except Exception as error:
            missing = isinstance(error, ImportError) and name != "ort_ops"
            results[name] = {"skipped" if missing else "error": describe(error)}
            _raise_if_context_is_broken(name, error)
    if rounds:
        quick = {name: peer.call for name, peer in peers.items() if peer and results[name].get("us", SLOW_US) < SLOW_US}
        results |= device_time.measure(quick, rounds, waits=workload.op == "where_index")
    for name, peer in peers.items():
        for key in ("us", "host_us"):
            if peer and key in results[name]:
                results[name][key] /= peer.copies
    torch.cuda.synchronize()
    return {"bytes": x.nbytes + sum(y.nbytes for y in expected), "peers": results}


@functools.cache
def _use_own_stream() -> None:
    # ORT reads the default stream's null handle as "no stream given".
    torch.cuda.set_stream(torch.cuda.Stream())


def _check(peer: Peer, expected: Sequence[torch.Tensor]) -> float:
    """Checks a second call, and returns its time. It writes to the poisoned memory that the first one gave back."""
    first = peer.call()
    tensors.poison(peer.as_tensors(first))
    del first
    second: list[Any] = []
    elapsed_us = device_time.finished_us(lambda: second.append(peer.call()))
    tensors.check(peer.as_tensors(second[0]), expected)
    return elapsed_us


def _raise_if_context_is_broken(name: str, cause: Exception) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(f"{name} broke the CUDA context: {describe(cause)}") from cause
