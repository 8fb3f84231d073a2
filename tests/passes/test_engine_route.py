"""What the passes do themselves for a model with engines, which ONNX Runtime's optimiser has not seen."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ort_ops
from ort_ops import shapes
from ort_ops.passes import constants, pipeline
from ort_ops.passes.state import Goal, Settings, Target
from ort_ops.rewrite.engines import for_engine
from ort_ops.storage import files
from tests.support import models, stored_weights
from tests.support.fusing import fused, stock_nodes

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-5, "root": 2**0.5, "cubic": 0.044715}
NUMBERS |= {"slope": (2 / np.pi) ** 0.5, "other": 1.5, "row": np.arange(8) / 4, "shift": np.arange(8) - 3}
X = np.random.default_rng(0).normal(size=(2, 3, 8))

MEAN = "mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)"
SPREAD = "p = Pow({0}, two)  v = ReduceMean<axes={1}>(p)  a = Add(v, tiny)  r = Sqrt(a)"
LAYER_NORM = f"{MEAN}  {SPREAD.format('d', [-1])}  n = Div(d, r)"
ERF = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)"
TANH = "p = Pow(x, three)  c = Mul(p, cubic)  i = Add(x, c)  u = Mul(i, slope)  t = Tanh(u)  a = Add(one, t)"


def with_numbers(body, dtype=np.float32, outputs=""):
    kind = "float" if dtype == np.float32 else "float16"
    model = models.parse(f"g ({kind}[b,s,8] x) => ({kind}[b,s,8] y {outputs}) {{ {body} }}", 14)
    read = {name for node in model.graph.node for name in node.input}
    arrays = {name: np.array(NUMBERS[name], dtype) for name in NUMBERS if name in read}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def operators(model):
    result, regions = fused(model)
    return result, [*(each for region in regions for each in region.op_types), *stock_nodes(result)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{LAYER_NORM}  m = Mul(n, row)  y = Add(m, shift)", "LayerNormalization"),
        (
            f"{LAYER_NORM.replace('Div(d', 'Div(d2').replace('p =', 'd2 = Sub(x, mean)  p =')}  y = Mul(row, n)",
            "LayerNormalization",
        ),
        (
            f"{SPREAD.format('x', [2])}  i = Reciprocal(r)  n = Mul(x, i)  y = Mul(row, n)",
            "SimplifiedLayerNormalization",
        ),
        (f"{ERF}  m = Mul(x, a)  y = Mul(m, half)", "Gelu"),
        (f"{ERF}  m = Mul(half, a)  y = Mul(x, m)", "Gelu"),
        (f"{TANH}  h = Mul(x, half)  y = Mul(h, a)", "FastGelu"),
        (f"{ERF}  m = Mul(x, a)  y = Mul(m, other)", None),
        (f"{ERF.replace('root', 'other')}  m = Mul(x, a)  y = Mul(m, half)", None),
        (f"{TANH.replace('cubic', 'half')}  h = Mul(x, half)  y = Mul(h, a)", None),
        (f"{SPREAD.format('x', [1])}  n = Div(x, r)  y = Mul(row, n)", None),
        (f"{SPREAD.format('x', [-1])}  n = Div(r, x)  y = Mul(row, n)", None),
        (f"{LAYER_NORM}  m = Mul(n, row)  y = Add(m, r)", None),
    ],
)
def test_only_a_true_norm_or_gelu_becomes_one_node(body, expected):
    model = with_numbers(body)
    result, found = operators(model)
    assert found == [expected] if expected else not any("Norm" in each or "Gelu" in each for each in found)
    feeds = {"x": X.astype(np.float32)}
    stock = models.plain_session(model, optimise=False).run(None, feeds)
    np.testing.assert_allclose(models.Library("cpu").run(result, feeds), stock, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(models.plain_session(result).run(None, feeds), stock, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("axes", [[-1], [1, 2]])
def test_the_squares_of_a_float16_norm_are_not_kept_in_float16(axes):
    result, found = operators(with_numbers(f"{SPREAD.format('x', axes)}  n = Div(x, r)  y = Mul(row, n)", np.float16))
    assert found == ["SimplifiedLayerNormalization"] if axes == [-1] else found.index("Cast") < found.index("Pow")
    x = (1000 * X).astype(np.float16).astype(float)
    expected = NUMBERS["row"] * x / np.sqrt(np.mean(x * x, tuple(axes), keepdims=True))
    np.testing.assert_allclose(models.Library("cpu").run(result, {"x": x.astype(np.float16)})[0], expected, atol=5e-3)


def test_a_float16_softmax_adds_its_bias_in_float32_where_stocks_kernel_would():
    (region,) = fused(with_numbers("a = Add(x, row)  y = Softmax(a)", np.float16))[1]
    assert region.op_types[-3:] == ("Add", "Softmax", "Cast")
    (region,) = fused(with_numbers("a = Add(x, half)  y = Softmax(a)", np.float16))[1]
    assert region.op_types == ("Add", "Softmax")


@pytest.mark.parametrize(
    ("dropout", "left"), [("Dropout(a)", []), ("Dropout(a, k, no)", []), ("Dropout(a, k, t)", ["Dropout"])]
)
def test_a_dropout_that_cannot_train_goes_and_a_cast_like_fuses(dropout, left):
    model = models.parse(f"""g (float[n] x, int32[n] like, bool t) => (int32[n] y) <float k={{0.5}}, bool no={{0}}> {{
        e = Exp(x) a = Abs(e) d = {dropout} m = Neg(d) y = CastLike(m, like)
    }}""")
    result = fused(model)[0]
    feeds = {"x": np.float32([0, 1, 2]), "like": np.int32([0] * 3), "t": np.array(False)}
    assert (stock_nodes(result), models.Library("cpu").run(result, feeds)[0].tolist()) == (left, [-1, -2, -7])


def test_equal_products_are_shared():
    model = models.parse("g (float[n,8] x, float[8,8] w) => (y) { a = MatMul(x, w) b = MatMul(x, w) y = Sub(a, b) }")
    assert stock_nodes(fused(model)[0]).count("MatMul") == 1


@pytest.mark.parametrize(
    ("body", "dtype", "expected"),
    [
        ("t = Transpose(w) k = Neg(t) y = Add(x, k)", np.float32, ["Transpose", "Neg"]),
        ("t = Transpose(w) n = Neg(t) k = Transpose(n) y = Add(x, k)", np.float16, ["Transpose"]),
        ("c = Cast<to=1>(w) n = Neg(c) k = Cast<to=10>(n) y = Add(x, k)", np.float16, ["Cast", "Neg", "Cast"]),
        ("c = ConstantOfShape(sizes) k = Trilu(c) y = Add(x, k)", np.float32, []),
        ("c = ConstantOfShape(sizes) k = Trilu(c) y = MatMul(x, k)", np.float32, ["ConstantOfShape", "Trilu"]),
    ],
)
def test_what_is_left_to_fold_is_what_ort_folds(body, dtype, expected, tmp_path):
    kind = "float" if dtype == np.float32 else "float16"
    model = models.parse(
        f"g ({kind}[n,512,512] x) => ({kind}[n,512,512] y) <int64[2] sizes = {{512, 512}}> {{ {body} }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((512, 512), dtype), "w"))
    loaded = ir.from_proto(model)
    folded = constants.folded(loaded, shapes.infer(loaded))
    assert [node.op_type for node in loaded.graph if node in folded] == expected
    library = models.Library("cpu")
    library.options.optimized_model_filepath = str(tmp_path / "seen.onnx")
    library.session(fused(model)[0])
    assert len(onnx.load(tmp_path / "seen.onnx").graph.node) == 1


def for_engines(model):
    return pipeline.run(lambda: files.to_ir(model), Settings(Goal.SPEED, engine=Target(90)))


def test_a_product_with_a_quantised_weight_is_left_whole():
    model = models.parse(
        """g (float[n,64] x) => (float[n,64] y) {
            w = DequantizeLinear<axis = 0, block_size = 32>(q, s) y = MatMul(x, w)
        }""",
        21,
    )
    arrays = {"q": np.ones((64, 64), ml_dtypes.int4), "s": np.ones((2, 64), np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    outcome = for_engines(model)
    assert [node.op_type for node in outcome.model.graph if node in outcome.left_to_ort] == [
        "DequantizeLinear",
        "MatMul",
    ]


def test_functions_and_a_files_regions_are_opened():
    text = """g (float[n,512] x) => (float[n,512] y) { a = Exp(x) b = Abs(a) y = local.Last(b) }
    <domain: "local", opset_import: ["" : 18]> Last (p) => (q) { q = Sin(p) }"""
    model = models.parse(text, imports=', "local" : 1')
    stored = ort_ops.rewrite(models.parse(text.replace("q = Sin(p)", "q = Hardmax(p)"), imports=', "local" : 1')).model
    (last,) = (function for function in stored.functions if function.domain == "local")
    last.node[0].op_type = "Sin"
    assert models.ours(stored) == ["Fused"]
    for each in (model, stored):
        assert for_engines(each).report.regions[0].op_types == ("Exp", "Abs", "Sin")


def test_a_compiler_gets_the_described_nodes_and_a_model_that_can_be_saved(tmp_path):
    outcome, nodes = for_engine(source := stored_weights.write(tmp_path / "source"), Target(80))
    (saved, _) = files.save(files.to_proto(outcome.model), tmp_path / "saved.onnx", source)
    assert nodes and onnx.load(saved).graph.initializer[-1].raw_data == stored_weights.WEIGHTS.tobytes()
