"""Each pointwise step beside its stock kernel on the same provider, on the values where kernels tend to differ."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from ort_ops.runtime.execute import run_numpy
from tests.support import models
from tests.support.fusing import fused
from tests.support.kernels import Region, run_kernels
from tests.support.releases import since

FLOATS = [0, -0.0, 1, -1, 2, 0.5, 2.5, -3.5, 0.01, 7, -20, 90, -1000, 60000, np.inf, -np.inf, np.nan]
UNARY = "Neg Abs Sign Relu Floor Ceil Round Sqrt Exp Log Sin Cos Tanh Erf Reciprocal IsNaN IsInf Sigmoid Softplus"
UNARY += " Softsign Mish LeakyRelu Elu Selu HardSigmoid HardSwish Gelu QuickGelu FastGelu"
BINARY = "Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual Min Max Sum Pow PRelu"


def differences(device, providers, name, *inputs, **attributes):
    """The inputs on which the step and the stock kernel disagree, with both results."""
    names = [f"x{n}" for n in range(len(inputs))]
    node = helper.make_node(
        name, names, ["y"], domain="com.microsoft" if name in ("QuickGelu", "FastGelu") else "", **attributes
    )
    typed = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in zip(names, inputs, strict=True)
    ]
    graph = helper.make_graph([node], "g", typed, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, models.quiet_options(), providers)
    (stock,) = session.run(None, dict(zip(names, inputs, strict=True)))
    region = Region()
    op, *operands = region.build(getattr(region, name)(*inputs, **attributes))
    (ours,) = run_kernels("cuda", op, operands) if device == "cuda" else run_numpy(op, operands)
    assert ours.dtype == stock.dtype
    # Stock kernels approximate these functions, on the CPU to about 1e-5.
    tolerance = {2: 4e-3, 4: 2e-5}[ours.itemsize] if ours.dtype.kind == "f" else 0
    wrong = ~np.isclose(ours, stock, tolerance, tolerance, equal_nan=True) if tolerance else ours != stock
    columns = [np.broadcast_to(each, wrong.shape)[wrong].tolist() for each in (*inputs, ours, stock)]
    return list(zip(*columns, strict=True))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", f"{UNARY} {BINARY} Clip".split())
@since("1.27")  # An older one's Erf and PRelu have more quirks.
def test_special_floats(device, providers, name, dtype):
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(FLOATS, dtype)] * 2))
    inputs = (a, b) if name in BINARY.split() else (np.array(FLOATS, dtype),)
    if name == "Clip":
        inputs += (np.array(-1, dtype), np.array(3, dtype))
    found = differences(device, providers, name, *inputs)
    assert [case for case in found if not is_stock_quirk(device, name, dtype, *case[:-2])] == []


def test_clip_without_a_bound_makes_an_infinity_finite(device, providers):
    assert differences(device, providers, "Clip", np.array(FLOATS, "float32"), np.array(-1, "float32")) == []


def is_stock_quirk(device, name, dtype, x, *others):
    """The differences that docs/limits.md lists."""
    if (device, name) == ("cpu", "PRelu"):
        return x == 0 and not np.isfinite(others[0])
    return (device, name) in [("cpu", "Sign"), ("cuda", "FastGelu")] and dtype == "float16" and np.isnan(x)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("name", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})], ids=str)
def test_integer_division(device, providers, name, attributes, dtype):
    # Only CUDA's Div takes a divisor of zero. A Mod that might meet one is never fused.
    divisors = [1, -1, 2, -2, 7, -7] + [0] * ((device, name) == ("cuda", "Div"))
    a, b = (
        each.ravel() for each in np.meshgrid(np.array([0, 5, -5, 14, -14, 2**31 - 1], dtype), np.array(divisors, dtype))
    )
    assert differences(device, providers, name, a, b, **attributes) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Gather"])
def test_an_index_out_of_range_on_cuda(name):
    data, indices = np.arange(1, 6, dtype=np.float32), np.array([0, -5, 5, -6, 1000])
    assert differences("cuda", ["CUDAExecutionProvider"], name, data, indices) == []


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("m = Mul(x, w) y = Softmax(m)", lambda x, w: np.exp(x * w) / np.exp(x * w).sum(-1, keepdims=True)),
        (
            "a = Add(x, w) y = LayerNormalization(a, w)",
            lambda x, w: (x + w - (x + w).mean(-1, keepdims=True)) / np.sqrt((x + w).var(-1, keepdims=True) + 1e-5) * w,
        ),
        ("a = Add(x, w) y = Gelu(a)", lambda x, w: (x + w) * (1 + np.vectorize(math.erf)((x + w) / 2**0.5)) / 2),
        ("s = Sigmoid(x) t = Tanh(w) y = Div(t, s)", lambda x, w: np.tanh(w) * (1 + np.exp(-x))),
    ],
    ids=["softmax", "norm", "gelu", "chain"],
)
def test_a_region_is_as_close_to_float64_as_stock(device, providers, text, reference, dtype):
    model = models.parse(f"g ({dtype}[N,768] x, {dtype}[768] w) => ({dtype}[N,768] y) {{ {text} }}", opset=20)
    random, kind = np.random.default_rng(0), np.float16 if dtype == "float16" else np.float32
    feeds = {"x": random.standard_normal((64, 768)).astype(kind), "w": random.standard_normal(768).astype(kind)}
    exact = reference(*(each.astype(np.float64) for each in feeds.values()))
    rewritten, regions = fused(model)
    assert len(regions) == 1
    (ours,) = models.Library(device).run(rewritten, feeds)
    (stock,) = onnxruntime.InferenceSession(model.SerializeToString(), None, providers).run(None, feeds)
    our_error, stock_error = (np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in (ours, stock))
    assert our_error <= 1.5 * stock_error + np.finfo(kind).eps
