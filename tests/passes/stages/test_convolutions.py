"""The passes that make convolutions channels-last. A rewritten model is run by its bodies, beside the original."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ort_ops.graph import inlining
from ort_ops.passes import pipeline
from ort_ops.passes.state import Goal, Settings, Target
from ort_ops.storage import files
from tests.support import models
from tests.support.fusing import random_feeds
from tests.support.random_networks import random_network

SIZES = {"n": 2, "d": 5, "h": 9, "w": 10}


def model_of(text, opset=18, **weights):
    """A tuple stands for random weights of that shape, and a list for those integers."""
    model, rng = models.parse(text, opset, imports=', "com.microsoft" : 1'), np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.uniform(-0.5, 0.5, given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.abs(array) if name == "v" else array, name))
    return model


class Rewritten:
    def __init__(self, model, target=Target(90), optimise=False):  # noqa: B008  # It is frozen.
        self.model = model
        state = pipeline.run(lambda: ir.from_proto(model), Settings(Goal.SPEED, engine=target))
        self.report = state.report
        inlining.inline_bodies(state.model, lambda node: True)
        self.session = models.plain_session(files.to_proto(state.model), optimise=optimise)
        self.stages = [region.op_types for region in state.report.regions]

    def check(self, **sizes):
        feeds = random_feeds(self.model, **SIZES | sizes)
        expected = models.plain_session(self.model, optimise=False).run(None, feeds)
        for got, wanted in zip(self.session.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
        return self

    def count(self, op_type):
        return sum(each.count(op_type) for each in self.stages)

    @property
    def changes_of_layout(self):
        """The Transposes of images, but for those that cancel around a pool."""
        moved = [each for each in self.stages if "MatMul" not in each]
        return sum(each.count("Transpose") - 2 * sum(op.endswith(("Pool", "Resize")) for op in each) for each in moved)


def lone(op_type, weight, attributes, channels, opset=18, sizes=None):
    sizes = sizes or ", ".join("dhw"[5 - len(weight) :])
    filters = weight[1] * attributes.get("group", 1) if op_type == "ConvTranspose" else weight[0]
    listed = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
    free = ", ".join("?" * len(weight))
    text = f"g (float[n, {channels}, {sizes}] x) => (float[{free}] y) {{ y = {op_type}<{listed}>(x, w, b) }}"
    return model_of(text.replace("<>", ""), opset, w=weight, b=(filters,))


@pytest.mark.parametrize(
    ("weight", "attributes", "core"),
    [
        ((6, 8, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}, "Conv"),
        ((6, 8, 3), {"auto_pad": "SAME_UPPER", "strides": [2]}, "Conv"),
        ((6, 8, 2, 2), {"auto_pad": "SAME_LOWER"}, "Conv"),
        ((8, 4, 2, 3, 3), {"group": 2, "auto_pad": "VALID"}, "Conv"),
        ((8, 1, 3, 3), {"group": 8, "pads": [1, 1, 1, 1]}, "Conv"),
        ((6, 7, 3), {}, "Conv"),
        ((6, 8, 1, 1), {}, "Conv"),
        ((6, 7, 1, 1), {}, "MatMul"),
        ((260, 260, 1), {}, "MatMul"),
        ((6, 8, 1, 1), {"strides": [2, 2]}, "Conv"),
        ((6, 8, 1), {"pads": [1, 0]}, "Conv"),
        ((6, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}, "Conv"),
        ((6, 3, 3, 4), {"pads": [0, 2, 1, 0], "strides": [3, 1]}, "Conv"),
        ((6, 3, 3, 3), {"pads": [1, 1, 1, 1]}, "Conv"),
        ((6, 3, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, "Conv"),
        ((6, 1, 5), {"strides": [3]}, "Conv"),
        ((6, 3, 4, 4), {"strides": [4, 4]}, "Conv"),
        ((260, 4, 9, 8), {"strides": [9, 8]}, "MatMul"),
        ((6, 3, 2, 3, 3), {"strides": [2, 3, 3]}, "Conv"),
    ],
)
@pytest.mark.parametrize("is_free", [True, False])
def test_a_lone_convolution_keeps_its_result(weight, attributes, core, is_free):
    sizes = None if is_free else ", ".join(map(str, (5, 9, 10)[5 - len(weight) :]))
    rewritten = Rewritten(lone("Conv", weight, attributes, weight[1] * attributes.get("group", 1), sizes=sizes))

    rewritten.check().check(n=1, d=6, h=12, w=13).check(n=0)

    assert not rewritten.report.declined
    assert rewritten.count(core) == rewritten.count("Conv") + rewritten.count("MatMul") == 1


@pytest.mark.parametrize(
    ("weight", "attributes", "core"),
    [
        ((8, 3, 2, 2), {"strides": [2, 2]}, "Conv"),
        ((8, 4, 1), {"group": 2}, "ConvTranspose"),
        ((8, 3, 1), {"output_padding": [0]}, "Conv"),
        ((8, 3, 8), {"strides": [4], "pads": [2, 2]}, "Conv"),
        ((8, 3, 4, 6), {"strides": [2, 2], "pads": [1, 5, 3, 0]}, "Conv"),
        ((8, 3, 4, 3), {"strides": [2, 1], "pads": [1, 1, 1, 1], "output_padding": [1, 0]}, "Conv"),
        ((8, 3, 2, 4, 2), {"strides": [2, 2, 1], "auto_pad": "SAME_UPPER"}, "Conv"),
        ((8, 3, 3), {"strides": [2], "auto_pad": "SAME_UPPER"}, "ConvTranspose"),
        ((8, 3, 3), {"strides": [2], "auto_pad": "SAME_LOWER"}, "ConvTranspose"),
        ((8, 3, 2), {"strides": [2], "output_padding": [1]}, "ConvTranspose"),
        ((8, 3, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}, "ConvTranspose"),
        ((8, 4, 2, 2), {"group": 2, "dilations": [2, 1]}, "ConvTranspose"),
    ],
)
def test_a_transposed_convolution_keeps_its_result(weight, attributes, core):
    rewritten = Rewritten(lone("ConvTranspose", weight, attributes, 8)).check().check(n=1, h=4, w=3).check(n=0)

    assert rewritten.count(core) == 1


@pytest.mark.parametrize(("op_type", "weight"), [("Conv", (6, 3, 3)), ("ConvTranspose", (3, 8, 4))])
def test_bodies_that_stock_has_optimised_take_an_empty_batch(op_type, weight):
    Rewritten(lone(op_type, weight, {"strides": [2]}, 3), optimise=True).check().check(n=0)


@pytest.mark.parametrize(("margin", "is_folded"), [(1, True), (2, False)])
def test_a_pad_that_could_give_an_empty_axis_a_window_is_not_folded(margin, is_folded):
    text = "g (float[n, 8, w] x) => (float[?, ?, ?] y) { p = Pad(x, pads) y = Conv(p, k) }"
    rewritten = Rewritten(model_of(text, k=(8, 8, 3), pads=[0, 0, 1, 0, 0, margin])).check()

    assert rewritten.count("Pad") == (not is_folded)


@pytest.mark.parametrize("opset", [9, 11, 13, 22])
def test_any_opset_is_taken(opset):
    stem = lone("Conv", (6, 3, 4, 4), {"strides": [2, 2]}, 3, opset)
    upwards = lone("ConvTranspose", (8, 3, 4), {"strides": [2], "pads": [1, 1]}, 8, opset)

    assert all(Rewritten(model).check().stages for model in (stem, upwards))


@pytest.mark.parametrize("kernel", [4, 8])
@pytest.mark.parametrize("shape", [(1, 3, 3, 8), (1, 4, 8, 8), (1, 12, 2, 8)])
def test_an_image_that_stock_refuses_is_refused(kernel, shape):
    text = "g (float[n, c, h, w] x) => (float[?, ?, ?, ?] y) { y = Conv<strides = [4, 4]>(x, w) }"
    rewritten = Rewritten(model_of(text, w=(6, 3, kernel, kernel)))

    with pytest.raises(Exception, match="ONNXRuntimeError"):
        rewritten.session.run(None, {"x": np.ones(shape, np.float32)})


def between(nodes, opset=18, inputs="", channels=8, **weights):
    """The nodes make `b` out of `a`, and lie between two convolutions."""
    text = f"""g (float[n, 8, h, w] x{inputs}) => (float[?, ?, ?, ?] y) {{
      a = Conv<pads = [1, 1, 1, 1]>(x, first)
      {nodes}
      y = Conv<pads = [1, 1, 1, 1]>(b, last)
    }}"""
    return model_of(text, opset, first=(8, 8, 3, 3), last=(4, channels, 3, 3), **weights)


NORM = {"s": (8,), "t": (8,), "m": (8,), "v": (8,)}
BETWEEN = {
    "a residual": between("c = Relu(a) d = Conv(c, k) e = Add(d, x) b = Relu(e)", k=(8, 8, 1, 1)),
    "a gate": between("c = GlobalAveragePool(a) d = Conv(c, k) e = Sigmoid(d) b = Mul(a, e)", k=(8, 8, 1, 1)),
    "broadcasts": between("c = Relu(a) d = PRelu(c, k) b = Add(d, r)", inputs=", float[w] r", k=(8, 1, 1)),
    "a join": between("c, d = Split<axis = 1, num_outputs = 2>(a) b = Concat<axis = -3>(d, a, c)", channels=16),
    "a slice": between("b = Slice(a, k, e)", channels=4, k=[0, 2, 1], e=[9, 6, -1]),
    "an old slice": between("b = Slice<starts = [1], ends = [5], axes = [1]>(a)", 9, channels=4),
    "a reflection": between('b = Pad<mode = "reflect">(a, k)', k=[0, 0, 1, 2, 0, 0, 0, 1]),
    "a pad by axes": between('b = Pad(a, k, "", e)', channels=12, k=[1, 3, 0, 1], e=[-1, 1]),
    "an old pad": between('b = Pad<mode = "edge", pads = [0, 0, 1, 2, 0, 0, 0, 1]>(a)', 10),
    "a norm": between("c = Relu(a) b = BatchNormalization(c, s, t, m, v)", **NORM),
    "an instance norm": between("b = InstanceNormalization<epsilon = 0.1>(a, s, t)", s=(8,), t=(8,)),
    "an old instance norm": between("b = InstanceNormalization(a, s, t)", 11, s=(8,), t=(8,)),
    "an exported group norm": between(
        "c = Reshape(a, k) d = InstanceNormalization(c, s, t) e = Shape(a) f = Reshape(d, e) b = Mul(f, m)",
        k=[0, 2, -1],
        s=(2,),
        t=(2,),
        m=(8, 1, 1),
    ),
    "a mean over channels": between("c = ReduceMean(a, k) b = Sub(a, c)", k=[1]),
    "a softmax": between("b = Softmax<axis = 1>(a)"),
    "pools": between(
        "c = MaxPool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(a) d = AveragePool<kernel_shape = [1, 1]>(c)"
        " b = Concat<axis = 1>(c, d)",
        channels=16,
    ),
    "a large pool": between("b = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(a)"),
    "a linear resize": between('b = Resize<mode = "linear">(a, "", k)', k=np.float32([1, 1, 1.5, 2])),
    "a group norm": between("b = GroupNormalization<num_groups = 2>(a, s, t)", 21, s=(8,), t=(8,)),
    "a resize": between('b = Resize(a, "", k)', k=np.float32([1, 1, 2, 2])),
    "its own transposes": between(
        "c = Transpose<perm = [0, 2, 3, 1]>(a) d = LayerNormalization(c, s) e = Transpose<perm = [0, 3, 1, 2]>(d)"
        " b = Relu(e)",
        s=(8,),
    ),
    "tokens": between(
        "k = Shape(a) c = Reshape(a, e) d = Transpose<perm = [0, 2, 1]>(c) f = LayerNormalization(d, s)"
        " g = Transpose<perm = [0, 2, 1]>(f) b = Reshape(g, k)",
        e=[0, 0, -1],
        s=(8,),
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_tensors_stay_channels_last_between_convolutions(name):
    rewritten = Rewritten(BETWEEN[name]).check().check(n=1, h=4, w=6)

    assert rewritten.changes_of_layout == 2 + (name == "broadcasts"), rewritten.stages


def test_other_readers_still_get_channels_first():
    text = """g (float[n, 8, h, w] x)
      => (float[?, ?, ?, ?] a, float[?, ?] b, int64[2] s, float[?, ?] c, float[?, ?, ?] d) {
      a = Conv(x, w)
      r = Relu(a)
      b = Flatten(r)
      s = Shape<start = 1, end = -1>(r)
      c = ReduceMax<keepdims = 0>(r, spatial)
      d = ReduceSum<keepdims = 0>(r, rows)
    }"""

    Rewritten(model_of(text, w=(4, 8, 2, 3), spatial=[2, 3], rows=[2])).check()


@pytest.mark.parametrize("bias", ["", ", c"])
def test_norms_scales_and_zero_margins_fold_into_the_layer(bias):
    text = f"""g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y, int64[4] size) {{
      p = Pad(x, margins)
      a = Conv<group = 2, pads = [1, 0, 0, 0]>(p, w{bias})
      size = Shape(a)
      b = BatchNormalization<epsilon = 0.01>(a, s, t, m, v)
      d = Mul(k, b)
      e = Add(d, one)
      y = Relu(e)
    }}"""
    weights = {"w": (8, 4, 3, 3), "c": (8,), "k": (8, 1, 1), "one": (), "margins": [0, 0, 1, 2, 0, 0, 0, 0]}

    rewritten = Rewritten(model_of(text, **weights, **NORM)).check()

    assert sorted(rewritten.stages) == [("Conv", "Add", "Relu"), ("Transpose",), ("Transpose",)]


@pytest.mark.parametrize(("reader", "taken"), [("InstanceNormalization(f, s, s)", False), ("Conv(f, k)", True)])
def test_a_layer_stores_float16_where_its_readers_can_widen_it(reader, taken):
    text = f"g (float16[n, 8, h, w] x) => (y) {{ a = Conv(x, half)  r = Relu(a)  f = Cast<to = 1>(r)  y = {reader} }}"
    model = model_of(text, k=(8, 8, 3, 3), s=(8,), half=np.ones((8, 8, 3, 3), np.float16))

    assert ("Conv", "Relu", *["Cast"] * taken) in Rewritten(model).stages


def test_zero_margins_between_two_layers_fold_into_the_second():
    text = "g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y) { a = Conv(x, k) b = Pad(a, pads) y = Conv(b, k) }"

    assert Rewritten(model_of(text, k=(8, 8, 3, 3), pads=[0, 0, 1, 2, 0, 0, 1, 0])).check().count("Pad") == 0


@pytest.mark.parametrize("copy", ["Pad(x, margins)", "Transpose<perm = [0, 2, 1]>(x)"])
def test_a_copy_stays_that_lets_an_output_overwrite_its_input(copy):
    text = f"""g (float[n, 8, 8] x) => (float[?, ?, ?] state, float[?, ?, ?] y) {{
      p = {copy}
      state = Neg(p)
      y = Conv(p, w)
    }}"""
    model = ir.from_proto(model_of(text, w=(8, 8, 3), margins=[0, 0, 2, 0, 0, 0]))

    graph = pipeline.run(lambda: model, Settings(Goal.SPEED, engine=Target(90))).model.graph

    assert len(graph.inputs[0].consumers()) == 1


def test_a_weight_that_is_fed_is_laid_out_in_each_run():
    text = """g (float[n, 8, h, w] x, float[8, 8, 3, 3] k) => (float[?, ?, ?, ?] y) {
      a = Conv(x, k)
      y = BatchNormalization(a, s, t, m, v)
    }"""

    assert Rewritten(model_of(text, **NORM)).check().count("Conv") == 1


def test_onnx_runtimes_fused_convolution_is_taken():
    text = """g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y) {
      y = com.microsoft.FusedConv<activation = "LeakyRelu", activation_params = [0.2], pads = [1, 1, 1, 1]>(x, w, b, x)
    }"""

    rewritten = Rewritten(model_of(text, w=(8, 8, 3, 3), b=(8,))).check()

    assert ("Conv", "Add", "Add", "LeakyRelu") in rewritten.stages


@pytest.mark.parametrize(("architecture", "steps"), [(80, ("Conv", "Add", "Sigmoid", "Mul")), (75, ("Conv", "Add"))])
def test_the_epilogue_is_what_the_kernel_can_take(architecture, steps):
    text = "g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y) { a = Conv(x, w, b) s = Sigmoid(a) y = Mul(a, s) }"

    assert steps in Rewritten(model_of(text, w=(8, 8, 3, 3), b=(8,)), Target(architecture)).check().stages


def test_a_value_that_is_read_elsewhere_ends_the_epilogue():
    text = """g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {
      a = Conv<pads = [1, 1, 1, 1]>(x, w)
      r = Relu(a)
      z = Conv<pads = [1, 1, 1, 1]>(r, w)
      y = Add(r, z)
    }"""

    stages = Rewritten(model_of(text, w=(8, 8, 3, 3))).check().stages

    assert [each for each in stages if "Conv" in each] == [("Conv", "Relu"), ("Conv",)]


def test_a_convolution_in_a_loop_is_taken():
    text = """g (float[n, 8, h, w] x) => (float[n, 8, h, w] y) {
      a = Conv<pads = [1, 1, 1, 1]>(x, w)
      y = Loop(count, "", a) <body = body (int64 i, bool go, float[n, 8, h, w] state)
        => (bool on, float[n, 8, h, w] next) {
        on = Identity(go)
        c = Conv<pads = [1, 1, 1, 1]>(state, w)
        next = Add(c, a)
      }>
    }"""

    assert Rewritten(model_of(text, w=(8, 8, 3, 3), count=np.int64(2))).check().count("Conv") == 2


@pytest.mark.parametrize(
    ("node", "dtype", "reason"),
    [
        ("Conv(x, w)", "double", "only float32"),
        ("ConvTranspose<output_shape = [12], strides = [2]>(x, w)", "float", "output_shape"),
        ('Conv<auto_pad = "SAME_UPPER", dilations = [2]>(x, w)', "float", "automatic padding"),
        ("Conv<strides = [0]>(x, w)", "float", "valid convolution"),
        ("ConvTranspose<group = 8>(x, w)", "float", "narrow groups"),
        ("Conv(x, x)", "float", "shape of its weight"),
    ],
)
def test_the_report_says_what_stays_stock(node, dtype, reason):
    model = model_of(f"g ({dtype}[n, 8, h] x, {dtype}[8, 8, 3] w) => ({dtype}[?, ?, ?] y) {{ y = {node} }}")

    report = pipeline.run(lambda: ir.from_proto(model), Settings(Goal.SPEED, engine=Target(90))).report

    (decision,) = report.declined
    assert reason in decision.reason
    assert not report.regions


@pytest.mark.parametrize("seed", [*range(10), 104, 175])
def test_random_networks_keep_their_results(seed):
    Rewritten(random_network(seed)).check(d=3, h=5, w=4).check(n=1, d=1, h=2, w=7)
