"""Gives each CUDA kernel's time to the ORT node that was running on the host when it was launched."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_SKEW_US = 2000  # between the clocks of the two profilers

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cuda_runtime", "cuda_driver")
_SHORT_TYPES = {"float": "f32", "float16": "f16", "int64": "i64"}
_NODE_SUFFIX = "_kernel_time"


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    launched_us: float
    device_us: float


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    shapes: str = ""
    start_us: float = 0
    end_us: float = 0


def kernels_within(trace: Mapping[str, Any], window_ns: tuple[int, int]) -> list[Kernel]:
    """From a Chrome trace of PyTorch's profiler. Times count from the window's start."""
    origin_us = (window_ns[0] - trace["baseTimeNanoseconds"]) / 1e3
    length_us = (window_ns[1] - window_ns[0]) / 1e3
    events = [event for event in trace["traceEvents"] if "correlation" in event.get("args", {})]
    launches = {e["args"]["correlation"]: e["ts"] + e["dur"] / 2 for e in events if e.get("cat") in _ON_HOST}
    kernels = [
        Kernel(event["name"], launches.get(event["args"]["correlation"], event["ts"]) - origin_us, event["dur"])
        for event in events
        if event.get("cat") in _ON_DEVICE
    ]
    return [kernel for kernel in kernels if -MOST_SKEW_US < kernel.launched_us < length_us + MOST_SKEW_US]


def nodes_within(profile: Sequence[Mapping[str, Any]], profile_start_ns: int, window_ns: tuple[int, int]) -> list[Node]:
    """From ORT's profile, in the order of running. Times count from the window's start."""
    origin_us, end_us = ((moment - profile_start_ns) / 1e3 for moment in window_ns)
    nodes = []
    for event in profile:
        if event["name"].endswith(_NODE_SUFFIX) and origin_us <= event["ts"] <= end_us:
            details, start_us = event["args"], event["ts"] - origin_us
            shapes = f"{_tensors(details['input_type_shape'])} > {_tensors(details['output_type_shape'])}"
            name = event["name"].removesuffix(_NODE_SUFFIX)
            nodes.append(Node(name, details["op_name"], shapes, start_us, start_us + event["dur"]))
    return sorted(nodes, key=lambda node: node.start_us)


def summarise(
    kernels: Sequence[Kernel], nodes: Sequence[Node], absorbed: Mapping[str, Sequence[str]], runs: int
) -> dict[str, Any]:
    """Microseconds of GPU time a run: in all, by operator type, and by group of like nodes, the largest first."""
    if not kernels or not nodes:
        raise RuntimeError(f"the profilers saw {len(kernels)} kernels and {len(nodes)} nodes in the recorded runs")
    owners, matched = _owners(kernels, nodes)
    by_type: dict[str, float] = collections.defaultdict(float)
    groups: dict[tuple[str, str, str], list[tuple[Node, Kernel]]] = collections.defaultdict(list)
    for node, kernel in zip(owners, kernels, strict=True):
        by_type[node.op_type] += kernel.device_us / runs
        groups[node.op_type, " ".join(absorbed.get(node.name, ())), node.shapes].append((node, kernel))
    listed: list[dict[str, Any]] = [
        {
            "op_type": op_type,
            "absorbed": steps,
            "shapes": shapes,
            "nodes": sorted({node.name for node, _ in members}),
            "kernels": sorted({kernel.name[:120] for _, kernel in members}),
            "us": sum(kernel.device_us for _, kernel in members) / runs,
        }
        for (op_type, steps, shapes), members in groups.items()
    ]
    return {
        "busy_us": sum(by_type.values()),
        "kernels": len(kernels) / runs,
        "nodes": len(nodes) / runs,
        "matched": matched,
        "by_type": dict(sorted(by_type.items(), key=lambda item: -item[1])),
        "groups": sorted(listed, key=lambda group: -group["us"]),
    }


def _owners(kernels: Sequence[Kernel], nodes: Sequence[Node]) -> tuple[list[Node], float]:
    """The node nearest to each launch, and the share of launches that fall inside theirs.

    The profilers keep their own clocks, so this takes the skew that puts most launches inside a node.
    """
    starts, ends = np.array([(node.start_us, node.end_us) for node in nodes]).T
    launches = np.array([kernel.launched_us for kernel in kernels])
    borders = (ends[:-1] + starts[1:]) / 2

    def inside(skew_us: int) -> float:
        moments = launches + skew_us
        nearest = np.searchsorted(borders, moments)
        return float(np.mean((starts[nearest] <= moments) & (moments <= ends[nearest] + 1)))  # ORT rounds down.

    skew_us = max(sorted(range(-MOST_SKEW_US, MOST_SKEW_US), key=abs), key=inside)
    return [nodes[index] for index in np.searchsorted(borders, launches + skew_us)], inside(skew_us)


def _tensors(entries: Sequence[Mapping[str, Sequence[int]]]) -> str:
    """Leaves out tensors as small as a shape or a scalar, which are many and move no memory."""
    return " ".join(
        f"{_SHORT_TYPES.get(dtype, dtype)}[{','.join(map(str, shape))}]"
        for entry in entries
        for dtype, shape in entry.items()
        if np.prod(shape) > 8
    )
