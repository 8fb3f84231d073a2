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
    "product": ("y = MatMul(x, w)", {"w": (32, 32)}),
}


@pytest.mark.parametrize("name", READERS)
def test_the_supplied_value_is_the_one_read(name):
    nodes, shapes = READERS[name]
    model = model_with_weights(f"g (float16[n, 16, 32] x) => (y) {{ {nodes} }}", np.float16, **shapes)
    feeds = {"x": normal((2, 16, 32))}
    (wanted,) = models.plain_session(model, optimise=False).run(None, feeds)

    (tensor,) = (each for each in model.graph.initializer if each.name == "w")
    array = onnx.numpy_helper.to_array(tensor).copy()
    tensor.CopyFrom(onnx.numpy_helper.from_array(-array, "w"))
    options, value = models.quiet_options(), onnxruntime.OrtValue.ortvalue_from_numpy(array)
    options.add_initializer("w", value)
    with providers_of("emulator") as providers:
        for _ in range(2):
            session = engines.session_of(model, providers, options)
            assert [each.name for each in session.get_inputs()] == ["x"]
            (got,) = session.run(None, feeds)
            np.testing.assert_allclose(got, wanted, atol=4e-3 * abs(wanted).max(), strict=True)
