"""`rewrite` refuses a wrong result, and raises no false alarm."""

import dataclasses

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.cli import check, feeds
from ort_ops.cli.check import trial
from ort_ops.rewrite import api
from tests.support import models
from tests.support.command import ort_ops_command as run
from tests.support.fusing import fused
from tests.support.random_regions import random_region

CHAIN = "g (float[n, 512] x) => (float[n, 512] y) { a = Abs(x) b = Sqrt(a) c = Neg(b) y = Exp(c) }"
# Stock's integer division traps on the least integer over -1.
TRAP = """g (int32[n] x) => (int32[n] y) <int32 least = {-2147483648}, int32 one = {1}> {
    zeros = Sub(x, x) top = Add(zeros, least) bottom = Sub(zeros, one) y = Div(top, bottom) }"""


@pytest.fixture
def verdict(tmp_path):
    """The verdict of the check, in this process, on `rewritten` as a rewrite of `original`."""

    def judge(original, rewritten, **arrays):
        original, rewritten = (models.parse(each) if isinstance(each, str) else each for each in (original, rewritten))
        onnx.save(original, tmp_path / "original.onnx")
        inputs = [arrays] if arrays else feeds.assorted(original)
        return list(trial.verdicts(trial.Job(tmp_path / "original.onnx", rewritten.SerializeToString(), inputs)))[-1]

    return judge


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `rewrite --json` on a model, with `planted` in the place of the rewriter's result."""

    def rewrite(original, planted=None, *options):
        onnx.save(models.parse(original), tmp_path / "in.onnx")
        if planted:
            result = dataclasses.replace(ort_ops.rewrite(models.parse(CHAIN)), model=models.parse(planted))
            result.model.doc_string = "planted"
            monkeypatch.setattr(api, "rewrite", lambda *arguments, **keywords: result)
        done = run("rewrite", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--json", *options)
        written = [str(path) for path in tmp_path.iterdir() if path.name != "in.onnx"]
        assert done.json()["written"] == written
        return done.status, done.json()["check"]["status"], bool(written), done.json()["check"]["detail"]

    return rewrite


def graph(body, x="float[n, m]", y="float[n, m]", constants="float k = {3}"):
    return f"g ({x} x) => ({y} y) <{constants}> {{ {body} }}"


def test_a_wrong_result_is_not_written_unless_asked(command):
    wrong = CHAIN.replace("Neg", "Identity")

    *outcome, detail = command(CHAIN, wrong)

    assert outcome == [1, "differs", False] and "output 'y' differs" in detail
    assert command(CHAIN, wrong, "--no-verify")[:3] == (0, "skipped", True)


def test_a_crash_of_stock_decides_nothing(command):
    assert command(TRAP, TRAP)[:3] == (0, "undecided", True)


def test_a_result_that_crashes_is_not_written(command):
    assert command(TRAP.replace("Div", "Mul"), TRAP)[:3] == (1, "differs", False)


def test_an_endless_model_is_stopped(command, monkeypatch):
    endless = """g (float[n] x) => (float[n] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
            d = Identity(c) w = Neg(v) }> }"""
    monkeypatch.setattr(check, "SECONDS", 2)

    assert command(endless, endless) == (0, "undecided", True, "the check did not end in 2 s")


def test_what_cannot_be_run_is_only_said(command, monkeypatch):
    sequence = "g (seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }"
    assert command(sequence, sequence)[:2] == (0, "undecided")
    monkeypatch.setattr(check, "MOST_WEIGHT_BYTES", 10)
    assert command(CHAIN, CHAIN) == (0, "undecided", True, "the model is too large to run quickly")


def test_a_model_that_is_left_alone_needs_no_check(command):
    assert command(graph("y = Neg(x)"))[:3] == (0, "skipped", True)


def test_a_repaired_model_is_not_held_to_its_original(tmp_path):
    broken = models.DATA / "paddle2onnx/tile_long.op11.broken.onnx"

    done = run("rewrite", broken, "-o", tmp_path / "out.onnx", "--repair")

    assert done.status == 0 and "cannot decide: a repaired model" in done.out


def test_both_the_body_and_the_kernel_are_checked(verdict):
    wrong_kernel, wrong_body = (ort_ops.rewrite(models.parse(CHAIN)).model for _ in range(2))
    assert verdict(CHAIN, wrong_kernel).status == "agrees"
    (program,) = (each for each in wrong_kernel.graph.node[0].attribute if each.name == "program")
    program.s = program.s.replace(b'"Neg"', b'"Abs"')
    (negation,) = (node for each in wrong_body.functions for node in models.nodes(each) if node.op_type == "Neg")
    negation.op_type = "Abs"

    assert verdict(CHAIN, wrong_kernel).detail.startswith("with the library, on inputs 'x' float32[3, 512]")
    assert verdict(CHAIN, wrong_body).detail.startswith("without the library, on inputs 'x' float32[3, 512]")


HALF = {"x": "float16[n, m]", "y": "float16[n, m]", "constants": "float16 k = {15872}"}  # 1.5
DRAW = "r = RandomNormalLike(x) "
WRONG = {
    "by a thousandth": (graph("y = Tanh(x)"), graph("t = Tanh(x) y = Mul(t, k)", constants="float k = {1.001}")),
    "in float16": (graph("y = Tanh(x)", **HALF), graph("t = Tanh(x) y = Mul(t, k)", **HALF)),
    "behind a Floor": (graph("t = Mul(x, k) y = Floor(t)"), graph("t = Mul(x, k) y = Round(t)")),
    "only where sizes differ": (graph("y = Identity(x)"), graph("t = Transpose(x) s = Shape(t) y = Reshape(x, s)")),
    "NaN for a number": (graph("t = Sqrt(x) y = Mul(t, t)"), graph("y = Identity(x)")),
    "under the same draws": (graph(DRAW + "y = Add(x, r)"), graph(DRAW + "y = Sub(x, r)")),
    "a failing run": (graph("y = Neg(x)"), graph("y = Reshape(x, k)", constants="int64[2] k = {11, 13}")),
    "a failing load": (graph("y = Neg(x)"), graph("y = Unheard(x)")),
    "in a subgraph": tuple(
        graph(
            f"y = If(k) <then_branch = a () => (float[n, m] p) {{ p = {op}(x) }},"
            " else_branch = b () => (float[n, m] q) { q = Exp(x) }>",
            constants="bool k = {1}",
        )
        for op in ("Sin", "Tanh")
    ),
    "beside sizes worked out in floats": tuple(
        graph(
            "s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, k) h = Div(g, k) i = Cast<to = 7>(h) r = Reshape(x, i)"
            f" y = {op}(r)"
        )
        for op in ("Sin", "Tanh")
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_planted_fault_is_found(verdict, name):
    assert verdict(*WRONG[name]).status == "differs"


TENTHS = np.arange(1, 201, dtype=np.float32).reshape(4, 50)
# Each is the same function twice, but for the last bit or for a case that ONNX leaves open.
DIVIDED, MULTIPLIED = "t = Div(x, k) ", "r = Reciprocal(k) t = Mul(x, r) "
EDGE = {"constants": "float k = {41}"}
INTEGERS = {"y": "int32[n, m]", "constants": "float k = {1e30}, double most = {2147483647}"}
QUANTISED = "q, s, z = DynamicQuantizeLinear(t) y = DequantizeLinear(q, s, z)"
SENSITIVE = {
    "Floor": (graph(DIVIDED + "y = Floor(t)", **EDGE), graph(MULTIPLIED + "y = Floor(t)", **EDGE)),
    "a count": tuple(
        graph(start + "f = Floor(t) e = Equal(f, t) y = NonZero(e)", y="int64[2, ?]", **EDGE)
        for start in (DIVIDED, MULTIPLIED)
    ),
    "cancellation": tuple(graph(start + "u = Mul(t, k) y = Sub(u, x)", **EDGE) for start in (DIVIDED, MULTIPLIED)),
    "a tie in ArgMax": tuple(
        graph(start + "u = Mul(t, k) v = Div(u, x) y = ArgMin<axis = 1>(v)", y="int64[n, 1]", **EDGE)
        for start in (DIVIDED, MULTIPLIED)
    ),
    "float16 inside": (
        graph("t = Div(x, k) h = Cast<to = 10>(t) s = Sqrt(h) e = Exp(s) y = Cast<to = 1>(e)"),
        graph("t = Div(x, k) s = Sqrt(t) e = Exp(s) h = Cast<to = 10>(e) y = Cast<to = 1>(h)"),
    ),
    "a saturating cast": (
        graph("t = Mul(x, k) y = Cast<to = 6>(t)", **INTEGERS),
        graph("t = Mul(x, k) w = Cast<to = 11>(t) c = Min(w, most) y = Cast<to = 6>(c)", **INTEGERS),
    ),
    "other draws": (graph(DRAW + "y = Add(x, r)"), graph("other = RandomNormalLike(x) y = Add(x, other)")),
    "dynamic quantisation": (graph("t = Identity(x) " + QUANTISED), graph("t = Add(x, k) " + QUANTISED)),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_sensitivity_is_no_fault(verdict, name):
    outcome = verdict(*SENSITIVE[name], x=TENTHS)

    assert outcome.status == "undecided" and "not all alike" in outcome.detail


def test_random_operators_get_the_same_draws_wherever_they_stand(verdict):
    moved = graph("a = Neg(x) b = Neg(a) " + DRAW + "y = Add(b, r)")

    assert verdict(graph(DRAW + "y = Add(x, r)"), moved).status == "agrees"


def test_no_valid_inputs_and_no_values_decide_nothing(verdict):
    picky = graph("y = Reshape(x, k)", y="float[11, 13]", constants="int64[2] k = {11, 13}")
    void = graph("z = Sub(x, x) y = Div(z, z)")

    assert "--inputs" in verdict(picky, picky).detail
    assert {verdict(picky, picky).status, verdict(void, void).status} == {"undecided"}


@pytest.mark.parametrize("seed", range(25))
def test_a_sound_fusion_raises_no_alarm_behind_a_step(verdict, seed):
    model, arrays = random_region(seed)
    for output in model.graph.output:
        if output.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            name, output.name = output.name, f"{output.name} stepped"
            model.graph.node.append(onnx.helper.make_node("Reciprocal", [name], [f"{name} large"]))
            model.graph.node.append(onnx.helper.make_node("Floor", [f"{name} large"], [output.name]))

    assert verdict(model, fused(model, portable=True)[0], **arrays).status != "differs"


NAN_INSIDE = np.array([[1, -1, 4, 9], [0, 1, 4, -1]] * 64, np.float32)
DELIBERATE = {
    "ReduceMax of NaN": graph(
        "s = Sqrt(x) r = ReduceMax(s, k) y = Neg(r)", y="float[n, 1]", constants="int64[1] k = {1}"
    ),
    "Sign of NaN": graph("h = Cast<to = 10>(x) s = Sqrt(h) g = Sign(s) y = Cast<to = 1>(g)"),
    "PRelu of 0": graph("r = Reciprocal(x) p = PRelu(x, r) y = Neg(p)"),
    "a cast out of range": graph("t = Mul(x, k) s = Sqrt(t) y = Cast<to = 6>(s)", **INTEGERS),
    "fractional indices": graph(
        "t = Div(x, k) y = OneHot(t, depth, values)",
        y="float[n, m, 4]",
        constants="float k = {2}, float depth = {4}, float[2] values = {0, 1}",
    ),
    "NonZero of a scalar": graph("t = ReduceSum<keepdims = 0>(x) y = NonZero(t)", y="int64[?, ?]"),
}


@pytest.mark.parametrize("name", DELIBERATE)
def test_where_we_differ_on_purpose_there_is_no_alarm(verdict, name):
    result = ort_ops.rewrite(models.parse(DELIBERATE[name]))

    outcome = verdict(DELIBERATE[name], result.model, x=NAN_INSIDE)

    assert result.report.changed and outcome.status != "differs"


@pytest.mark.parametrize(
    "original",
    [
        graph("a = Tanh(x) b = Sigmoid(a) y = Cast<to = 8>(b)", y="string[n, m]"),
        graph("a = Mul(x, k) y = Softplus(a)", "double[n, m]", "double[n, m]", "double k = {1000}"),
        graph("a = Mul(x, k) y = Softplus(a)", **HALF | {"constants": "float16 k = {25552}"}),
    ],
    ids=["floats as text", "Softplus of a large float64", "Softplus of a large float16"],
)
def test_a_sound_rewrite_is_not_refused(verdict, original):
    assert verdict(original, ort_ops.rewrite(models.parse(original)).model).status == "undecided"


def test_a_model_with_an_input_of_text_is_checked(command):
    text = "g (string[n] s, float[n, m] x) => (string[n] t, float[n, m] y) { t = Identity(s) a = Abs(x) y = Neg(a) }"
    assert command(text)[:2] == (0, "agrees")
