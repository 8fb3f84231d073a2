"""Operators in CUDA source, in the domain `test`, with what they must give."""

import numpy as np

import ort_ops

SOURCE = """
#define THREADS 64
#define words these_are_not_ours

template <class T, class B> __global__ void affine(const T* x, B bias, T* out, long long count, int width, float gain) {
  const long long at = (long long)blockIdx.x * THREADS + threadIdx.x;
  const T* shift = bias;
  if (at < count) out[at] = x[at] * gain + (shift ? (float)shift[at % width] : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) row_sums(const float* x, float* sums, int width) {
  __shared__ float parts[THREADS];
  parts[threadIdx.x] = 0;
  for (int n = threadIdx.x; n < width; n += blockDim.x) parts[threadIdx.x] += x[blockIdx.x * width + n];
  __syncthreads();
  if (threadIdx.x == 0) for (int n = 1; n < THREADS; ++n) parts[0] += parts[n];
  if (threadIdx.x == 0) sums[blockIdx.x] = parts[0];
}

template <int STEP> __global__ void less_sums(const float* x, const float* sums, float* out, int count, int width) {
  for (int at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
    out[at] = x[at] - STEP * sums[at / width];
  }
}
"""


def like_x(x, bias=None):
    if bias is not None and bias.shape != x.shape[-1:]:
        raise ValueError(f"the bias has shape {bias.shape}, but x {x.shape}")
    return [(x.shape, x.dtype)]


def affine_on_cpu(x, bias, out, *, gain):
    out[...] = x.astype(np.float32) * np.float32(gain) + (0 if bias is None else bias.astype(np.float32))


@ort_ops.cuda_op("test::Affine", source=SOURCE, outputs=like_x, cpu=affine_on_cpu)
def affine(gpu, x, bias, out, *, gain: float = 2.0):
    gpu.launch("affine", x, bias, out, x.size, x.shape[-1], gain, blocks=-(-x.size // 64), threads=64)


@ort_ops.cuda_op("test::LessSums", source=SOURCE, outputs=lambda x: [(x.shape, "float32"), (x.shape[:1], "float32")])
def less_sums(gpu, x, out, sums, *, times: int = 1):
    """It has two launches, scratch memory, and a branch on a size."""
    rows, width = x.shape
    spare = gpu.scratch([rows], np.float32)
    for each in (sums, spare):
        gpu.launch("row_sums", x, each, width, blocks=rows, threads=64)
    gpu.launch(f"less_sums<{times}>", x, spare, out, x.size, width, blocks=min(rows, 3), threads=64)


@ort_ops.cuda_op("test::Scaled", source=SOURCE, outputs=like_x)
def scaled(gpu, x, bias, out):
    """It needs the value of a size."""
    gpu.launch("affine", x, bias, out, x.size, 1, 1 / x.shape[-1], blocks=-(-x.size // 64), threads=64)


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)
