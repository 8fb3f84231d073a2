"""Functions that hold a replaced node are inlined, and the others survive."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidModel
from ort_ops.graph.editing import MAX_NESTING
from tests.support import models

HEAD = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
X = {"x": np.array([0.5, -3], np.float32)}


def parse(graph, *functions):
    return models.parse(graph + "".join(f"\n{HEAD}\n{text}" for text in functions), imports=', "local" : 1')


def survivors(model):
    return [function.name for function in model.functions if function.domain == "local"]


def assert_runs_alike(model, rewritten):
    onnx.checker.check_model(rewritten, full_check=True)
    expected = models.run(models.plain_session(model), X)
    models.assert_same(models.Library("cpu").run(rewritten, X), expected)
    models.assert_same(models.run(models.plain_session(rewritten), X), expected)


def test_only_holders_and_their_callers_are_inlined(route):
    model = parse(
        "g (float[2] x) => (int32[2] y) { a = local.negate(x) b = local.text(a) y = local.outer(b) }",
        "negate (v) => (o) { o = Neg(v) }",
        "text (v) => (o) { s = Cast<to = 8>(v) o = Cast<to = 1>(s) }",
        "outer (v) => (o) { n = local.negate(v) o = local.inner(n) }",
        "inner <kind: int = 6> (v) => (o) { o = Cast<to: int = @kind>(v) }",
        "unused (v) => (o) { o = Cast<to = 6>(v) }",
    )
    result = ort_ops.rewrite(model, target=route, select="all")
    assert survivors(result.model) == ["negate", "text", "unused"]
    assert result.report.inlined_functions == ["local::outer", "local::inner"]
    assert (len(result.report.taken), len(result.report.declined)) == (1, 2)
    assert_runs_alike(model, result.model)


def test_a_function_in_which_nothing_gains_stays():
    model = parse("g (float[2] x) => (int32[2] y) { y = local.f(x) }", "f (v) => (o) { o = Cast<to = 6>(v) }")
    result = ort_ops.rewrite(model)
    assert result.model == model
    assert len(result.report.declined) == 1


def test_names_in_a_function_do_not_clash_with_the_graphs(route):
    model = parse(
        """g (float[2] x) => (float[2] y, float[2] "call/t") {
            [call] t = local.f(x)
            "call/t" = local.f(t)
            y = Neg(t)
        }""",
        """f (v) => (o) {
            t = Cast<to = 6>(v)
            yes = Constant<value = bool {1}>()
            o = If(yes) <then_branch = a () => (float[2] x) { x = Cast<to = 1>(t) },
                         else_branch = b () => (float[2] y) { y = Identity(v) }>
        }""",
    )
    assert_runs_alike(model, ort_ops.rewrite(model, target=route, select="all").model)


def test_a_function_that_calls_itself_is_refused():
    model = parse("g (float[2] x) => (float[2] y) { y = local.f(x) }", "f (v) => (o) { o = local.f(v) }")
    with pytest.raises(InvalidModel, match="calls itself"):
        ort_ops.rewrite(model)


def chain_of_functions(length, body):
    links = [f"f{n} (v) => (o) {{ {body.format(f'local.f{n + 1}')} }}" for n in range(length)]
    last = f"f{length} (v) => (o) {{ o = Cast<to = 1>(v) }}"
    return parse("g (float[2] x) => (float[2] y) { y = local.f0(x) }", *links, last)


def test_functions_that_double_at_each_level_are_refused_before_they_expand():
    content = chain_of_functions(28, "t = {0}(v) o = {0}(t)").SerializeToString()
    for load in (ort_ops.rewrite, ort_ops.restore, ort_ops.InferenceSession):
        with pytest.raises(InvalidModel, match="expand to more than"):
            load(content)


def test_calls_nested_past_the_limit_are_refused():
    with pytest.raises(InvalidModel, match=f"more than {MAX_NESTING} deep"):
        ort_ops.rewrite(chain_of_functions(MAX_NESTING + 1, "o = {0}(v)"))


def nested_branches(depth):
    model = models.parse("g (float[2] x, bool c) => (int32[2] y0) <int32[2] zero = {0, 0}> { y0 = Identity(zero) }")
    graph = model.graph
    for level in range(1, depth + 1):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.node.add(op_type="Identity", input=["zero"], output=[f"y{level}"])
            graph.output.add(name=f"y{level}")
    graph.node[0].CopyFrom(onnx.helper.make_node("Cast", ["x"], [f"y{depth}"], to=6))
    return model


def test_subgraphs_nest_up_to_the_limit_and_no_further():
    rewritten = ort_ops.rewrite(nested_branches(MAX_NESTING).SerializeToString(), select="all").model
    assert models.ours(onnx.ModelProto.FromString(rewritten.SerializeToString())) == ["Cast"]
    for model in (nested_branches(MAX_NESTING + 1), nested_branches(200), nested_branches(40).SerializeToString()):
        with pytest.raises(InvalidModel, match=f"more than {MAX_NESTING} deep"):
            ort_ops.rewrite(model)
