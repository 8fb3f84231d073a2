"""The benchmark's workloads, and their models."""

import dataclasses

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tools.benchmark.nodes import node_models, workloads


def test_sweep_is_seeded_and_covers_the_promised_range():
    drawn = workloads.sweep(220, seed=0)

    assert drawn[:50] == workloads.sweep(50, seed=0) != workloads.sweep(50, seed=1)
    assert all(100e6 <= workload.traffic_bytes() <= 300e6 for workload in drawn)
    for op in ("cast", "tile", "split", "one_hot", "where_index"):
        types = [w.to if op == "one_hot" else w.dtype for w in drawn if w.op == op]
        assert {workloads.ITEM_BYTES[name] for name in types} == {1, 2, 4, 8}
    counts = [len(workload.sections) for workload in drawn if workload.op == "split"]
    assert min(counts) == 2 and 100 < max(counts) <= 200


def test_output_shapes_are_those_of_the_model():
    for workload in workloads.sweep(40, seed=0):
        shape = [min(size, 3) for size in workload.shape]
        sections = tuple(min(size, 2) for size in workload.sections)
        if sections:
            shape[workload.axis] = sum(sections)
        small = dataclasses.replace(
            workload, shape=tuple(shape), sections=sections, depth=min(workload.depth, 4), density=1
        )
        model = node_models.standard(small)
        onnx.checker.check_model(model)

        outputs = ReferenceEvaluator(model).run(None, {"x": np.ones(small.shape, small.dtype)})

        assert [output.shape for output in outputs] == small.output_shapes(), small


def test_every_stored_workload_becomes_one_node_of_ours():
    for workload in workloads.stored():
        model = node_models.rewritten(node_models.standard(workload))

        assert [node.domain for node in model.graph.node] == ["ort_ops"], workload.name
