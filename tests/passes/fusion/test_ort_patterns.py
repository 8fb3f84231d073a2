import collections

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops import shapes
from ort_ops.passes import fusion
from tests.support.fusing import fused
from tests.support.models import Library, parse

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-5, "root": 2**0.5, "cubic": 0.044715}
NUMBERS |= {"slope": 0.7978845834732056, "drop": -10000}
WEIGHTS = {"row": [8], "shift": [8], "w": [8, 8], "kernel": [2, 2, 3, 3], "channel": [2], "planes": [2, 1, 1]}
WEIGHTS |= {head + kind: shape for head in "qkv" for kind, shape in [("w", [8, 8]), ("b", [8])]}
SIZES = {"heads": [0, 0, 2, 4], "joined": [0, 0, 8], "border": [0, 0, 1, 1, 0, 0, 1, 1]}

TOKENS, IMAGES = "float[b,s,8] input", "float[b,2,8,8] input"
HEADS = " ".join(
    f"{n}1 = MatMul(normal, {n}w)  {n}2 = Add({n}1, {n}b)  {n}3 = Reshape({n}2, heads) "
    f"{n} = Transpose<perm={perm}>({n}3)"
    for n, perm in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
)
# The operator that ORT makes, the inputs, and the nodes from `x` to `y`.
PATTERNS = [
    (
        "LayerNormalization",
        TOKENS,
        """mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
        a = Add(v, tiny)  r = Sqrt(a)  n = Div(d, r)  m = Mul(n, row)  y = Add(m, shift)""",
    ),
    (
        "SimplifiedLayerNormalization",
        TOKENS,
        """p = Pow(x, two)  v = ReduceMean<axes=[-1]>(p)  a = Add(v, tiny)  r = Sqrt(a)  n = Div(x, r)
        y = Mul(row, n)""",
    ),
    ("Gelu", TOKENS, "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"),
    (
        "BiasGelu",
        TOKENS,
        "z = Add(x, row)  h = Mul(z, half)  d = Div(z, root)  e = Erf(d)  a = Add(e, one)  y = Mul(h, a)",
    ),
    (
        "FastGelu",
        TOKENS,
        """h = Mul(x, half)  p = Pow(x, three)  c = Mul(p, cubic)  i = Add(x, c)  u = Mul(i, slope)  t = Tanh(u)
        a = Add(t, one)  y = Mul(h, a)""",
    ),
    ("QuickGelu", TOKENS, "m = Mul(x, two)  g = Sigmoid(m)  y = Mul(x, g)"),
    ("SkipLayerNormalization", TOKENS, "m = MatMul(x, w)  a = Add(m, x)  y = LayerNormalization(a, row, shift)"),
    ("FusedMatMul", TOKENS, "t = Transpose<perm=[0,2,1]>(x)  m = MatMul(x, t)  y = Div(m, two)"),
    ("Gemm", "float[b,8] input", "m = MatMul(x, w)  y = Add(m, row)"),
    ("Gemm", "float[2,3,8] input", "m = MatMul(x, w)  y = Add(m, row)"),
    ("Gemm", "float[b,8] input", "m = MatMul(x, w)  y = BatchNormalization<epsilon=0.1>(m, row, shift, qb, kb)"),
    ("FusedConv", IMAGES, "p = Pad(x, border)  c = Conv(p, kernel, channel)  m = Mul(c, planes)  y = Relu(m)"),
    (
        "Attention",
        f"{TOKENS}, int64[b,s] mask",
        f"""normal = LayerNormalization(x, row, shift)  {HEADS}
        m1 = Unsqueeze<axes=[1]>(mask)  m2 = Unsqueeze<axes=[2]>(m1)  m3 = Cast<to=1>(m2)  m4 = Sub(one, m3)
        bias = Mul(m4, drop)  scores = MatMul(q, k)  scaled = Div(scores, two)  masked = Add(scaled, bias)
        p = Softmax<axis=3>(masked)  mixed = MatMul(p, v)  t = Transpose<perm=[0,2,1,3]>(mixed)  r = Reshape(t, joined)
        o = MatMul(r, w)  biased = Add(o, shift)  y = Add(biased, normal)""",
    ),
]


def surrounded(inputs, body):
    """The pattern between nodes that would fuse with its first and last."""
    text = f"g ({inputs}) => (output) {{ s0 = Sin(input)  x = Abs(s0)  {body}  s1 = Cos(y)  output = Abs(s1) }}"
    model = parse(text, 12 if "Unsqueeze<" in body else 17)
    rng = np.random.default_rng(0)
    arrays = {name: np.float32(number) for name, number in NUMBERS.items()}
    arrays |= {name: rng.random(shape, np.float32) for name, shape in WEIGHTS.items()}
    arrays |= {name: np.int64(sizes) for name, sizes in SIZES.items()}
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(arrays[name], name) for name in arrays if name in read)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def after_optimiser(model, folder):
    library = Library("cpu")
    library.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    library.options.optimized_model_filepath = str(folder / "optimised.onnx")
    library.session(model)
    return collections.Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


def reasons(model):
    model = ir.from_proto(model)
    return {node.op_type: reason for node, reason in fusion.left_to_ort(model, shapes.infer(model)).items()}


@pytest.mark.parametrize(("operator", "inputs", "body"), PATTERNS, ids=[pattern[0] for pattern in PATTERNS])
def test_ort_still_finds_its_pattern_in_a_fused_file(operator, inputs, body, tmp_path):
    model = surrounded(inputs, body)
    stock = after_optimiser(model, tmp_path)
    ours = after_optimiser(fused(model, portable=True)[0], tmp_path)
    assert stock[operator] == 1
    assert ours == stock - collections.Counter(Sin=1, Cos=1, Abs=2) + collections.Counter(Fused=2)


def test_constant_subgraphs_are_left_to_be_folded():
    left = reasons(surrounded(TOKENS, "t = Transpose(w)  n = Neg(t)  y = MatMul(x, n)"))
    assert left == dict.fromkeys(["Transpose", "Neg"], "ONNX Runtime folds it into a constant")


def test_the_neighbours_of_quantisation_are_left():
    left = reasons(surrounded(TOKENS, "r = Relu(x)  q = QuantizeLinear(r, half)  y = DequantizeLinear(q, half)"))
    assert set(left) == {"Relu", "Cos"}


def test_a_bias_that_the_softmax_kernel_can_take_is_left():
    assert set(reasons(surrounded(TOKENS, "a = Add(x, row)  y = Softmax(a)"))) == {"Add", "Softmax"}


@pytest.mark.parametrize(
    "body",
    [
        "g = Sigmoid(x)  y = Mul(input, g)",
        "p = Pow(x, two)  v = ReduceMean<axes=[-1]>(p)  r = Sqrt(v)  i = Reciprocal(r)  y = Mul(x, i)",
        "m = MatMul(x, w)  y = Add(m, row)",
    ],
)
def test_what_only_resembles_a_pattern_is_free_to_fuse(body):
    assert reasons(surrounded(TOKENS, body)) == {}


def masked_softmax(dtype, scores):
    return parse(
        f"""g ({dtype}[b,s,s] x, int64[b,s] mask) => ({dtype}[b,s,s] y) <int64[1] axis = {{1}}> {{
            sizes = Shape(x)  scores = {scores}  rows = Unsqueeze(mask, axis)
            keep = Cast<to={10 if dtype == "float16" else 1}>(rows)
            drop = Log(keep)  sum = Add(scores, drop)  y = Softmax(sum)
        }}"""
    )


@pytest.mark.parametrize("select", ["profitable", "all"])
@pytest.mark.parametrize("scores", ["Neg(x)", "MatMul(x, x)", "Hardmax(x)"])
def test_a_float16_bias_softmax_keeps_the_names_that_ort_finds_it_by(select, scores):
    rewritten = ir.from_proto(ort_ops.rewrite(masked_softmax("float16", scores), select=select).model)
    *_, add, softmax = rewritten.graph
    assert (add.op_type, softmax.op_type) == ("Add", "Softmax")
    assert [str(value.shape) for value in add.inputs] == ["[b,s,s]", "[b,1,s]"]


@pytest.mark.parametrize(("dtype", "scores"), [("float", "Neg(x)"), ("float16", "Reshape(x, sizes)")])
def test_another_masked_softmax_is_fused(dtype, scores):
    assert "Softmax" in ort_ops.rewrite(masked_softmax(dtype, scores)).report.regions[0].op_types
