"""Other GPUs, and machines that lack a piece of CUDA."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_ops
from ort_ops import ops, register, stock_ort
from ort_ops.cuda import compiler, cupy_arrays, driver, nvrtc, nvrtc_program
from ort_ops.errors import CompileError, Unavailable
from ort_ops.runtime.execute import run_through_gpu
from tests.soak import architectures, schedules
from tests.support import emulated, user_ops
from tests.support.kernels import sources

OLD_NVRTC = Path(os.environ.get("ORT_OPS_OLD_NVRTC") or Path(sys.prefix, "old-nvrtc"))


def test_the_compact_set_reaches_every_schedule():
    kernels = [kernel.rpartition("_")[0] for call in schedules.calls() for kernel in sources(*call)]
    names = {name for kernel in kernels for name in re.findall("one_hot|[a-z]+", kernel)}
    assert names == set(schedules.NAMES)
    bodies = "".join(text.partition("__global__")[2] for call in schedules.calls() for text in sources(*call).values())
    variants = ["copy_bands", "splice_bands", "stage_bands", "Gathered", "Shuffled", "copy_spliced", "one_hot_stretch"]
    assert not [
        name for name in [*variants, "one_hot_classes", "scan(", "pad(block", "next_sweep"] if name not in bodies
    ]


@pytest.mark.parametrize("architecture", [architectures.ALL[0], architectures.ALL[-1]])
def test_every_schedule_compiles_for_the_oldest_and_the_newest_gpu(architecture):
    for source in architectures.one_of_each(architecture):
        assert compiler.cubin(source, architecture).startswith(b"\x7fELF")


def test_every_schedule_compiles_with_the_nvrtc_of_cuda_12(monkeypatch):
    if not (folder := OLD_NVRTC / "nvidia/cuda_nvrtc/lib").is_dir():
        pytest.skip(f"{folder} is missing: run `make old-nvrtc`")
    libraries = [ctypes.CDLL(str(next(folder.glob(name)))) for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*")]
    monkeypatch.setattr(nvrtc, "_library", lambda: libraries[-1])
    assert nvrtc.version() == (12, 8)
    for source in architectures.every_kernel(90):
        assert compiler.cubin(source, 90).startswith(b"\x7fELF")


def test_a_card_newer_than_nvrtc_gets_ptx():
    newest = max(nvrtc.architectures())
    (source,) = sources(ops.Cast(1), np.zeros(9)).values()
    assert f".target sm_{newest}".encode() in compiler.cubin(source, newest + 10)


@pytest.mark.gpu
def test_the_driver_finishes_ptx(monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75])
    monkeypatch.setattr(compiler, "_OPTIONS", (*compiler._OPTIONS, "-DAPART_IN_THE_CACHE"))
    monkeypatch.setattr(compiler, "_loaded", {})
    (y,) = run_through_gpu(ops.Tile((3, 1, 2)), [np.array([[7, 8]], np.uint16)])
    assert y.tolist() == [[[7, 8, 7, 8]]] * 3
    assert all(b".target sm_75" in function.image for function in compiler._loaded.values()) and compiler._loaded


def test_a_compile_error_has_nvrtcs_words():
    with pytest.raises(CompileError, match='identifier "planted" is undefined'):
        compiler.cubin("__global__ void f() { planted(); }", 90)


@pytest.mark.parametrize("interpreter", [sys.executable, "/absent", "/bin/true"])
def test_a_compile_beside_another_gets_its_own_process_if_it_can(interpreter, monkeypatch):
    source, here, run = 'extern "C" __global__ void f(int* x) { *x = 1; }', [], nvrtc_program.run
    expected = nvrtc.build(source, 80, [])
    monkeypatch.setattr(nvrtc, "_FEW_CORES", 0)
    monkeypatch.setattr(sys, "executable", interpreter)
    monkeypatch.setattr(nvrtc_program, "run", lambda *given: here.append(1) or run(*given))
    with nvrtc._in_use:
        assert nvrtc.build(source, 80, []) == expected
        with pytest.raises(CompileError, match='"planted" is undefined'):
            nvrtc.build(source.replace("1", "planted"), 80, [])
    assert len(here) == (0 if "python" in interpreter else 2)


def a_driver(status=0, gpus=1, version=13000):
    def giving(value):
        return lambda place: setattr(place._obj, "value", value)

    entries = {"cuInit": lambda _: status, "cuDeviceGetCount": giving(gpus), "cuDriverGetVersion": giving(version)}
    return lambda name: types.SimpleNamespace(**entries)


def no_driver(name):
    raise OSError(f"{name}: cannot open shared object file")


@pytest.fixture
def uncached(monkeypatch):
    for module, name in [(driver, "_library"), (cupy_arrays, "cupy"), (nvrtc, "_library")]:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr("ort_ops.runtime.execute.cupy", cupy_arrays.cupy)


@pytest.mark.parametrize(
    ("load", "missing", "message"),
    [
        (no_driver, None, "no NVIDIA driver was found .* Install one"),
        (a_driver(status=100, gpus=0), None, "finds no GPU .* Check nvidia-smi"),
        (a_driver(version=12020), None, "not support CUDA 12.4. Upgrade it"),
        (a_driver(), "cupy", "cupy is missing. Install the cuda extra"),
        (a_driver(), "cuda.pathfinder", "cuda.pathfinder is missing. Install the cuda extra"),
    ],
)
def test_a_missing_piece_is_named_with_its_remedy(load, missing, message, uncached, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == missing else name)
    monkeypatch.setattr("ort_ops.cuda.libraries.load", lambda: None)
    with pytest.raises(Unavailable, match=message):
        run_through_gpu(ops.Cast(1), [np.zeros(1)])
    with pytest.raises(Unavailable, match=message):
        register(onnxruntime.SessionOptions(), "cuda")


def test_a_driver_for_cuda_12_serves_an_onnx_runtime_for_it(uncached, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", a_driver(version=12040))
    monkeypatch.setattr(onnxruntime, "cuda_version", "12.8", raising=False)
    assert driver.why_unusable() is None
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    assert "needs 13. Upgrade the driver, or install the cuda12 extra" in driver.why_unusable()


def test_only_what_holds_arrays_on_the_gpu_asks_for_cupy(uncached, monkeypatch):
    monkeypatch.setattr(driver, "_library", lambda: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "cupy" else name)
    assert driver.why_unusable() is None
    with pytest.warns(RuntimeWarning, match="leaves out the GPU, because the package cupy is missing"):
        assert ort_ops.check_op(user_ops.shift, [user_ops.X]) == ["cpu"]
    with pytest.raises(Unavailable, match="cupy is missing"):
        ort_ops.check_op(user_ops.shift, [user_ops.X], devices=["cuda"])


def test_without_cupy_our_kernels_run_and_a_users_operator_names_it(uncached, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("ort_ops.custom.node.cupy", cupy_arrays.cupy)
    graph = "g (float[2,3] x) => (float[2,3] y) {{ a = {}(x) y = Neg(a) }}"
    with emulated.providers_of("emulator") as providers:
        (y,) = emulated.session_of(graph.format("Abs"), providers).run(None, {"x": user_ops.X})
        np.testing.assert_array_equal(y, -user_ops.X)
        model = user_ops.model_of(graph.format("test.Shift")).SerializeToString()
        with pytest.raises(stock_ort.ERRORS, match=r"cupy is missing\. Install the cuda extra"):
            ort_ops.InferenceSession(model, providers=providers).run(None, {"x": user_ops.X})


def test_a_cupy_that_cannot_be_imported_is_named(uncached, monkeypatch):
    monkeypatch.setattr(cupy_arrays, "why_unusable", lambda: None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Unavailable, match=r"CuPy cannot be imported .* Install the cuda extra"):
        cupy_arrays.cupy()


def test_a_missing_nvrtc_is_named(uncached, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def missing(name):
        raise DynamicLibNotFoundError('Failure finding "libnvrtc.so"')

    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)
    with pytest.raises(Unavailable, match=r"NVRTC cannot be loaded .*libnvrtc.* Install the cuda extra"):
        compiler.cubin("", 90)


def test_kernels_compile_after_onnx_runtime_has_preloaded_its_libraries(tmp_path):
    script = "import onnxruntime; onnxruntime.preload_dlls(); from ort_ops.cuda import compiler; compiler.cubin('', 90)"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "ORT_OPS_CACHE_DIR": tmp_path}, check=True)
    assert len(list(tmp_path.iterdir())) == 1
