"""A rewrite never makes ONNX Runtime fold the file's value of a weight that `add_initializer` supplies."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import engines, models
from tests.support.emulated import providers_of
from tests.support.products import model_with_weights, normal

READERS = {
    "weight norm": (
        "a = Constant<value = int64[1] {0}>()  l = ReduceL2(w, a)  k = Div(w, l)  y = MatMul(x, k)",
        {"w": (32, 32)},
    ),
    "low rank": ("p = MatMul(d, u)  k = Add(w, p)  y = MatMul(x, k)", {"w": (32, 32), "d": (32, 8), "u": (8, 32)}),
    "convolution": ("y = Conv<pads = [1, 1]>(x, w)", {"w": (16, 16, 3)}),
    "transposed": ("y = ConvTranspose(x, w)", {"w": (16, 16, 3)}),
    "channel scale": ("c = Conv(x, k)  y = Mul(c, w)", {"k": (16, 16, 1), "w": (16, 1)}),
    "layer norm": ("y = LayerNormalization(x, w)", {"w": (32,)}),
    "cut to a fixed size": (
        """zero = Constant<value = int64[1] {0}>()  one = Constant<value = int64[1] {1}>()
        s = Shape(x)  l = Gather(s, one)  p = Slice(w, zero, l)  r = Relu(x)  y = Add(r, p)""",
        {"w": (64, 32)},
    ),
    "beside folded arithmetic": (
        "a = Mul(d, d)  k = Concat<axis = 0>(w, a)  y = MatMul(x, k)",
        {"w": (16, 32), "d": (16, 32)},
    ),
    "stock convolution": (
        "r = MatMul(x, u)  c = Conv<group = 8>(r, w)  a = Mul(d, d)  y = Mul(c, a)",
        {"w": (16, 2, 1), "d": (16, 1), "u": (32, 32)},
    ),
    "product": ("y = MatMul(x, w)", {"w": (32, 32)}),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "current") for name in READERS),
        *((name, form) for name in ("channel scale", "cut to a fixed size") for form in ("IR 3", "IR 3, listed")),
    ],
)
def test_the_supplied_value_is_the_one_read(name, form):
    nodes, shapes = READERS[name]
    model = model_with_weights(f"g (float16[n, 16, 32] x) => (y) {{ {nodes} }}", np.float16, **shapes)
    feeds = {"x": normal((2, 16, 32))}
    (wanted,) = models.plain_session(model, optimise=False).run(None, feeds)

    if form != "current":
        model.ir_version = 3
    for each in model.graph.initializer if form == "IR 3, listed" else ():
        model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    (tensor,) = (each for each in model.graph.initializer if each.name == "w")
    array = onnx.numpy_helper.to_array(tensor).copy()
    tensor.CopyFrom(onnx.numpy_helper.from_array(-array, "w"))
    options, value = models.quiet_options(), onnxruntime.OrtValue.ortvalue_from_numpy(array)
    options.add_initializer("w", value)
    # Beyond this level the CPU provider, which stands in for CUDA, reads a convolution's weight from the file anyway.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with providers_of("emulator") as providers:
        for _ in range(2):
            session = engines.session_of(model, providers, options)
            assert [each.name for each in session.get_inputs()] == ["x"]
            assert {each.name for each in session.get_overridable_initializers()} <= {"w"}
            (got,) = session.run(None, feeds)
            np.testing.assert_allclose(got, wanted, atol=4e-3 * abs(wanted).max(), strict=True)
