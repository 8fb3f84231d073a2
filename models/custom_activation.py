"""Snake, x + sin²(alpha x) / alpha, as a CuPy ElementwiseKernel in float16, put into a standard model by a rule.

Run it as `python models/custom_activation.py [cpu|cuda]`.
"""

import functools
import sys

import numpy as np
import onnx

import ort_ops

ORIGINAL = """
<ir_version: 10, opset_import: ["" : 21]>
snake (float16[batch, 256] x) => (float16[batch, 256] y) <float16 alpha = {16384}> {  # The bits of 2.0.
    angle = Mul (x, alpha)
    sine = Sin (angle)
    square = Mul (sine, sine)
    ripple = Div (square, alpha)
    y = Add (x, ripple)
}
"""


@functools.cache
def kernel():
    import cupy

    code = "const float sine = sinf(alpha * (float)x); y = (float)x + sine * sine / alpha;"
    return cupy.ElementwiseKernel("float16 x, float32 alpha", "float16 y", code, "snake")


@ort_ops.custom_op("examples::Snake", outputs=lambda x: [(x.shape, x.dtype)])
def snake(x, out, *, alpha: float = 1.0):
    if isinstance(x, np.ndarray):
        wide = x.astype(np.float32)
        out[...] = wide + np.sin(alpha * wide) ** 2 / alpha
    else:
        kernel()(x, np.float32(alpha), out)


def pattern(g, x, *, alpha):
    sine = g.op("Sin", g.op("Mul", x, alpha))
    return g.op("Add", x, g.op("Div", g.op("Mul", sine, sine), alpha))


def main(device="cpu"):
    rule = ort_ops.Rule(pattern, snake, when=lambda x, *, alpha: x.dtype == np.float16)
    model = ort_ops.rewrite(onnx.parser.parse_model(ORIGINAL), rules=[rule]).model
    assert [node.op_type for node in model.graph.node] == ["Snake"]

    x = np.random.default_rng(0).normal(size=(32, 256)).astype(np.float16)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])
    (y,) = session.run(None, {"x": x})

    exact = x.astype(np.float64) + (1 - np.cos(4 * x.astype(np.float64))) / 4
    np.testing.assert_allclose(y, exact, rtol=1e-3, atol=1e-4)  # One rounding to float16.
    ort_ops.check_op(snake, [x], {"alpha": 2.0}, expected=[y], devices=[device])
    print(f"Snake matches its reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
