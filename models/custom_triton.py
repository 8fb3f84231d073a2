"""RMS normalisation of the last axis, as a Triton kernel between stock nodes.

Run it as `python models/custom_triton.py`. It needs a GPU, torch and triton.
"""

import numpy as np
import onnx
import torch
import triton
import triton.language as tl

import ort_ops

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "examples" : 1]>
block (float[rows, width] x, float[width] weight) => (float[rows, width] y) {
    doubled = Add (x, x)
    normal = examples.RmsNorm <epsilon = 0.01> (doubled, weight)
    y = Add (normal, x)
}
"""


@triton.jit
def kernel(x, weight, out, width, epsilon, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(x + start + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + start + columns, row * scale / tl.sqrt(tl.sum(row * row, axis=0) / width + epsilon), mask=inside)


def outputs(x, weight):
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight has shape {weight.shape}, which is not the last axis of {x.shape}")
    return [(x.shape, x.dtype)]


@ort_ops.custom_op("examples::RmsNorm", outputs=outputs)
def rms_norm(x, weight, out, *, epsilon: float = 1e-6):
    if x.size:
        # The tensors are views, and Triton launches on PyTorch's current stream, which is ONNX Runtime's.
        tensors, width = [torch.from_dlpack(each) for each in (x, weight, out)], weight.size
        kernel[(x.size // width,)](*tensors, width, epsilon, BLOCK=triton.next_power_of_2(width))


def main(device="cuda"):
    model = onnx.parser.parse_model(MODEL)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((33, 300), np.float32), rng.standard_normal(300, np.float32)
    (y,) = session.run(None, {"x": x, "weight": weight})

    normal = 2 * x * weight / np.sqrt(np.mean(4 * x * x, axis=1, keepdims=True) + 0.01)
    np.testing.assert_allclose(y, normal + x, rtol=1e-5, atol=1e-5)  # The order of the sum, and a fast square root.
    ort_ops.check_op(rms_norm, [2 * x, weight], {"epsilon": 0.01}, expected=[normal], devices=[device])
    print(f"RmsNorm matches its reference on {device}.")


if __name__ == "__main__":
    main()
