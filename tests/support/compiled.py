"""Compiles folders, and runs them in stock sessions: on a GPU, or with the emulator in the place of its driver."""

import contextlib
import ctypes
import functools
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import ort_ops
from ort_ops.compiled import archive
from ort_ops.cuda import cache, compiler
from tests.support import cuda_ops, emulator, engines, models

DRIVER = "libemul.so.1"
# A library for the emulator differs from a real one only in these names: its GPU is the CPU provider's memory.
NAMES = {
    b"libcuda.so.1\0": DRIVER.encode() + b"\0",
    b"CPUExecutionProvider\0": b"NotExecutionProvider\0",
    b"CUDAExecutionProvider\0": b"CPUExecutionProvider\0\0",
}

# An engine with products and arithmetic on sizes, and then a node that waits for the GPU.
_SAMPLE = """g (float[n, 8] x, float[m, 8] skip) => (float[r, 8] y, int64[2, k] found) {
  a = MatMul(x, w)
  b = MatMul(a, w)
  [product] p = MatMul(b, w)
  [residual] sum = Add(p, skip)
  size = Shape(sum)
  ones = ConstantOfShape<value = float[1] {1}>(size)
  y = Add(sum, ones)
  found = NonZero(y)
}"""

_building = threading.Lock()
sources = {}
"""Of the images that were compiled, by `hash_of`."""


class Installed(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("devices", "architecture", "shared_bytes", "version")),
        *((name, ctypes.c_int) for name in ("cubins", "ptxs", "overlapping")),
        ("build", ctypes.CFUNCTYPE(None, ctypes.c_uint64)),
    )


def sample(seed=0):
    return engines.model_of(_SAMPLE, w=cuda_ops.whole_numbers(8, 8) + seed)


def sample_feeds(rows=3, skipped=1):
    """Whole numbers, so that every way to run the sample gives the same bits."""
    return {"x": cuda_ops.whole_numbers(rows, 8), "skip": cuda_ops.whole_numbers(skipped, 8)}


def assert_runs_the_sample(run, seed=0, **sizes):
    feeds = sample_feeds(**sizes)
    models.assert_same(run(None, feeds), models.plain_session(sample(seed)).run(None, feeds))


def split_library(folder):
    """The runtime, the archive's content, and its version."""
    whole = (folder / "libort_ops.so").read_bytes()
    size_bytes, _, version, _ = archive.TRAILER.unpack(whole[-archive.TRAILER.size :])
    start = len(whole) - archive.TRAILER.size - size_bytes
    return whole[:start], whole[start : start + size_bytes], version


def hash_of(image):
    return int(np.frombuffer(image, np.uint8) @ np.arange(1, len(image) + 1))


def host_folder():
    """Holds the driver and the kernels that have run. A process that is given it needs no Python."""
    return cache.folder() / "host" / Path(emulator.driver_path()).stem


def environment():
    installed()
    return {**os.environ, "LD_LIBRARY_PATH": str(host_folder())}


def _link(name, target):
    with contextlib.suppress(FileExistsError):
        (host_folder() / name).symlink_to(target)


@ctypes.CFUNCTYPE(None, ctypes.c_uint64)
def _build(hash):
    with _building:
        _link(str(hash), emulator.host_build(sources[hash]))


@functools.cache
def installed():
    """The emulated card and driver, and what was loaded there."""
    emulator.gpu()  # First, so that its calls of its own entries stay its own.
    host_folder().mkdir(exist_ok=True)
    os.environ["EMULATED_KERNELS"] = str(host_folder())
    flags = [f"-Wl,-soname,{DRIVER}", "-Wl,--no-as-needed", emulator.driver_path()]
    _link(DRIVER, path := emulator.built((emulator.HERE / "installed.cpp").read_text(), flags))
    state = Installed.in_dll(ctypes.CDLL(path), "installed")
    state.build = _build
    return state


@contextlib.contextmanager
def card(**properties):
    before = {name: getattr(installed(), name) for name in properties}
    try:
        for name, value in {**properties, "cubins": 0, "ptxs": 0, "overlapping": 0}.items():
            setattr(installed(), name, value)
        yield installed()
    finally:
        for name, value in before.items():
            setattr(installed(), name, value)


@contextlib.contextmanager
def noting_sources():
    real = compiler.cubin

    def cubin(source, *target):
        sources[hash_of(image := real(source, *target))] = source
        return image

    with mock.patch.object(compiler, "cubin", cubin):
        yield


def compiled(model, folder, machine="emulator", architectures=None, **keywords):
    """Writes `folder`, for this machine, and returns the report."""
    onnx.save(model, source := Path(f"{folder}.onnx"))
    architectures = architectures or (None if machine == "cuda" else ["sm_90"])
    with noting_sources():
        return ort_ops.compile(source, folder, architectures, **{"specialise": False, "tf32": False, **keywords})


def for_emulator(folder, to, names=NAMES):
    """A copy of the folder, with a library that this process has not loaded."""
    installed()
    shutil.copytree(folder, to)
    runtime, content, version = split_library(to)
    for old, new in names.items():
        assert runtime.count(old) == 1
        runtime = runtime.replace(old, new)
    (to / "libort_ops.so").write_bytes(archive.sealed(runtime, content, version))
    return to


def session_of(folder, providers=models.CPU, options=None):
    options = options or models.quiet_options()
    options.register_custom_ops_library(str(folder / "libort_ops.so"))
    return onnxruntime.InferenceSession(folder / "model.onnx", options, providers, enable_fallback=False)


def session_on(machine, folder):
    if machine == "cuda":
        return session_of(folder, ["CUDAExecutionProvider"])
    return session_of(for_emulator(folder, folder.with_name(f"{folder.name}-{os.urandom(4).hex()}")))
