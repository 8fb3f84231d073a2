import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops.graph.bodies import op_of
from ort_ops.ops.attention import FIRST_KEPT, HOST_SLOTS
from ort_ops.ops.fused import Program
from ort_ops.passes import pipeline
from ort_ops.passes.state import Goal, Settings, Target
from tests.support import models
from tests.support.attention_stages import assert_close, run_staged, staged, stages_of
from tests.support.fusing import random_feeds
from tests.support.releases import since

HEADS = "float[B,2,Q,16] q, float[B,2,K,16] k, float[B,2,K,16] v"
PRODUCT = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt)"
FINISH = "p = Softmax<axis=-1>(z) y = MatMul(p, v)"
SIZES = {"B": 2, "Q": 3, "K": 5}

pytestmark = since("1.27")  # Stock runs these bodies, which only their overloads tell apart.


def parse(body, inputs=HEADS, outputs="float[?,?,?,?] y", constants="", opset=18):
    text = f"g ({inputs}) => ({outputs}) <{constants}> {{ {body} }}"
    return models.parse(text, opset, imports=', "com.microsoft" : 1')


def checked(model, tolerance=1e-4, **sizes):
    """The state after the passes, whose results are those of stock."""
    state, feeds = staged(model), random_feeds(model, **SIZES | sizes)
    assert_close(run_staged(state, feeds, tolerance), models.plain_session(model).run(None, feeds), tolerance)
    return state


def only_stage(state):
    """The operator, the types of its steps, and its inputs in device memory."""
    (node,) = stages_of(state)
    op = op_of(node)
    return op, [step.op_type for step in Program.decode(op.program, HOST_SLOTS).steps], node.inputs[HOST_SLOTS:]


def others(state):
    """The nodes beside the stages that work on the device."""
    nodes = [node for node in state.model.graph if node not in stages_of(state) and node.op_type != "Constant"]
    return [node.op_type for node in nodes if not state.facts[node.outputs[0]].host]


SPELLINGS = {
    "scaled after": (f"{PRODUCT} z = Div(s, four) {FINISH}", 0.25),
    "scaled before": (
        f"kt = Transpose<perm=[0,1,3,2]>(k) a = Div(q, four) b = Mul(four, kt) z = MatMul(a, b) {FINISH}",
        1,
    ),
    "FusedMatMul": (f"z = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(q, k) {FINISH}", 0.5),
    "capped": (f"{PRODUCT} a = Div(s, four) t = Tanh(a) z = Mul(t, four) {FINISH}", 0.25),
    "negated": (f"{PRODUCT} n = Neg(four) z = Mul(s, n) {FINISH}", 1),
    "reciprocal": (f"{PRODUCT} e = Exp(s) a = Add(e, four) z = Div(four, a) {FINISH}", 1),
    "guarded": (f"{PRODUCT} p = Softmax(s) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)", 1),
    "Einsum": (
        'z = Einsum<equation="bhkd,bhqd->bhqk">(k, q) p = Softmax(z) y = Einsum<equation="bhqk,bhkd->bqhd">(p, v)',
        1,
    ),
    "ellipsis": (
        'z = Einsum<equation="...qd,...kd->...qk">(q, k) p = Softmax(z) '
        'y = Einsum<equation="...kd,...qk->...dq">(v, p)',
        1,
    ),
    "values on the left": (
        f"{PRODUCT} p = Softmax(s) t = Transpose<perm=[0,1,3,2]>(p) u = Transpose<perm=[0,1,3,2]>(v) y = MatMul(u, t)",
        1,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_stage(name):
    body, scale = SPELLINGS[name]
    state = checked(parse(body, constants="float four = {4}, float zero = {0}"))

    op, _, _ = only_stage(state)
    assert (op.scale, op.guarded, others(state)) == (scale, name == "guarded", [])


DECODER = """
    cut = Reshape(x, split) t = Transpose<perm=[0,2,1,3]>(cut)
    q0, k0, v0 = Split<axis=1>(t, heads)
    a = Slice(k0, zero, eight, last) b = Slice(k0, eight, end, last) n = Neg(b) turned = Concat<axis=3>(n, a)
    c = Mul(k0, cos) d = Mul(turned, sin) k1 = Add(c, d)
    keys = Concat<axis=2>(past_keys, k1) values = Concat<axis=2>(past_values, v0)
    ku = Unsqueeze(keys, two) ke = Expand(ku, twice) k = Reshape(ke, joined)
    vu = Unsqueeze(values, two) ve = Expand(vu, twice) v = Reshape(ve, joined)
    kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q0, kt)
    lengths = Shape(s) rows = Gather(lengths, i2) columns = Gather(lengths, i3) first = Sub(columns, rows)
    qr = Range(first, columns, i1) qs = Unsqueeze(qr, last) ks = Range(i0, columns, i1) causal = LessOrEqual(ks, qs)
    real = Cast<to=9>(mask) padding = Unsqueeze(real, middle) both = And(causal, padding) bias = Where(both, nil, low)
    z = Add(s, bias) p = Softmax(z) o = MatMul(p, v) y = Transpose<perm=[0,2,1,3]>(o)
"""
DECODER_CONSTANTS = """int64[4] split = {0,0,8,16}, int64[3] heads = {4,2,2}, int64[1] zero = {0}, int64[1] eight = {8},
    int64[1] end = {16}, int64[1] last = {-1}, int64[1] two = {2}, int64[5] twice = {1,1,2,1,1},
    int64[4] joined = {0,4,-1,16}, int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i3 = {3},
    int64[2] middle = {1,2}, float nil = {0}, float low = {-1e30}"""


def decoder(outputs):
    inputs = "float[B,Q,128] x, float[Q,16] cos, float[Q,16] sin, int64[B,K] mask"
    pasts = "float[B,2,P,16] past_keys, float[B,2,P,16] past_values"
    return parse(
        DECODER, f"{inputs}, {pasts}", ", ".join(f"float[?,?,?,?] {name}" for name in outputs), DECODER_CONSTANTS
    )


@pytest.mark.parametrize(("outputs", "written"), [(["y", "keys", "values"], 2), (["y"], 0)])
@pytest.mark.parametrize("past", [2, 0])
def test_a_decoder_s_layer_is_one_stage_that_stores_no_square_mask(outputs, written, past):
    state = checked(decoder(outputs), P=past, K=past + 3)

    op, steps, inputs = only_stage(state)
    assert (op.written, len(Program.decode(op.program, HOST_SLOTS).outputs) - FIRST_KEPT) == (written, 2)
    assert {"Split", "Neg", "Range", "LessOrEqual", "And"} <= set(steps)
    assert [state.facts[value].dims[1:3] for value in inputs if not value.is_graph_input()] == [(1, 1)]


def test_like_layers_share_an_operator_and_leave_biases_to_their_products():
    layer = """m{n} = MatMul(x{n}, w) h{n} = Add(m{n}, b) t{n} = Transpose<perm=[0,2,1]>(h{n}) s{n} = MatMul(x{n}, t{n})
        z{n} = Add(s{n}, square) p{n} = Softmax(z{n}) x{after} = MatMul(p{n}, h{n})"""
    body = "square = Add(row, column)" + "".join(layer.format(n=n, after=n + 1) + "\n" for n in range(2))
    inputs = "float[B,K,16] x0, float[16,16] w, float[16] b, float[B,1,K] row, float[B,K,1] column"
    state = checked(parse(body, inputs, "float[?,?,?] x2"), tolerance=1e-2)

    first, second = map(op_of, stages_of(state))
    assert first == second
    assert others(state) == ["MatMul", "Fused"] * 2


def test_a_dear_bias_that_layers_share_is_stored():
    layer = "s{n} = MatMul({q}, kt) z{n} = Add(s{n}, bias) p{n} = Softmax(z{n}) {y} = MatMul(p{n}, v)\n"
    body = "kt = Transpose<perm=[0,1,3,2]>(k) d = Sub(row, column) bias = Sin(d)\n"
    body += layer.format(n=0, q="q", y="mid") + layer.format(n=1, q="mid", y="y")
    state = checked(parse(body, f"{HEADS}, float[K] row, float[Q,1] column"))

    assert (len(stages_of(state)), others(state)) == (2, ["Fused"])


def test_a_mask_is_not_read_again_after_an_output_could_have_overwritten_it():
    layer = "s{n} = MatMul({q}, kt) z{n} = Add(s{n}, bias) p{n} = Softmax(z{n}) {y} = MatMul(p{n}, v)\n"
    body = "k2 = Tanh(k) kt = Transpose<perm=[0,1,3,2]>(k2) bias = Neg(mask)\n"
    body += layer.format(n=0, q="q", y="mid") + layer.format(n=1, q="mid", y="y")
    state = checked(parse(body, f"{HEADS}, float[Q,K] mask", "float[?,?,?,?] mid, float[?,?,?,?] y"))

    assert "mask" not in [value.name for value in stages_of(state)[1].inputs if value]


def test_widened_factors_are_read_as_they_are_stored():
    body = """a = Cast<to=1>(q) b = Cast<to=1>(k) c = Cast<to=1>(v) kt = Transpose<perm=[0,1,3,2]>(b) s = MatMul(a, kt)
        p = Softmax(s) o = MatMul(p, c) t = Transpose<perm=[0,2,1,3]>(o) y = Cast<to=10>(t)"""
    state = checked(parse(body, HEADS.replace("float", "float16"), "float16[?,?,?,?] y"), tolerance=4e-3)

    op, steps, _ = only_stage(state)
    assert (op.wide, steps.count("Cast"), others(state)) == (True, 1, [])


def test_a_size_that_only_the_second_product_has_ends_the_stage_there():
    inputs = "float[B,2,Q,16] q, float[B,2,K,16] k, float[C,2,P,16] past, float[D,2,Q,16] new"
    body = f"""v = Concat<axis=2>(past, new) {PRODUCT} p = Softmax(s) o = MatMul(p, v)
        batch = Shape<end=1>(o) target = Concat<axis=0>(two, batch, rest) r = Reshape(o, target) y = Transpose(r)"""
    state = checked(parse(body, inputs, constants="int64[1] two = {2}, int64[2] rest = {-1, 16}"), C=2, D=2, P=2)

    assert len(stages_of(state)) == 1 and not state.report.notes


def test_the_detour_of_pytorch_s_keys_is_one_transpose():
    body = """dims = Shape(k) outer = Slice(dims, zero, two) length = Slice(dims, two, three)
        size = Slice(dims, three, four)
        flat = Concat<axis=0>(any, length, size) back = Concat<axis=0>(outer, size, length)
        r = Reshape(k, flat) t = Transpose<perm=[0,2,1]>(r) kt = Reshape(t, back) z = MatMul(q, kt)"""
    numbers = {"any": -1, "zero": 0, "two": 2, "three": 3, "four": 4}
    state = checked(
        parse(f"{body} {FINISH}", constants=", ".join(f"int64[1] {n} = {{{x}}}" for n, x in numbers.items()))
    )

    assert "Reshape" not in only_stage(state)[1]


def test_packed_operands_are_sliced_and_a_mask_of_nothing_is_not_read():
    body = f"""q = Gather(x, i0) k = Gather(x, i1) v = Gather(x, last) {PRODUCT} z = Where(all, s, low) {FINISH}"""
    constants = "int64 i0 = {0}, int64 i1 = {1}, int64 last = {-1}, float low = {-1e9}, bool[3,1] all = {1,1,1}"
    state = checked(parse(body, "float[3,B,2,3,16] x", constants=constants))

    _, steps, inputs = only_stage(state)
    assert ("Gather" in steps, len(inputs)) == (False, 1)


def test_attention_in_a_branch_is_fused():
    then = f"t () => (float[?,?,?,?] y) {{ {PRODUCT} z = Neg(s) {FINISH} }}"
    body = f"r = If<then_branch = {then}, else_branch = e () => (float[?,?,?,?] same) {{ same = Neg(q) }}>(c)"
    model = parse(body, f"{HEADS}, bool c", "float[?,?,?,?] r")
    state, feeds = staged(model), random_feeds(model, **SIZES) | {"c": np.array(True)}

    assert len(stages_of(state)) == 1
    assert_close(run_staged(state, feeds), models.plain_session(model).run(None, feeds))


BOTH = "float[?,?,?,?] y, float[?,?,?,?] {}"
UNFIT = {
    "its weights are also needed elsewhere": {"body": f"{PRODUCT} z = Neg(s) {FINISH}", "outputs": BOTH.format("p")},
    "its scores are also needed elsewhere": {"body": f"{PRODUCT} z = Neg(s) {FINISH}", "outputs": BOTH.format("s")},
    "not over the last axis": {"body": f"{PRODUCT} p = Softmax<axis=2>(s) y = MatMul(p, v)"},
    "its weights pass through Sqrt": {"body": f"{PRODUCT} p = Softmax(s) w = Sqrt(p) y = MatMul(w, v)"},
    "to a larger shape": {"body": f"{PRODUCT} z = Add(s, m) {FINISH}", "inputs": f"{HEADS}, float[7,1,1,1,1] m"},
    "float64": {
        "body": f"{PRODUCT} z = Neg(s) {FINISH}",
        "inputs": HEADS.replace("float", "double"),
        "outputs": "double[?,?,?,?] y",
    },
    "or of a mask is not known": {"body": f"{PRODUCT} z = Add(s, m) {FINISH}", "inputs": f"{HEADS}, float[] m"},
    "the rank of its values": {"body": f"{PRODUCT} z = Neg(s) {FINISH}", "inputs": HEADS.replace("B,2,K,16] v", "] v")},
    "sizes 512 and 512": {"body": f"{PRODUCT} z = Neg(s) {FINISH}", "inputs": HEADS.replace("16", "512")},
}


@pytest.mark.parametrize("reason", UNFIT)
def test_the_report_says_why_an_attention_stays(reason):
    state = staged(parse(**UNFIT[reason]))

    assert not stages_of(state)
    assert [reason in note for note in state.report.notes] == [True]


@pytest.mark.parametrize("target", [Target(75), Target(90, tf32=False)])
def test_a_card_or_an_option_without_kernels_keeps_the_products(target):
    state = staged(parse(f"{PRODUCT} z = Neg(s) {FINISH}"), target)

    assert not stages_of(state)
    assert "no kernel takes float32" in state.report.notes[0]


def test_a_classifier_s_softmax_is_not_reported():
    assert staged(parse(f"{PRODUCT} y = Softmax(s)")).report.notes == []


def corners(dtype, guarded):
    """A model, and feeds with rows that are wholly masked or hold a NaN, and with no keys."""
    guard = "n = IsNaN(p) w = Where(n, zero, p)" if guarded else "w = Identity(p)"
    body = f"{PRODUCT} z = Add(s, mask) p = Softmax(z) {guard} y = MatMul(w, v)"
    inputs = f"{HEADS}, float[B,1,Q,K] mask".replace("float", dtype)
    model = parse(body, inputs, f"{dtype}[?,?,?,?] y", f"{dtype} zero = {{0}}")
    feeds = random_feeds(model, B=2, Q=40, K=70)
    feeds["q"] /= 4  # A sum with the lowest float16 then rounds to that, however the product was rounded.
    mask = feeds["mask"]
    mask[0, 0, 1], mask[0, 0, 2], mask[0, 0, 3, 4] = -np.inf, np.finfo(mask.dtype).min, np.nan
    mask[1, 0, :, :66], feeds["q"][1, 1, 5, 6] = -np.inf, np.nan
    return model, [feeds, random_feeds(model, B=2, Q=3, K=0)]


@pytest.mark.parametrize("guarded", [False, True])
def test_the_twin_has_stock_s_corners(guarded):
    model, calls = corners("float", guarded)
    state = staged(model)

    assert stages_of(state)
    for feeds in calls:
        assert_close(run_staged(state, feeds), models.plain_session(model).run(None, feeds))


def test_a_mask_for_each_query_and_row_of_the_batch_is_added_in_float16():
    model, _ = corners("float16", guarded=False)
    state = pipeline.run(lambda: ir.from_proto(model), Settings(Goal.SPEED, engine=Target(90)))

    assert "Cast" not in only_stage(state)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "guarded"), [("float16", False), ("float16", True), ("float", True)])
def test_a_session_has_stock_s_corners(dtype, guarded):
    model, calls = corners(dtype, guarded)
    ours, stock = (
        kind(model.SerializeToString(), providers=["CUDAExecutionProvider"])
        for kind in (ort_ops.InferenceSession, onnxruntime.InferenceSession)
    )

    assert any("MatMul" in region.op_types and "Softmax" in region.op_types for region in ours.report.regions)
    for feeds in calls:
        assert_close(ours.run(None, feeds), stock.run(None, feeds), 1e-2)


def test_the_einsums_of_keras_fuse_with_a_mask():
    body = """s = Einsum<equation="aecd,abcd->acbe">(k, q) z = Add(s, mask) p = Softmax<axis=3>(z)
        y = Einsum<equation="acbe,aecd->abcd">(p, v)"""
    inputs = "float[B,Q,2,16] q, float[B,K,2,16] k, float[B,K,2,16] v, float[B,1,1,K] mask"
    state = checked(parse(body, inputs, opset=12))

    assert (len(stages_of(state)), others(state)) == (1, [])


@pytest.mark.parametrize(("keys", "values"), [(5, 1), (1, 5)])
def test_an_einsum_may_broadcast_along_the_keys(keys, values):
    body = f'{PRODUCT} p = Softmax(s) y = Einsum<equation="bhqk,bhkd->bhqd">(p, v)'

    assert stages_of(checked(parse(body, HEADS.replace("K,16] v", "V,16] v")), K=keys, V=values))


@pytest.mark.parametrize(
    ("bias", "inner", "fuses"), [("B,1,1,K", 1, True), ("Q,K", 0, True), ("B,1,1,K", 0, False), ("1,2,1,K", 1, False)]
)
def test_a_bias_softmax_fuses_if_it_broadcasts_as_an_add_does(bias, inner, fuses):
    inputs, finish = f"{HEADS}, float[{bias}] m", "y = MatMul(p, v)"
    model = parse(f"{PRODUCT} p = com.microsoft.BiasSoftmax<axis=3, is_inner_broadcast={inner}>(s, m) {finish}", inputs)
    state, feeds = staged(model), random_feeds(model, **SIZES)

    assert len(stages_of(state)) == fuses
    if fuses:  # The CPU provider has no BiasSoftmax.
        plain = parse(f"{PRODUCT} z = Add(s, m) {FINISH}", inputs)
        assert_close(run_staged(state, feeds), models.plain_session(plain).run(None, feeds))
