"""Users' GPU code runs on ONNX Runtime's stream, in order with stock kernels."""

import numpy as np
import onnxruntime
import pytest

import ort_ops
from ort_ops.cuda.cupy_arrays import cupy
from tests.support import models
from tests.support.user_ops import model_of, session_of

pytestmark = pytest.mark.gpu

SIZE = 1 << 20
# The MatMul keeps the stream busy, so that work on any other stream would read its input too early.
BETWEEN = """g (float[1024, 1024] x, float[1024, 1024] eye) => (float[1024, 1024] y) {{
    a = MatMul (x, eye)  b = MatMul (a, eye)  c = test.{} (b)  y = Neg (c) }}"""


def like(x):
    return [(x.shape, x.dtype)]


def check_doubles_between_stock_kernels(op_type):
    session, eye = session_of(BETWEEN.format(op_type), "cuda"), np.eye(1024, dtype=np.float32)
    for seed in range(5):
        x = np.random.default_rng(seed).integers(1, 100, eye.shape).astype(np.float32)  # Exact in TF32.
        np.testing.assert_array_equal(session.run(None, {"x": x, "eye": eye})[0], -2 * x, strict=True)


def test_a_raw_kernel():
    source = """extern "C" __global__ void twice(const float* x, float* out) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        out[i] = 2 * x[i];
    }"""
    kernel = cupy().RawKernel(source, "twice")
    ort_ops.custom_op("test::Raw", outputs=like)(lambda x, out: kernel((x.size // 256,), (256,), (x, out)))
    check_doubles_between_stock_kernels("Raw")


def test_pytorch_through_dlpack():
    torch = pytest.importorskip("torch")

    @ort_ops.custom_op("test::Torch", outputs=like)
    def twice(x, out):
        assert torch.cuda.current_stream().cuda_stream == cupy().cuda.get_current_stream().ptr != 0
        torch.mul(torch.from_dlpack(x), 2, out=torch.from_dlpack(out))

    check_doubles_between_stock_kernels("Torch")
    assert torch.cuda.current_stream().cuda_stream == cupy().cuda.get_current_stream().ptr == 0


def test_a_triton_kernel():
    global tl  # Triton looks a kernel's names up among its module's.
    torch, triton, tl = (pytest.importorskip(name) for name in ("torch", "triton", "triton.language"))

    @triton.jit
    def kernel(x, out):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + at, 2 * tl.load(x + at))

    @ort_ops.custom_op("test::Triton", outputs=like)
    def twice(x, out):
        kernel[(x.size // 1024,)](torch.from_dlpack(x), torch.from_dlpack(out))

    check_doubles_between_stock_kernels("Triton")


def _square_plus_one(x, out):
    out[...] = x * x + 1  # With temporaries.


def _bound(session, **arrays):
    binding = session.io_binding()
    for name, array in arrays.items():
        bind = binding.bind_input if name == "x" else binding.bind_output
        bind(name, "cuda", 0, array.dtype, array.shape, array.data.ptr)
    return binding


def _session_on(stream, text, **provider_options):
    provider = ("CUDAExecutionProvider", {"user_compute_stream": str(stream.ptr), **provider_options})
    options = models.Library("cuda").options
    return onnxruntime.InferenceSession(model_of(text).SerializeToString(), options, [provider], enable_fallback=False)


def test_ten_thousand_runs_with_no_synchronisation():
    cp = cupy()
    ort_ops.custom_op("test::Square", outputs=like)(_square_plus_one)
    text = f"g (float[{SIZE}] x) => (float[{SIZE}] y) {{ a = Neg (x)  b = test.Square (a)  y = Add (b, a) }}"
    queue_only = onnxruntime.RunOptions()
    queue_only.add_run_config_entry("disable_synchronize_execution_providers", "1")
    count_wrong = cp.ElementwiseKernel(
        "float32 x, float32 y", "raw int32 wrong", "if (y != x * x + 1 - x) atomicAdd(&wrong[0], 1)", "count_wrong"
    )
    with cp.cuda.Stream(non_blocking=True) as stream:
        session = _session_on(stream, text)
        x, y, wrong = cp.empty(SIZE, np.float32), cp.empty(SIZE, np.float32), cp.asarray(np.zeros(1, np.int32))
        binding = _bound(session, x=x, y=y)
        for run in range(10_000):
            x.fill(run % 1000)
            session.run_with_iobinding(binding, queue_only)
            count_wrong(x, y, wrong)
        assert (wrong.get()[0], y.get()[-1]) == (0, 999 * 999 + 1 - 999)
        del binding, session


def test_a_cuda_graph_replays_the_body_on_new_data():
    cp, calls = cupy(), []

    @ort_ops.custom_op("test::Captured", outputs=like)
    def captured(x, out):
        calls.append(None)
        _square_plus_one(x, out)

    text = "g (float[64] x) => (float[64] y) { a = Neg (x)  b = test.Captured (a)  y = Neg (b) }"
    with cp.cuda.Stream(non_blocking=True) as stream:
        session = _session_on(stream, text, enable_cuda_graph="1")
        x, y = cp.empty(64, np.float32), cp.empty(64, np.float32)
        binding, bystanders = _bound(session, x=x, y=y), []
        for run in range(8):
            x.fill(run)
            session.run_with_iobinding(binding)
            np.testing.assert_array_equal(y.get(), -(run * run + 1))
            bystanders.append(cp.asarray(np.full(64, -5, np.float32)))  # It would get a temporary that was let go.
        assert len(calls) < 8
        assert all((array.get() == -5).all() for array in bystanders)
        del binding, session
