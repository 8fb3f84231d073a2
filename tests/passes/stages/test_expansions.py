"""ORT's own norms and activations, large pools and float ranges leave no stock kernel in a session."""

import functools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops import shapes
from ort_ops.passes import constants, pipeline, stages
from ort_ops.passes.state import Goal, Settings, State, Target
from tests.support.emulated import providers_of
from tests.support.fusing import fused, random_feeds
from tests.support.models import Library, parse
from tests.support.random_regions import run_stock

SETTINGS = Settings(Goal.SPEED, engine=Target(90))
ROWS = "float[b,s,320] x, float[b,s,320] skip, float[320] p, float[320] q, float[320] bias"
IMAGES = "float[b,s,3,64] x, float[64] p, float[64] q, float[b,64] skip, float[64] bias"
LOOKUPS = """int32[b,s] ids, int32[b,s] kinds, float[2,32] words, float[9,32] places, float[2,32] segments,
    float[32] p, float[32] q"""
GROUP_NORM = """t = Transpose<perm=[0,3,1,2]>(sum)  n = GroupNormalization<num_groups=8>(t, p, q)
    back = Transpose<perm=[0,2,3,1]>(n)"""
# The inputs, the outputs, the nodes, and standard ones that do the same if stock has no kernel for them on the CPU.
CASES = {
    "skip": (ROWS, "y, sum", "y, , , sum = ms.SkipLayerNormalization(x, skip, p, q, bias)", None),
    "simplified": (ROWS, "y", "y = ms.SkipSimplifiedLayerNormalization<epsilon=0.5>(x, skip, p)", None),
    "embed": (
        f"{LOOKUPS}, int32[b,s] given",
        "y, ends, sum",
        """one = Constant<value_int=1>()  seen = CumSum(given, one)  zeros = Sub(seen, seen)  early = Equal(seen, zeros)
        mask = Cast<to=6>(early)
        y, ends, sum = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, p, q, mask)""",
        None,
    ),
    "placed": (LOOKUPS, "y, ends", "y, ends = ms.EmbedLayerNormalization(ids, , words, places, , p, q, , kinds)", None),
    "add": (ROWS, "y", "n = Neg(x)  y = ms.BiasAdd(n, bias, skip)", "n = Neg(x)  y = Sum(n, bias, skip)"),
    "split": (
        "float[b,s,2560] x, float[2560] bias",
        "y",
        "n = Neg(x)  y = ms.BiasSplitGelu(n, bias)",
        "n = Sub(bias, x)  l, r = Split<axis=-1, num_outputs=2>(n)  g = Gelu(r)  y = Mul(l, g)",
    ),
    "inner": (
        "float[b,3,s,s] x, float[b,1,1,s] bias",
        "y",
        "n = Neg(x)  y = ms.BiasSoftmax<axis=3, is_inner_broadcast=1>(n, bias)",
        "n = Sub(bias, x)  y = Softmax(n)",
    ),
    "outer": (
        "float[b,3,s,s] x, float[3,s,s] bias",
        "y",
        "n = Neg(x)  y = ms.BiasSoftmax<axis=2, is_inner_broadcast=0>(n, bias)",
        "n = Sub(bias, x)  f = Flatten<axis=2>(n)  w = Softmax(f)  shape = Shape(x)  y = Reshape(w, shape)",
    ),
    "group": (
        IMAGES,
        "y",
        "n = Neg(x)  y = ms.GroupNorm<groups=8, activation=1>(n, p, q)",
        f"sum = Neg(x)  {GROUP_NORM}  gate = Sigmoid(back)  y = Mul(back, gate)",
    ),
    "skip group": (
        IMAGES,
        "back, sum",
        "back, sum = ms.SkipGroupNorm<groups=8, activation=0>(x, p, q, skip, bias)",
        f"axes = Constant<value_ints=[1,2]>()  wide = Unsqueeze(skip, axes)  sum = Sum(x, wide, bias)  {GROUP_NORM}",
    ),
    "large max": ("float[b,2,s,9] x", "y", "y = MaxPool<kernel_shape=[9,9], pads=[4,3,4,4], strides=[2,1]>(x)", None),
    "idle indices": ("float[b,2,s,9] x", "y", "n = Neg(x)  y, unread = MaxPool<kernel_shape=[2,2]>(n)", None),
    "whole image": ("float[b,2,9,70] x", "y", "n = Neg(x)  y = MaxPool<kernel_shape=[9,70]>(n)", None),
    "large mean": ("float16[b,2,s,9] x", "y", "y = AveragePool<kernel_shape=[6,7], pads=[3,3,3,3]>(x)", None),
    "range": (
        "float[b,s] x",
        "y",
        """shape = Shape(x)  one = Constant<value_int=1>()  s = Gather(shape, one)  end = Cast<to=1>(s)
        start = Constant<value_float=-3.0>()  step = Constant<value_float=2.0>()  r = Range(start, end, step)
        y = Mul(r, r)""",
        None,
    ),
}


def model_of(inputs, outputs, nodes):
    text = f"g ({inputs}) => ({outputs}) {{ {nodes.replace('ms.', 'com.microsoft.')} }}"
    return parse(text, opset=21, imports=', "com.microsoft" : 1')


def stock_kernels(model):
    """The types of the nodes that would still run on the GPU, and the rewrite's report."""
    state = pipeline.run(lambda: ir.from_proto(model), SETTINGS)
    shapes.refresh(state.model, state.facts)
    folded = constants.folded(state.model, state.facts)
    left = (node for node in state.model.graph if node.domain != "ort_ops" and node not in folded)
    return [node.op_type for node in left if not state.facts[node.outputs[0]].host], state.report


def assert_runs_like(session, model, reference):
    for sizes in [{"b": 2, "s": 5}, {"b": 1, "s": 8}]:
        feeds = random_feeds(model, **sizes)
        for got, wanted in zip(session.run(None, feeds), reference(feeds), strict=True):
            tolerance = 2e-3 if wanted.dtype == np.float16 else 5e-5
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def stock_on_cpu(name):
    inputs, outputs, nodes, standard = CASES[name]
    return functools.partial(run_stock, model_of(inputs, outputs, standard or nodes))


@pytest.mark.parametrize("name", CASES)
def test_no_stock_kernel_is_left(name):
    assert stock_kernels(model_of(*CASES[name][:3]))[0] == []


@pytest.mark.parametrize("name", CASES)
def test_the_twins_give_stocks_results(name):
    model = model_of(*CASES[name][:3])
    state = State(ir.from_proto(model), SETTINGS, None)
    stages.run(stages.EXPANSIONS, state, ())
    assert_runs_like(Library("cpu").session(fused(ir.to_proto(state.model))[0]), model, stock_on_cpu(name))


def test_an_engine_gives_stocks_results():
    model = model_of(*CASES["skip"][:3])
    with providers_of("emulator") as providers:
        session = ort_ops.InferenceSession(model.SerializeToString(), providers=providers, specialise=False)
        assert_runs_like(session, model, stock_on_cpu("skip"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_session_gives_stocks_results_on_cuda(name):
    model, providers = model_of(*CASES[name][:3]), ["CUDAExecutionProvider"]
    stock = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=providers)
    assert_runs_like(session, model, functools.partial(stock.run, None))


def test_a_norm_whose_statistics_are_read_stays_stock():
    left, report = stock_kernels(model_of(ROWS, "y, mean", "y, mean = ms.SkipLayerNormalization(x, skip, p)"))
    assert left == ["SkipLayerNormalization"]
    assert ["statistics" in each.reason for each in report.declined] == [True]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = AveragePool<kernel_shape=[32,32], strides=[32,32]>(x)", [["AveragePool"], ["AveragePool"]]),
        ("h = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x)  y = MaxPool<kernel_shape=[2,2]>(h)", [["MaxPool"]] * 2),
        ("n = Neg(x)  y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(n)", [["Neg", "MaxPool"]]),
    ],
)
def test_no_window_is_unrolled_within_another(nodes, expected):
    state = State(ir.from_proto(model_of("float[b,512,256,256] x", "y", nodes)), SETTINGS, None)
    stages.run(stages.EXPANSIONS, state, ())
    assert [list(region.op_types) for region in fused(ir.to_proto(state.model))[1]] == expected
