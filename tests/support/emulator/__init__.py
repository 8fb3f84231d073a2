"""Runs generated CUDA on the host, with every access checked. Threads take turns, and only one may use the arena."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path
from unittest import mock

import numpy as np

from ort_ops.cuda import cache, compiler, store
from ort_ops.cuda.driver import Gpu
from ort_ops.plan import signature
from ort_ops.runtime.bridge.calls import Borrowed, BridgeRun

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HERE}"]
CHECKED = [
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]
_building = threading.Lock()
_sources = []
_paths = []  # Keeps what the driver was given.


@functools.cache
def _own_text():
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])))).digest()


def built(source, flags, suffix=".so"):
    """Without a `source`, the flags name the file."""
    path = cache.folder() / "host" / (hashlib.sha256(repr((source, flags, _own_text())).encode()).hexdigest() + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        piped = ["-xc++", "-", "-xnone"] if source else []
        subprocess.run([*COMPILE, *piped, *flags, "-o", partial], input=source, text=True, check=True)
        partial.replace(path)
    return str(path)


@functools.cache
def driver_path():
    return built((HERE / "driver.cpp").read_text(), ["-O1"])


@functools.cache
def gpu():
    library = ctypes.CDLL(driver_path())
    library.emulator_allocate.restype = ctypes.c_void_p
    library.emulator_allocate.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    ctypes.c_void_p.in_dll(library, "emulator_build").value = ctypes.cast(_build, ctypes.c_void_p).value
    return Gpu(library, 0)


def function(_gpu, kernel, image=None):
    """In place of `compiler.function`. NVRTC must accept the source too."""
    with _building:
        return _function(*kernel)


@functools.cache
def _function(name, source):
    compiler.cubin(source, 90)
    _sources.append(source)
    return gpu().load(b"%d" % (len(_sources) - 1), name)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _build(key):
    with _building, contextlib.suppress(subprocess.CalledProcessError):  # The launch fails, and g++ has said why.
        _paths.append(ctypes.create_string_buffer(host_build(_sources[int(key)]).encode()))
        return ctypes.addressof(_paths[-1])
    return None


def host_build(source):
    cluster = re.search(r"__cluster_dims__\((\d+)\)", source)
    facts = f"size_t argument_bytes = sizeof(Arguments), blocks_together = {cluster[1] if cluster else 1};"
    text = f'{source}\nextern "C" {{ {facts} }}\n'
    # The driver passes the arguments in memory, but a host takes up to two words in registers.
    if few := re.search(r"i64 words\[[12]\]", source):
        text = text.replace(few[0], f"{few[0]}, spare[2]").replace("sizeof(Arguments)", "sizeof(Arguments::words)")
    # Parsing the shim and linking the standard libraries would take twice as long as the rest.
    shim = built("", ["-c", "-O0", *CHECKED, str(HERE / "shim.h")], ".h.gch").removesuffix(".gch")
    return built(text, ["-O0", *CHECKED, "-pipe", "-include", shim, "-nostdlib", driver_path(), "-lgcc"])


class Run(BridgeRun):
    def __init__(self):
        super().__init__(gpu(), 0)
        self.outputs = {}

    def output(self, position, dtype, shape):
        size = int(np.prod(shape)) * dtype.itemsize
        address = self.gpu.library.emulator_allocate(size, 0)
        self.outputs[position] = Borrowed(dtype, shape, address, True)
        return address

    def scratch(self, size_bytes):
        return self.gpu.library.emulator_allocate(size_bytes, 0)

    def _record(self, op, words):
        with mock.patch.object(compiler, "function", function):
            return super()._record(op, words)


def signature_of(op, inputs, skew=0):
    """Copies the device inputs into the arena, `skew` elements off alignment. Strided ones keep their strides."""
    words = [len(inputs)]
    for position, array in enumerate(inputs):
        if array is None:
            words.append(signature.Layout.ABSENT)
        elif position in op.host_inputs:
            words += signature.host_words(array)
        else:
            low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
            address = gpu().library.emulator_allocate(high - low, skew * array.itemsize)
            ctypes.memmove(address, low, high - low)
            strides = None if array.flags.c_contiguous else [stride // array.itemsize for stride in array.strides]
            words += signature.device_words(array.dtype, array.shape, address + array.ctypes.data - low, strides)
    return words


def run(op, inputs, skew=0):
    """Like `run_numpy`, through the generated kernels."""
    machine = Run()
    try:
        machine.run(store.shared(op, gpu()), signature_of(op, inputs, skew))
        return [machine.outputs[position].numpy().copy() for position in range(len(machine.outputs))]
    finally:
        gpu().library.emulator_free_all()
