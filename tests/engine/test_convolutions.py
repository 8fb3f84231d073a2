"""Small convolutional networks as engines, beside ONNX Runtime."""

import numpy as np
import pytest

from tests.support import emulated, engines
from tests.support.engines import noise
from tests.support.kernels import on_kernels

NETWORK = """g (float[n, 3, h, w] x) => (float[n, 4, ?, ?] y) {
  a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
  b = BatchNormalization(a, scale, shift, shift, variance)
  c = Relu(b)
  e = Conv<group = 8, pads = [1, 1, 1, 1]>(c, depthwise, shift)
  f = Add(e, c)
  g = Conv<group = 2, auto_pad = "SAME_UPPER", strides = [2, 2]>(f, grouped, shift)
  y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]>(g, upwards)
}"""


@on_kernels
def test_a_network_of_free_sizes_is_one_engine(machine):
    shapes = {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "grouped": (8, 4, 3, 3)}
    weights = {name: noise(*shape) / 4 for name, shape in {**shapes, "upwards": (8, 4, 3, 3)}.items()}
    model = engines.model_of(NETWORK, **weights, scale=noise(8), shift=noise(8, seed=1), variance=np.abs(noise(8)) + 1)

    with emulated.providers_of(machine) as providers:
        session = engines.session_of(model, [(providers[0], {"use_tf32": "0"})])
        for shape in [(1, 3, 9, 8), (2, 3, 6, 11), (0, 3, 4, 4)]:
            engines.assert_like_stock(session, model, x=noise(*shape))
        with pytest.raises(Exception, match="too little"):
            session.run(None, {"x": noise(1, 3, 0, 4)})

    assert (len(session.report.engines), session.report.stock_nodes) == (1, [])
