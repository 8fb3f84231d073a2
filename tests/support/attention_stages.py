"""Runs the attention passes alone on a model, and what they make on the stages' twins."""

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import ops, shapes
from ort_ops.graph.bodies import op_of
from ort_ops.passes import fusion, stages
from ort_ops.passes.stages.attention import bias_softmax, fusing, key_transposes, operators
from ort_ops.passes.state import Goal, Settings, State, Target
from ort_ops.runtime.execute import run_numpy
from tests.support import models


def staged(model, target=Target(90)):  # noqa: B008  # It is frozen.
    """The state after the passes. `model` is not changed."""
    edited = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    state = State(edited, Settings(Goal.SPEED, engine=target), None)
    stages.run([operators.expand, bias_softmax.separate, key_transposes.straighten], state, ())

    def make_stages():
        stages.run([fusing.fuse_attention], state, ())

    fusion.fuse(edited, state.facts, leave=(), bodies=state.bodies, make_stages=make_stages)
    shapes.refresh(edited, state.facts)
    return state


def stages_of(state):
    return [node for node in state.model.graph.all_nodes() if (node.domain, node.op_type) == (ops.DOMAIN, "Attention")]


def run_staged(state, feeds, tolerance=1e-4):
    """The outputs by way of the bodies. Each stage's twin must give what its body gives."""
    proto, nodes = ir.to_proto(state.model), [node for node in stages_of(state) if node.graph is state.model.graph]
    names = [each.name for each in proto.graph.output]
    inner = dict.fromkeys(value.name for node in nodes for value in (*node.inputs, *node.outputs) if value)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner if name not in (*names, *feeds))
    results = models.plain_session(proto, optimise=False).run(None, feeds)
    values = feeds | dict(zip((each.name for each in proto.graph.output), results, strict=True))
    for node in nodes:
        twins = run_numpy(op_of(node), [value and values[value.name] for value in node.inputs])
        assert_close(twins, [values[value.name] for value in node.outputs], tolerance)
    return [values[name] for name in names]


def assert_close(actual, expected, tolerance=1e-4):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
