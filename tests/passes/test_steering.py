"""`keep` and `sizes`, for files, sessions, the compiler and the command."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidInput
from ort_ops.graph import editing
from ort_ops.passes.state import Target
from ort_ops.rewrite.engines import for_engine
from tests.support import emulated, models
from tests.support.command import ort_ops_command

CHAIN = """g (float[batch,512] x) => (int32[batch,512] y) {
    a = Exp(x) b = Abs(a) [middle] c = Sqrt(b) d = Neg(c) e = Floor(d) y = Cast<to = 6>(e)
}"""
# As torch exports `x.squeeze(0)`. With another batch than 1, ONNX Runtime refuses the first branch.
SQUEEZE = """g (float[batch,n] x) => (float[?] y, float[batch,n] z)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] all = {-1}> {
    s = Shape(x) rows = Gather(s, zero) alone = Equal(rows, one)
    t = If<then_branch = a () => (float[?] p) { p = Squeeze(x, zero) },
           else_branch = b () => (float[?] q) { q = Reshape(x, all) }>(alone)
    y = Hardmax(t) z = Reshape(y, s)
}"""


def stock_nodes(model):
    return [
        node.op_type for node in models.nodes(model.graph) if node.domain != "ort_ops" and node.op_type != "Constant"
    ]


def left_for_engines(model, tmp_path, **steering):
    onnx.save(model, tmp_path / "m.onnx")
    graph = for_engine(tmp_path / "m.onnx", Target(90), **steering)[0].model.graph
    return [node.op_type for node in editing.all_nodes(graph) if not node.domain and node.op_type != "Constant"]


@pytest.mark.parametrize(
    ("keep", "left"), [([], []), (["middle"], ["Sqrt"]), (["Sqrt", "LSTM"], ["Sqrt"]), (["y"], ["Cast"])]
)
def test_kept_nodes_stay_and_the_rest_fuses(keep, left, tmp_path):
    model = models.parse(CHAIN)
    result = ort_ops.rewrite(model, keep=keep)
    assert stock_nodes(result.model) == left == left_for_engines(model, tmp_path, keep=keep)
    assert [each.reason for each in result.report.declined] == ["you asked to keep it"] * (left == ["Cast"])


@pytest.mark.parametrize(
    ("body", "keep"),
    [
        ("t = Transpose<perm=[0,2,3,1]>(x) y = MatMul(x, t)", ["Transpose", "MatMul"]),
        ("s = MatMul(x, x) p = Softmax(s) y = MatMul(p, x)", ["MatMul", "Softmax"]),
        ("y = Conv<strides=[8,8]>(x, x)", ["Conv"]),
        ("i = Identity(x) d = Dropout(i) y = Reshape(d, sizes)", ["Identity", "Dropout", "Reshape"]),
        ("s = Shape(x) y = Expand(x, s)", ["Shape", "Expand"]),
    ],
)
def test_no_pass_touches_a_kept_node(body, keep, tmp_path):
    model = models.parse(f"g (float16[8,8,8,8] x) => (y) <int64[4] sizes = {{8, 8, 8, 8}}> {{ {body} }}")
    assert left_for_engines(model, tmp_path, keep=keep) == [node.op_type for node in model.graph.node]


def test_what_is_inside_a_kept_node_stays_too(tmp_path):
    model = models.parse(
        """g (float[n,512] x, bool c) => (float[n,512] y) {
            [choice] i = If<then_branch = a () => (float[n,512] p) { e = Exp(x) p = Abs(e) },
                            else_branch = b () => (float[n,512] q) { q = Neg(x) }>(c)
            y = local.Last(i)
        }
        <domain: "local", opset_import: ["" : 18]> Last (p) => (q) { s = Sin(p) q = Cast<to = 1>(s) }""",
        imports=', "local" : 1',
    )
    assert ort_ops.rewrite(model, keep=["choice", "Last"]).model == model != ort_ops.rewrite(model, keep=["Last"]).model
    assert left_for_engines(model, tmp_path, keep=["choice", "Last"]) == ["If", "Exp", "Abs", "Neg"]


def test_a_rule_passes_over_a_match_that_holds_a_kept_node():
    @ort_ops.custom_op("test::RootOfSize", outputs=lambda x: [(x.shape, x.dtype)])
    def root_of_size(x, out):
        out[...] = np.sqrt(abs(x))

    rules = [ort_ops.Rule(lambda g, x: g.op("Sqrt", g.op("Abs", x)), root_of_size)]
    for keep, count in (([], 1), (["Abs"], 0)):
        assert (
            stock_nodes(ort_ops.rewrite(models.parse(CHAIN), rules=rules, keep=keep).model).count("RootOfSize") == count
        )


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("route", ["file", "cpu", "emulator", "override", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fixed_size_folds_its_arithmetic_and_refuses_another(route, batch):
    model, sizes = models.parse(SQUEEZE), {"batch": batch, "n": 3}
    if route == "file":
        result = ort_ops.rewrite(model, sizes=sizes)
        assert not {"If", "Shape", "Gather", "Equal"} & set(stock_nodes(result.model))
        session, report = models.plain_session(result.model), result.report
    elif route == "cpu":
        report = (session := ort_ops.InferenceSession(model.SerializeToString(), sizes=sizes)).report
    else:
        options = models.quiet_options()
        for name, size in sizes.items() if route == "override" else ():
            options.add_free_dimension_override_by_name(name, size)
        with emulated.providers_of(route) as providers:
            given = None if route == "override" else sizes
            report = (
                session := ort_ops.InferenceSession(model.SerializeToString(), options, providers, sizes=given)
            ).report
    assert (report.sizes, f"'batch' = {batch}" in str(report)) == (sizes, True)
    assert [value.shape for value in (*session.get_inputs(), *session.get_outputs())] == [
        [batch, 3],
        [3 * batch],
        [batch, 3],
    ]
    feeds = {"x": np.arange(3 * batch, dtype=np.float32).reshape(batch, 3)}
    models.assert_same(session.run(None, feeds), models.plain_session(model).run(None, feeds))
    with pytest.raises(Exception, match=rf"input: x[\s\S]*index: 0 Got: 5 Expected: {batch}"):
        session.run(None, {"x": np.zeros((5, 3), np.float32)})


@pytest.mark.parametrize(
    ("steering", "message"),
    [
        ({"keep": "Sqrt"}, "Give a list"),
        ({"keep": ["midle"]}, "'midle', which is no node"),
        ({"sizes": [1]}, "Give a dict"),
        ({"sizes": {"batch": -1}}, "0 or more"),
        ({"sizes": {"batch": 1.0}}, "0 or more"),
        ({"sizes": {"bach": 1}}, r"a free axis 'bach'.*\['batch'\]"),
        ({"sizes": {"batch": 1}, "example_inputs": {"x": np.zeros((2, 512))}}, "batch = 2, which is fixed to 1"),
    ],
)
@pytest.mark.parametrize("function", [ort_ops.rewrite, ort_ops.InferenceSession])
def test_a_mistake_is_named(function, steering, message):
    with pytest.raises(InvalidInput, match=message):
        function(models.parse(CHAIN).SerializeToString(), **steering)


def test_the_command_steers_and_checks_at_the_fixed_size(tmp_path):
    onnx.save(models.parse(CHAIN), source := tmp_path / "m.onnx")
    steering = "--keep", "middle", "--fix", "batch=7"
    report = ort_ops_command("rewrite", source, "-o", tmp_path / "out.onnx", *steering, "--json").json()
    assert (report["sizes"], report["check"]["status"]) == ({"batch": 7}, "agrees")
    assert stock_nodes(onnx.load(tmp_path / "out.onnx")) == ["Sqrt"]
    assert "Fixed: 'batch' = 7" in ort_ops_command("inspect", source, *steering).out
    timed = ort_ops_command("bench", source, *steering, "--rounds", 1, "--no-profile", "--device", "cpu", "--json")
    assert "7" in timed.json()["inputs"]["x"]
    assert "--fix 'batch' is not NAME=SIZE" in ort_ops_command("inspect", source, "--fix", "batch").err
