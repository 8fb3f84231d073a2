"""Rules replace exactly what their patterns say, and keep the original as the node's body."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidInput
from tests.support import models
from tests.support.releases import since
from tests.support.user_ops import X, array_module

calls = []


@ort_ops.custom_op("test::Gate", outputs=lambda x: [(x.shape, x.dtype)])
def gate(x, out, *, alpha: float = 1.0):
    calls.append(alpha)
    out[...] = x * array_module(x).where(x < 0, alpha * x, x)


GATE = ort_ops.Rule(lambda g, x, *, alpha: g.op("Mul", x, g.op("LeakyRelu", x, alpha=alpha)), gate)
FEEDS = {"x": X - 3}


def model_of(nodes, outputs="float[2, 3] y", functions=""):
    text = f"g (float[2, 3] x) => ({outputs}) <float two = {{2}}, float[1] three = {{3}}> {{ {nodes} }} {functions}"
    return models.parse(text, imports=', "local" : 1')


def types(model):
    return [node.op_type for node in models.nodes(model.graph)]


@pytest.mark.parametrize("select", ["profitable", "all"])
@since("1.27")  # An older one runs the second node as its body.
def test_a_pattern_becomes_one_node_that_runs_with_and_without_the_library(route, device, select):
    model = model_of("a = LeakyRelu <alpha = 0.5> (x)  b = Mul (a, x)  c = LeakyRelu (b)  y = Mul (b, c)")
    expected = models.run(models.plain_session(model), FEEDS)

    result = ort_ops.rewrite(model, route, select, rules=[GATE])

    assert [decision.name for decision in result.report.taken] == ["a", "b", "c", "y"]
    onnx.checker.check_model(result.model, full_check=True)
    models.assert_same(models.run(models.plain_session(result.model), FEEDS), expected)
    library = models.Library(device)
    ours = ort_ops.InferenceSession(result.model.SerializeToString(), providers=library.providers)
    for session in (library.session(result.model), ours):
        calls.clear()
        models.assert_same(session.run(None, FEEDS), expected)
        assert calls == [0.5, np.float32(0.01)]
    assert types(ort_ops.restore(result.model)) == types(model)


def test_matches_in_subgraphs_and_functions():
    branch = "{0} () => (float[2, 3] {0}y) {{ {0}a = LeakyRelu (x)  {0}y = Mul (x, {0}a) }}"
    nodes = f"""c = Cast <to = 9> (two)
        b = If <then_branch = {branch.format("t")}, else_branch = {branch.format("e")}> (c)  y = local.F (b)"""
    function = '<domain: "local", opset_import: ["" : 18]> F (p) => (q) { r = LeakyRelu (p)  q = Mul (p, r) }'
    model = model_of(nodes, functions=function)
    rewritten = ort_ops.rewrite(model, rules=[GATE]).model
    assert types(rewritten).count("Gate") == 3
    models.assert_same(models.Library("cpu").run(rewritten, FEEDS), models.run(models.plain_session(model), FEEDS))


@pytest.mark.parametrize(
    ("pattern", "nodes", "matches"),
    [
        (lambda g, x: g.op("Pow", x, 2), "y = Pow (x, two)", True),
        (lambda g, x: g.op("Pow", x, 3), "y = Pow (x, two)", False),
        (lambda g, x: g.op("Pow", x, [3]), "y = Pow (x, three)", True),
        (lambda g, x: g.op("Pow", x, 2), "y = Pow (two, x)", False),
        (lambda g, x, *, alpha: g.op("Mul", x, alpha), "y = Mul (two, x)", True),
        (lambda g, x, *, alpha: g.op("Mul", x, alpha), "y = Mul (x, x)", False),
        (lambda g, x: g.op("Mul", x, x), "y = Mul (x, two)", False),
        (lambda g, x: g.op("Elu", x), "y = Elu <alpha = 1.0> (x)", True),
        (lambda g, x: g.op("Elu", x), "y = Elu <alpha = 0.1> (x)", False),
        (lambda g, x: g.op("Elu", x, alpha=0.1), "y = Elu <alpha = 0.1> (x)", True),
        (lambda g, x: g.op("Elu", x, alpha=0.1), "y = Elu (x)", False),
        (lambda g, x: g.op("Clip", x), "y = Clip (x, two)", False),
        (lambda g, x: g.op("Clip", x, None, 2), 'y = Clip (x, "", two)', True),
    ],
)
def test_what_matches(pattern, nodes, matches):
    model = model_of(nodes)
    rewritten = ort_ops.rewrite(model, rules=[ort_ops.Rule(pattern, gate)]).model
    assert (types(rewritten) == ["Gate"]) == matches
    expected = models.run(models.plain_session(model), FEEDS)
    models.assert_same(models.run(models.plain_session(rewritten), FEEDS), expected)


@pytest.mark.parametrize(
    ("rule", "nodes", "reason"),
    [
        (GATE, "a = LeakyRelu (x)  b = Mul (x, a)  y = Add (a, b)", "'a' is also needed elsewhere"),
        (ort_ops.Rule(lambda g, x: g.op("Neg", x), gate, when=lambda x: x.ndim > 2), "y = Neg (x)", "is false"),
        (ort_ops.Rule(lambda g, x: g.op("IsNaN", x), gate), "a = IsNaN (x)  y = Where (a, x, x)", "float, not bool"),
        (ort_ops.Rule(lambda g, x: g.op("Transpose", x), gate), "a = Transpose (x)  y = Max (x, x)", "another shape"),
        (ort_ops.Rule(lambda g, x, *, alpha: g.op("Mul", x, alpha), gate), "y = Mul (x, three)", "Give a number"),
    ],
)
def test_a_near_miss_is_explained(rule, nodes, reason):
    result = ort_ops.rewrite(model_of(nodes), select="all", rules=[rule])
    assert not result.report.taken
    assert [decision for decision in result.report.declined if reason in decision.reason]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda g, x: x, "must return g.op"),
        (lambda g, x: g.op("Sigmoidal", x), "not a standard ONNX operator"),
        (lambda g, x, *, alpha: g.op("Neg", x), r"does not use \['alpha'\]"),
        (lambda g, x, y: g.op("Add", x, y), "given 2 inputs"),
        (lambda g, x, *, beta: g.op("Elu", x, alpha=beta), "no attribute 'beta'"),
    ],
)
def test_a_wrong_rule_is_refused(pattern, message):
    with pytest.raises(InvalidInput, match=message):
        ort_ops.Rule(pattern, gate)
