"""The Snake activation of audio codecs, x + sin(alpha x)^2 / alpha, as CUDA source. It runs without Python.

Run it as `python models/custom_cuda_source.py [cpu|cuda]`, or give it to `ort-ops compile --import`.
"""

import sys

import numpy as np

import ort_ops

THREADS = 256
SOURCE = """
template <class T>
__global__ void snake(const T* x, const T* alpha, T* out, long long count, long long channels, long long length,
                      float epsilon) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    const float value = x[at], frequency = alpha[at / length % channels], wave = sinf(frequency * value);
    out[at] = value + wave * wave / (frequency + epsilon);
}
"""


def checked(x, alpha):
    """A kernel trusts its arguments, so they are checked here."""
    if x.ndim != 3 or alpha.shape != (x.shape[1],):
        raise ValueError(f"x has shape {x.shape} and alpha {alpha.shape}, not [batch, channels, length] and [channels]")
    return [(x.shape, x.dtype)]


def on_cpu(x, alpha, out, *, epsilon):
    x, alpha = x.astype(np.float32), alpha.astype(np.float32)[:, None]
    out[...] = x + np.sin(alpha * x) ** 2 / (alpha + epsilon)


@ort_ops.cuda_op("examples::Snake", source=SOURCE, outputs=checked, cpu=on_cpu)
def snake(gpu, x, alpha, out, *, epsilon: float = 1e-9):
    blocks = (x.size + THREADS - 1) // THREADS
    gpu.launch("snake", x, alpha, out, x.size, x.shape[1], x.shape[2], epsilon, blocks=blocks, threads=THREADS)


def main(device="cpu"):
    random = np.random.default_rng(0)
    audio, alpha = random.normal(size=(2, 6, 1001)).astype(np.float16), random.uniform(0.5, 2, 6).astype(np.float16)
    g = ort_ops.GraphBuilder()
    shaped = g.op(snake, g.input("audio", "float16", ("batch", 6, "length")), alpha)
    model = g.build({"y": g.op("Tanh", shaped)})

    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])
    (y,) = session.run(None, {"audio": audio})

    x, frequency = audio.astype(np.float64), alpha.astype(np.float64)[:, None]
    exact = x + np.sin(frequency * x) ** 2 / frequency
    np.testing.assert_allclose(y, np.tanh(exact), atol=2e-3)  # Two roundings to float16.
    ort_ops.check_op(snake, [audio, alpha], expected=[exact.astype(np.float16)], devices=[device])
    print(f"Snake matches its reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
