"""The GPU and the emulator run the same kernel, so a GPU run also checks the emulation of these instructions."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from ort_ops.codegen.kernel import _header
from ort_ops.cuda import compiler, driver
from ort_ops.plan.program import KernelSource
from tests.support import emulator
from tests.support.kernels import on_kernels, to_cupy, to_numpy

# A is 16 rows of 32 bytes. So is B, whose rows are columns of the product, or its depth if TRANSPOSED.
PRODUCT = """
struct Arguments { i64 words[3]; };
extern "C" __global__ void product(const __grid_constant__ Arguments arguments) {
  const u32 lane = threadIdx.x;
  for (u32 n = 0; n < 2; ++n)
    copy_async<16>(shared_memory + 32 * n + lane, (const uint4*)arguments.words[n] + lane, n || lane < 30);
  commit_copies();
  await_copies<PENDING>();
  __syncwarp();
  u32 a[4], b[4];
  load_matrices<4>(a, shared_memory + lane % 16 * 2 + lane / 16);
  const u32 place = TRANSPOSED ? lane % 16 * 2 + lane / 16 : (lane / 16 * 8 + lane % 8) * 2 + lane / 8 % 2;
  load_matrices<4, TRANSPOSED>(b, shared_memory + 32 + place);
  for (u32 half = 0; half < 2; ++half) {
    f32 sums[4] = {1, 1, 1, 1};
    mma<T>(sums, a, b[2 * half], b[2 * half + 1]);
    for (u32 n = 0; n < 4; ++n)
      ((f32*)arguments.words[2])[(lane / 4 + n / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + n % 2] = sums[n];
  }
}
"""


def multiply(machine, c_type, a, b, transposed=False, pending=0):
    glue = f"typedef {c_type} T; constexpr bool TRANSPOSED = {int(transposed)}; constexpr int PENDING = {pending};"
    source = "\n".join(
        [
            _header("scalar"),
            "typedef u32 index_t; constexpr u32 THREADS = 32;",
            _header("memory"),
            _header("mma"),
            glue,
            PRODUCT,
        ]
    )
    kernel, arrays = KernelSource("product", source), [a, b, np.zeros((16, 16), np.float32)]
    if machine == "cuda":
        gpu, arrays = driver.gpu(0), [to_cupy(each) for each in arrays]
        gpu.launch(compiler.function(gpu, kernel), 1, 32, 1024, 0, [each.data.ptr for each in arrays])
        return to_numpy(arrays[2])
    gpu = emulator.gpu()
    addresses = [gpu.library.emulator_allocate(each.nbytes, 0) for each in arrays]
    for address, each in zip(addresses, arrays, strict=True):
        ctypes.memmove(address, each.ctypes.data, each.nbytes)
    gpu.launch(emulator.function(gpu, kernel), 1, 32, 1024, 0, addresses)
    ctypes.memmove(arrays[2].ctypes.data, addresses[2], arrays[2].nbytes)
    return arrays[2]


def operands(dtype):
    return np.random.default_rng(0).integers(-8, 8, (2, 16, 32 // np.dtype(dtype).itemsize)).astype(dtype)


@on_kernels
@pytest.mark.parametrize(
    ("c_type", "dtype", "transposed"),
    [("f16", np.float16, True), ("bf16", ml_dtypes.bfloat16, False), ("f32", np.float32, False)],
)
def test_a_warp_multiplies_what_it_copied(machine, c_type, dtype, transposed):
    a, b = operands(dtype)

    result = multiply(machine, c_type, a, b, transposed)

    a[15] = 0  # Its copies are switched off.
    np.testing.assert_array_equal(result, a.astype(np.float32) @ (b if transposed else b.T).astype(np.float32) + 1)


def test_the_emulator_shows_a_missing_wait():
    assert np.isnan(multiply("emulator", "f16", *operands(np.float16), pending=1)).all()
