"""The stages that products become, and that their twins give what stock gives."""

import itertools
import random

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest

from ort_ops.graph.bodies import op_of
from ort_ops.passes import pipeline
from ort_ops.passes.state import Goal, Settings, Target
from ort_ops.runtime.execute import run_numpy
from tests.support import models
from tests.support.fusing import random_feeds
from tests.support.products import model_with_weights

SIZES = {"b": 2, "n": 3, "m": 5}


def rewritten(model, target=Target(90)):  # noqa: B008  # It is frozen.
    return pipeline.run(
        lambda: ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString())),
        Settings(Goal.SPEED, engine=target),
    )


def run_twins(graph, feeds):
    values = {name: value.const_value.numpy() for name, value in graph.initializers.items()} | feeds
    for node in graph:
        inputs = [value and values[value.name] for value in node.inputs]
        if node.domain == "ort_ops":
            results = run_numpy(op_of(node), inputs)
        else:
            given = {value.name: values[value.name] for value in node.inputs if value}
            results = onnx.reference.ReferenceEvaluator(ir.to_proto(node)).run(None, given)
        values.update(zip((value.name for value in node.outputs), results, strict=True))
    return [values[value.name] for value in graph.outputs]


def stages(text, sizes=(SIZES,), **weights):
    """The operators of each Product's nodes, once the results have been checked."""
    model = model_with_weights(text, np.float32, **weights)
    outcome, stock = rewritten(model), models.plain_session(model, optimise=False)
    for each in sizes:
        feeds = random_feeds(model, **each)
        for got, wanted in zip(run_twins(outcome.model.graph, feeds), stock.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
    names = {node.name for node in outcome.model.graph if node.op_type == "Product"}
    return [" ".join(region.op_types) for region in outcome.report.regions if region.name in names]


def test_a_post_norm_layer_is_products_and_nothing_else():
    text = """g (float[b, n, 8] x) => (y) {
      a = LayerNormalization(x, c)
      q0 = MatMul(a, wq)  q = Add(q0, c)  k0 = MatMul(a, wk)  k = Add(k0, c)  v0 = MatMul(a, wv)  v = Add(c, v0)
      mixed = Hardmax(q)  other = Hardmax(k)  third = Hardmax(v)
      o0 = MatMul(mixed, wq)  o1 = Add(o0, c)  o = Add(o1, a)
      h = LayerNormalization(o, c)
      u0 = MatMul(h, wk)  u1 = Add(u0, c)  u2 = Erf(u1)  u = Mul(u1, u2)
      d0 = MatMul(u, wv)  d = Add(d0, h)
      y = Concat<axis = 0>(d, other, third)
    }"""

    assert stages(text, c=(8,), wq=(8, 8), wk=(8, 8), wv=(8, 8)) == [
        "LayerNormalization MatMul MatMul MatMul Add Add Add",
        "MatMul Add Add",
        "LayerNormalization MatMul Add Erf Mul",
        "MatMul Add",
    ]


def test_a_gate_and_its_spelled_out_norm_share_a_stage():
    text = """g (float[b, n, 8] x) => (y) <int64[1] last = {-1}> {
      s = Abs(x)  m = ReduceMean(s, last)  r = Div(x, m)
      gate = MatMul(r, wg)  open = Tanh(gate)  up = MatMul(r, wu)  y = Mul(open, up)
    }"""

    assert stages(text, wg=(8, 6), wu=(8, 6)) == ["Abs ReduceMean Div MatMul MatMul Tanh Mul"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("p = MatMul(x, w)  a = Add(p, c)  s = Add(a, x)  r = Relu(s)  y = Softmax(r)", ["MatMul Add Add Relu"]),
        ("p = MatMul(x, w)  a = Add(p, c)  s = Mul(a, c)  y = Softmax(s)", ["MatMul Add"]),
        ("p = MatMul(x, w)  a = Add(p, column)  y = Softmax(a)", ["MatMul"]),
        ("p = MatMul(x, w)  e = Exp(x)  a = Add(p, e)  y = Softmax(a)", ["MatMul"]),
        ("p = MatMul(x, w)  a = Tanh(p)  h = Hardmax(p)  y = Add(a, h)", ["MatMul"]),
        ("p = MatMul(x, w)  y = Add(p, wide)", ["MatMul"]),
        ("p = MatMul(x, w)  q = MatMul(p, w)  y = Add(p, q)", ["MatMul", "MatMul Add"]),
        ("g = Gather(x, rows)  a = LayerNormalization(g, c)  y = MatMul(a, w)", ["MatMul"]),
        ("a = LayerNormalization(x, c)  h = Hardmax(a)  p = MatMul(a, w)  y = Add(p, h)", ["MatMul Add"]),
        (
            "t = Transpose(tall)  p = MatMul(x, t)  e = Exp(x)  q = MatMul(e, t)  y = Concat<axis = 0>(p, q)",
            ["Transpose MatMul"] * 2,
        ),
        ("t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, x)", ["Transpose MatMul"]),
        ("e = Exp(x)  t = Transpose<perm = [1, 0, 2]>(e)  y = MatMul(t, w)", ["MatMul"]),
        (
            "p = MatMul(x, w)  h = Hardmax(p)  r = MatMul(h, w)  q = MatMul(x, w2)  y = Max(r, q)",
            ["MatMul", "MatMul Max", "MatMul"],
        ),
    ],
)
def test_a_stage_takes_only_what_no_neighbour_does_for_less(nodes, expected):
    text = f"g (float[b, 3, 8] x) => (y) <int64[2] rows = {{1, 0}}> {{ {nodes} }}"

    assert stages(text, w=(8, 8), w2=(8, 8), tall=(1024, 8), c=(8,), column=(3, 1), wide=(4, 1, 1, 8)) == expected


def test_an_epilogue_goes_on_through_a_reshape():
    text = """g (float[b, n, 8] x) => (y) <int64[2] flat = {-1, 8}> {
      rows = Reshape(x, flat)  p = Gemm(rows, w, c)  shape = Shape(x)  back = Reshape(p, shape)  y = Add(back, x)
    }"""

    assert stages(text, w=(8, 8), c=(8,)) == ["Gemm Reshape Add"]


@pytest.mark.parametrize(("a", "b", "addend"), list(itertools.product([0, 1], [0, 1], [(), (4,), (4, 1), (4, 4)])))
def test_gemm(a, b, addend):
    text = f"g (float[4, 4] x) => (y) {{ y = Gemm<transA = {a}, transB = {b}, alpha = 0.5, beta = 3.0>(x, w, c) }}"

    assert stages(text, w=(4, 4), c=addend) == ["Gemm"]


def test_fused_gemm():
    node = 'com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.25>(x, w, c)'

    assert stages(f"g (float[n, 4] x) => (y) {{ y = {node} }}", w=(4, 6), c=(6,)) == ["FusedGemm"]


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul(flags):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    attributes = ", ".join(f"{name} = {flag}" for name, flag in zip(names, flags, strict=True))
    node = f"com.microsoft.FusedMatMul<alpha = 0.5, {attributes}>(x, z)"

    assert stages(f"g (float[n, n, n, n] x, float[n, n, n, n] z) => (y) {{ y = {node} }}") == ["FusedMatMul"]


@pytest.mark.parametrize(
    ("equation", "left", "right", "taken"),
    [
        ("ik,kj->ij", "n,4", "4,m", True),
        ("ki, jk -> ji", "4,n", "m,4", True),
        ("bqhd,bkhd->bhqk", "b,n,2,4", "b,m,2,4", True),
        ("...ik,...kj->...ij", "b,1,n,4", "1,2,4,m", True),
        ("bnd,dhk->bnhk", "b,n,4", "4,2,3", True),
        ("bnhk,hkd->bnd", "b,n,2,3", "2,3,4", True),
        ("bnmc,bqc->bqnm", "b,n,m,4", "b,2,4", True),
        ("ik,kj->ij", "n,1", "4,m", False),
        ("ik,kj->i", "n,4", "4,m", False),
        ("ii,ij->ij", "n,n", "n,m", False),
        ("bik,bij->kj", "b,n,4", "b,n,m", False),
    ],
)
def test_einsum(equation, left, right, taken):
    text = f'g (float[{left}] x, float[{right}] z) => (y) {{ y = Einsum<equation = "{equation}">(x, z) }}'

    assert stages(text) == ["Einsum"] * taken


def test_an_outer_product_is_pointwise():
    assert stages("g (float[b, n, 1] x, float[1, m] z) => (y) { p = MatMul(x, z)  y = Cos(p) }") == []


@pytest.mark.parametrize(
    ("inputs", "node", "reason"),
    [
        ("double[n, 4] x, double[4, 4] z", "MatMul(x, z)", "none of float32"),
        ("float[64, 4, 1, 32] x, float[4, 32, 32] z", "MatMul(x, z)", "repeats along a part of the batch"),
        ("float[4, 4] x, float[4, 4] z", "Gemm<beta = 0.0>(x, z, z)", "multiplies by 0"),
    ],
)
def test_the_report_says_why_a_product_stays(inputs, node, reason):
    outcome = rewritten(models.parse(f"g ({inputs}) => (y) {{ y = {node} }}"))

    assert [node.domain for node in outcome.model.graph] == [""]
    assert any(reason in note for note in outcome.report.notes)


def test_layers_get_equal_operators_that_know_their_weights_and_target():
    text = "g (float[n, 8] x, float[8] c) => (y) { p = MatMul(x, w)  h = Add(p, c)  q = MatMul(h, v)  y = Add(q, c) }"

    outcome = rewritten(model_with_weights(text, np.float32, w=(8, 8), v=(8, 8)), Target(90, tf32=False, timed=True))

    first, second = outcome.model.graph
    op = op_of(first)
    assert op == op_of(second)
    assert ([first.inputs[place].name for place in op.weights], op.tf32, op.timed) == (["w"], False, True)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_keeps_its_results(seed):
    rng, values, lines = random.Random(seed), ["x"], []
    forms = [
        "MatMul({0}, w)",
        "MatMul({0}, v)",
        "MatMul({0}, {1})",
        "Gemm({0}, w, {1})",
        "Add({0}, {1})",
        "Add({0}, c)",
    ]
    forms += ["Mul({0}, {1})", "Tanh({0})", "LayerNormalization({0}, c)", "Transpose({0})"]
    for number in range(14):
        form = rng.choices(forms, [4, 4, 1, 1, 4, 2, 1, 2, 3, 1])[0]
        lines.append(f"t{number} = " + form.format(rng.choice(values[-3:]), rng.choice(values)))
        values.append(f"t{number}")
    unread = [name for name in values[1:] if not any(f"{name}{end}" in line for line in lines for end in ",)")]
    outputs = dict.fromkeys([*unread, rng.choice(values[1:])])

    assert stages(f"g (float[6, 6] x) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", w=(6, 6), v=(6, 6), c=(6,))


@pytest.mark.parametrize(
    ("body", "weight", "factor", "wanted"),
    [
        ("p = MatMul(x, w)  y = Mul(c, p)", 256, 2**-6, 2**13),
        ("p = MatMul(x, w)  q = Div(p, c)  y = Div(q, c)", 256, -4, 2**15),
        ("p = com.microsoft.FusedMatMul<alpha = 0.5>(x, w)  q = Mul(p, c)  y = Relu(q)", 256, 2**-6, 2**12),
        ("s = Mul(x, c)  y = MatMul(s, w)", 2**-10, 2**10, 2**11),
    ],
)
def test_a_float16_product_is_scaled_before_it_can_overflow(body, weight, factor, wanted):
    model = models.parse(f"g (float16[n, 8] x) => (y) {{ {body} }}", imports=', "com.microsoft" : 1')
    for name, array in {"w": np.full((8, 8), weight), "c": np.array(factor)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float16), name))

    (result,) = run_twins(rewritten(model).model.graph, {"x": np.full((3, 8), 256, np.float16)})

    np.testing.assert_array_equal(result, np.full((3, 8), wanted, np.float16), strict=True)
