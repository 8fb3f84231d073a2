"""Arithmetic on weights is done once, and products know which of their inputs no kernel of theirs writes."""

import random

import numpy as np
import onnx
import pytest

from ort_ops import shapes
from ort_ops.graph.bodies import op_of
from ort_ops.passes import constants, pipeline
from ort_ops.passes.stages import weights
from ort_ops.passes.state import Goal, Settings, Target
from ort_ops.passes.wishes import Wishes
from ort_ops.storage import files
from tests.support import engines, models
from tests.support.emulated import providers_of
from tests.support.kernels import on_kernels
from tests.support.products import library_counts, model_with_weights, normal

SHAPES = {"w": (32, 32), "v": (32, 32), "down": (32, 8), "up": (8, 32), "gain": (1, 32)}
WEIGHT_NORM = "a = Constant<value = int64[1] {0}>()  l = ReduceL2(w, a)  d = Div(w, l)  k = Mul(d, gain)"
LOW_RANK = "p = MatMul(down, up)  k = Add(w, p)"
PERCEPTRON = "g = Gemm<transB = 1, alpha = 0.5>(w, v, gain)  r = Relu(g)  p = MatMul(r, v)  k = Sigmoid(p)"


def model_of(making_k):
    text = f"g (float16[n, 32] x) => (float16[n, 32] y) {{ h = MatMul(x, v)  {making_k}  y = MatMul(h, k) }}"
    return model_with_weights(text, np.float16, **SHAPES)


def running(model, keep=()):
    """The nodes that are left once ONNX Runtime has folded."""
    settings = Settings(Goal.SPEED, engine=Target(90), wishes=Wishes.of(keep, None))
    state = pipeline.run(lambda: files.to_ir(model), settings)
    shapes.refresh(state.model, state.facts)
    folded = constants.folded(state.model, state.facts)
    return [node for node in state.model.graph if node not in folded]


def has_weight(product, name):
    return name in [product.inputs[place].name for place in op_of(product).weights]


def assert_runs_like_stock(session, model):
    feeds = {"x": normal((3, 32))}
    (got,), (wanted,) = session.run(None, feeds), models.plain_session(model, optimise=False).run(None, feeds)
    np.testing.assert_allclose(got, wanted, atol=4e-3 * abs(wanted).max(), strict=True)


@on_kernels
@pytest.mark.parametrize("making_k", [WEIGHT_NORM, LOW_RANK, PERCEPTRON], ids=["norm", "low rank", "perceptron"])
def test_float16_arithmetic_on_weights_leaves_only_the_products_of_the_input(making_k, machine):
    model = model_of(making_k)
    first, second = running(model)
    assert (first.op_type, second.op_type) == ("Product", "Product") and has_weight(second, "k")
    with providers_of(machine) as providers:
        assert_runs_like_stock(engines.session_of(model, providers), model)


def test_each_folded_step_rounds_to_float16():
    model = models.parse("g (float16[n, 200] x) => (y) { s = Add(w, v)  k = Sub(s, v)  y = MatMul(x, k) }")
    for name, fill in {"w": 1, "v": 4096}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((200, 40), fill, np.float16), name))
    with providers_of("emulator") as providers:
        (y,) = engines.session_of(model, providers).run(None, {"x": np.ones((1, 200), np.float16)})
    assert not y.any()


def test_a_kept_step_and_a_broadcast_are_not_folded():
    assert [node.op_type for node in running(model_of(LOW_RANK), keep=["Add"])].count("Add") == 1
    assert "Fused" in [node.op_type for node in running(model_of("t = Transpose(gain)  k = Mul(t, gain)"))]


def test_the_limit_on_folding_is_for_the_whole_model_and_small_steps_come_first(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BYTES", 9000)  # Neg and Abs take 4,096 each, as Sin and MatMul do together.
    model = model_of("a = Neg(w)  b = Abs(v)  s = Sin(down)  p = MatMul(s, up)  k = Gemm(a, b, p)")
    state = pipeline.run(lambda: files.to_ir(model), Settings(Goal.SPEED, engine=Target(90)))
    stock = {node.op_type for node in state.model.graph if node.domain != "ort_ops"}
    assert stock - {"Cast", "Constant"} == {"Sin", "MatMul", "Neg"}
    with providers_of("emulator") as providers:
        assert_runs_like_stock(engines.session_of(model, providers), model)


def test_a_sum_of_two_products_of_constants_is_computed_once(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BYTES", 0)
    nodes = running(model_of("a = MatMul(w, v)  b = MatMul(down, up)  k = Add(a, b)"))
    assert sorted(node.op_type for node in nodes) == ["Fused", *["Product"] * 4]


@pytest.mark.parametrize("making_k", [LOW_RANK, PERCEPTRON], ids=["low rank", "perceptron"])
def test_what_is_too_large_to_fold_stays_in_the_engine_and_is_no_weight(making_k, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BYTES", 0)
    model = model_of(making_k)
    *_, last = nodes = running(model)
    assert {node.domain for node in nodes} == {"ort_ops"} and not has_weight(last, "k")
    with providers_of("emulator") as providers:
        session = engines.session_of(model, providers)
        assert (len(session.report.engines), session.report.stock_nodes) == (1, [])
        assert_runs_like_stock(session, model)


@pytest.mark.parametrize("seed", range(40))
def test_products_of_constants_that_read_each_other_make_no_cycle(seed, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BYTES", 0)
    rng, values, lines = random.Random(seed), ["w", "v"], []
    forms = ["MatMul(w, {0})", "MatMul({0}, {1})", "Gemm({0}, v, {1})", "Add({0}, {1})", "Softmax({0})", "Tanh({0})"]
    for number in range(8):
        lines.append(f"t{number} = " + rng.choice(forms).format(values[-1], rng.choice(values)))
        values.append(f"t{number}")
    nodes = running(model_of(f"{' '.join(lines)}  k = Mul(t7, {rng.choice(values)})"))
    assert {node.domain for node in nodes} == {"ort_ops"}
    for place, node in enumerate(nodes):
        assert not {value.producer() for value in node.inputs if value} & set(nodes[place:])


def as_constant_nodes(model):
    nodes = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    return onnx.helper.make_model(
        onnx.helper.make_graph([*nodes, *model.graph.node], "g", model.graph.input, model.graph.output),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
    )


def as_inputs_too(model):
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in model.graph.initializer
    )
    return model


def cast_from_float32(model):
    for each in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [f"{each.name}32"], [each.name], to=each.data_type))
        each.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each).astype("f"), f"{each.name}32"))
    return model


@pytest.mark.parametrize("stored", [as_constant_nodes, as_inputs_too, cast_from_float32])
def test_generated_kernels_take_weights_however_the_model_holds_them(stored):
    text = "g (float16[3, 32] x) => (float16[3, 32] y) { h = MatMul(x, v)  y = MatMul(h, w) }"
    model = stored(model_with_weights(text, np.float16, **SHAPES))
    with providers_of("emulator") as providers:
        calls = library_counts().calls
        assert_runs_like_stock(engines.session_of(model, providers), model)
        assert library_counts().calls == calls
