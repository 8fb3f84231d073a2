"""Image preprocessing as a RawKernel with list attributes: uint8 NHWC in, normalised float32 NCHW out.

Run it as `python models/custom_normalize.py [cpu|cuda]`.
"""

import functools
import sys

import numpy as np

import ort_ops

THREADS = 256
SOURCE = """
extern "C" __global__ void normalize(const unsigned char* images, float* out, long long pixels, long long plane,
                                     float mean0, float mean1, float mean2, float std0, float std1, float std2,
                                     int from0, int from1, int from2) {
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const unsigned char* source = images + 3 * pixel;
    float* target = out + pixel / plane * 3 * plane + pixel % plane;
    target[0] = (source[from0] / 255.0f - mean0) / std0;
    target[plane] = (source[from1] / 255.0f - mean1) / std1;
    target[2 * plane] = (source[from2] / 255.0f - mean2) / std2;
}
"""


@functools.cache
def kernel():
    import cupy

    return cupy.RawKernel(SOURCE, "normalize")


def normalized(images, *, mean, std, channels):
    """A RawKernel trusts its arguments, and a model's attributes are input like any other. So they are checked here."""
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"images are {images.dtype} of shape {images.shape}, not uint8 [batch, height, width, 3]")
    if len(mean) != 3 or len(std) != 3 or sorted(channels) != [0, 1, 2]:
        raise ValueError("mean and std need three numbers each, and channels is an order of 0, 1 and 2")
    batch, height, width, _ = images.shape
    return [((batch, 3, height, width), np.float32)]


@ort_ops.custom_op("examples::Normalize", outputs=normalized)
def normalize(images, out, *, mean: list[float], std: list[float], channels: list[int] = (0, 1, 2)):
    mean, std = np.float32(mean), np.float32(std)
    if isinstance(images, np.ndarray):
        out[...] = ((images[..., channels] / np.float32(255) - mean) / std).transpose(0, 3, 1, 2)
    elif pixels := images.size // 3:
        sizes = np.int64([pixels, pixels // len(images)])
        kernel()((-(-pixels // THREADS),), (THREADS,), (images, out, *sizes, *mean, *std, *np.int32(channels)))


def main(device="cpu"):
    attributes = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "channels": [2, 1, 0]}
    g = ort_ops.GraphBuilder()
    pixels = g.op(normalize, g.input("bgr", "uint8", ("batch", "height", "width", 3)), **attributes)
    model = g.build({"pixels": pixels, "averages": g.op("GlobalAveragePool", pixels)})

    bgr = np.random.default_rng(0).integers(0, 256, (2, 45, 67, 3), np.uint8)
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])
    y, averages = session.run(None, {"bgr": bgr})

    exact = np.stack([(bgr[..., 2 - c] / 255 - attributes["mean"][c]) / attributes["std"][c] for c in range(3)], 1)
    np.testing.assert_allclose(y, exact, atol=1e-5)  # A few roundings to float32.
    np.testing.assert_allclose(averages, exact.mean((2, 3), keepdims=True), atol=1e-4)
    ort_ops.check_op(normalize, [bgr], attributes, expected=[y], devices=[device])
    print(f"Normalize matches its reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
