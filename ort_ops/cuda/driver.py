"""The CUDA driver, through ctypes. Its calls release the GIL."""

import contextlib
import ctypes
import functools
import importlib.util
import struct
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import onnxruntime

from ort_ops.errors import DeviceError, Unavailable
from ort_ops.schedule.card import Card

_INSTALL = "Install the cuda extra, as in: pip install '.[cuda]', or '.[cuda12]' for CUDA 12."
_OLDEST_DRIVER = 12040
OLDEST_ARCHITECTURE = 75
_MAJOR, _MINOR, _MULTIPROCESSORS = 75, 76, 16  # Device attributes.
_STATIC_SHARED, _MOST_DYNAMIC_SHARED = 1, 8  # Function attributes.
_PORTABLE_AND_MAPPED = 0x1 | 0x2
RELAXED_CAPTURE = 2  # CUstreamCaptureMode

MAILBOXES = 1024
MAILBOX_BYTES = 64

_SIGNATURES = {
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxSetCurrent": [c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        status, count, version = library.cuInit(0), c_int(), c_int()
        library.cuDeviceGetCount(byref(count))
        library.cuDriverGetVersion(byref(version))
    except (OSError, AttributeError):
        raise Unavailable("no NVIDIA driver was found (libcuda.so.1). Install one, or run on the CPU.") from None
    if status or not count.value:
        raise Unavailable(
            f"the NVIDIA driver finds no GPU (error {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    major, needed = version.value // 1000, int(getattr(onnxruntime, "cuda_version", "").partition(".")[0] or 0)
    if version.value < _OLDEST_DRIVER:
        raise Unavailable("the NVIDIA driver does not support CUDA 12.4. Upgrade it to 550 or later.")
    if major < needed:
        raise Unavailable(
            f"the NVIDIA driver supports CUDA {major} only, and this ONNX Runtime needs {needed}. "
            f"Upgrade the driver, or install the cuda{major} extra."
        )
    return library


def why_unusable() -> str | None:
    """Why kernels cannot run on this machine, with the remedy; None if they can."""
    try:
        _library()
    except Unavailable as error:
        return str(error)
    return why_missing("cuda") or why_missing("cuda.pathfinder")


def why_missing(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"the package {package} is missing. {_INSTALL}"


class Function:
    """A kernel, which stays loaded for as long as this object lives."""

    def __init__(self, handle: int, image: bytes) -> None:
        self.handle, self.image = handle, image


class Gpu:
    """One device's primary context, which ORT and CuPy use too."""

    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self.library, self.ordinal = library, ordinal
        for name, parameters in _SIGNATURES.items():
            getattr(library, name).argtypes = parameters
        device, context, major, minor, multiprocessors = c_int(), c_void_p(), c_int(), c_int(), c_int()
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        for value, attribute in ((major, _MAJOR), (minor, _MINOR), (multiprocessors, _MULTIPROCESSORS)):
            self._call("cuDeviceGetAttribute", byref(value), attribute, device)
        memory_bytes = c_size_t()
        self._call("cuDeviceTotalMem_v2", byref(memory_bytes), device)
        self.context, self.architecture = context.value, 10 * major.value + minor.value
        self.card = Card(self.architecture, multiprocessors.value, memory_bytes.value)
        if self.architecture < OLDEST_ARCHITECTURE:
            raise Unavailable(f"GPU {ordinal} is sm_{self.architecture}. Kernels need sm_75 or later; run on the CPU.")
        # Pinned host memory that kernels write to.
        mailboxes = c_void_p()
        with self.current():
            self._call("cuMemHostAlloc", byref(mailboxes), MAILBOXES * MAILBOX_BYTES, _PORTABLE_AND_MAPPED)
        first = mailboxes.value or 0
        self.free_mailboxes = [first + number * MAILBOX_BYTES for number in range(MAILBOXES)]
        # A CUDA graph does not keep its kernels loaded, and may be launched at any later time.
        self.captured: set[Function] = set()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def make_current(self) -> None:
        """CUDA's runtime gives a new thread no context until the thread needs one."""
        self.library.cuCtxSetCurrent(self.context)

    def ignore_captures(self) -> None:
        """Lets this thread load kernels while another captures a CUDA graph."""
        with self.current():
            self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(RELAXED_CAPTURE)))

    def load(self, image: bytes, name: str) -> Function:
        module, handle = c_void_p(), c_void_p()
        with self.current():
            self._call("cuModuleLoadData", byref(module), image)
            self._call("cuModuleGetFunction", byref(handle), module, name.encode())
            self._call("cuFuncGetAttribute", byref(static := c_int()), _STATIC_SHARED, handle)
            self._call("cuFuncSetAttribute", handle, _MOST_DYNAMIC_SHARED, self.card.shared_bytes - static.value)
        function = Function(handle.value or 0, image)
        weakref.finalize(function, self._unload, module).atexit = False
        return function

    def launch(
        self, function: Function, blocks: int, threads: int, shared_bytes: int, stream: int, words: Sequence[int]
    ) -> None:
        arguments = c_char_p(struct.pack(f"{len(words)}q", *words))
        launch = self.library.cuLaunchKernel
        if status := launch(function.handle, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, None):
            raise self._error("cuLaunchKernel", status)

    def synchronise(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        state = c_int()
        self._call("cuStreamIsCapturing", stream, byref(state))
        return bool(state.value)

    def copy(self, to: int, source: int, size_bytes: int, stream: int) -> None:
        """Copies between host and device, and waits."""
        if size_bytes:
            self._call("cuMemcpyAsync", to, source, size_bytes, stream)
            self.synchronise(stream)

    def _unload(self, module: c_void_p) -> None:
        with contextlib.suppress(DeviceError), self.current():
            self._call("cuModuleUnload", module)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise self._error(name, status)

    def _error(self, call: str, status: int) -> DeviceError:
        text = c_char_p(b"unknown error")
        self.library.cuGetErrorString(status, byref(text))
        return DeviceError(f"{call} failed on GPU {self.ordinal}: {(text.value or b'').decode()} ({status}).")


@functools.cache
def gpu(ordinal: int) -> Gpu:
    """Raises `Unavailable` if kernels cannot run here."""
    if reason := why_unusable():
        raise Unavailable(reason)
    return Gpu(_library(), ordinal)
