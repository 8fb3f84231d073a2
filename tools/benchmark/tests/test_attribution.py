"""Kernel time goes to the node that launched it."""

import pytest

from tools.benchmark.models import attribution

BASE_NS = 1_700_000_000 * 10**9
# Name, operator, start and duration on the host, and its kernel's time on the device
NODES = [
    ("a", "MatMul", 10, 30, 500),
    ("b", "Shape", 50, 2, None),
    ("c", "Fused", 60, 6, 70),
    ("d", "Softmax", 91, 9, 20),
    ("e", "Fused", 130, 5, 30),
]


@pytest.mark.parametrize("skew_us", [0, 41, -900])
def test_skew_between_the_profilers_is_found(skew_us):
    shapes = {"input_type_shape": [{"float": [4, 8]}, {"int64": [2]}], "output_type_shape": [{"float16": [32]}]}
    profile, events = [], []
    for number, (name, op_type, start, duration, device_us) in enumerate(NODES):
        arguments = {"op_name": op_type, **shapes}
        profile.append({"name": f"{name}_kernel_time", "ts": 5000 + start, "dur": duration, "args": arguments})
        if device_us:
            launch = {"name": "launch", "ts": 7000 + start + skew_us + 1, "dur": 2, "args": {"correlation": number}}
            events += [launch | {"cat": "cuda_driver"}, launch | {"cat": "kernel", "ts": 99_000, "dur": device_us}]
    window_ns = (BASE_NS + 7_000_000, BASE_NS + 7_200_000)

    kernels = attribution.kernels_within({"baseTimeNanoseconds": BASE_NS, "traceEvents": events}, window_ns)
    nodes = attribution.nodes_within(profile, BASE_NS + 2_000_000, window_ns)
    summary = attribution.summarise(kernels, nodes, {"c": ["Add", "Cast"], "e": ["Add", "Cast"]}, runs=1)

    assert summary["by_type"] == {"MatMul": 500, "Fused": 100, "Softmax": 20}
    assert summary["matched"] == 1
    fused = summary["groups"][1]
    assert (fused["nodes"], fused["absorbed"], fused["shapes"]) == (["c", "e"], "Add Cast", "f32[4,8] > f16[32]")
