"""A running maximum and where it was found, which ONNX lacks, by PyTorch's `cummax` on ONNX Runtime's own buffers.

Run it as `python models/custom_torch.py [cpu|cuda]`. It needs torch.
"""

import sys

import numpy as np
import onnx
import torch

import ort_ops

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "examples" : 1]>
drawdown (float[series, days] prices) => (float[series, days] drop, int64[series, days] since) {
    peak, since = examples.CumMax <axis = 1> (prices)
    drop = Sub (peak, prices)
}
"""


@ort_ops.custom_op("examples::CumMax", outputs=lambda x: [(x.shape, x.dtype), (x.shape, np.int64)])
def cummax(x, values, indices, *, axis: int = -1):
    # The tensors are views, and PyTorch's current stream is ONNX Runtime's: nothing is copied or waited for.
    torch.cummax(torch.from_dlpack(x), axis, out=(torch.from_dlpack(values), torch.from_dlpack(indices)))


def main(device="cpu"):
    model = onnx.parser.parse_model(MODEL)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])
    prices = np.random.default_rng(0).permutation(8 * 100).reshape(8, 100).astype(np.float32)  # No ties.
    drop, since = session.run(None, {"prices": prices})

    peak = np.maximum.accumulate(prices, axis=1)
    np.testing.assert_array_equal(drop, peak - prices)
    np.testing.assert_array_equal(np.take_along_axis(prices, since, axis=1), peak)
    ort_ops.check_op(cummax, [prices], {"axis": 1}, expected=[peak, since], devices=[device])
    print(f"CumMax matches its reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
