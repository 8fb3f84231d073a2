"""CUDA sessions, and runs whose inputs and outputs stay on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_ops.cuda import background

DEVICE = "cuda"
PROVIDER = "CUDAExecutionProvider"

Feeds = Mapping[str, np.ndarray]


def quiet_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return options


def open_session(
    model: str | bytes,
    options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, str] | None = None,
    session_class: Callable[..., Any] = ort.InferenceSession,
) -> ort.InferenceSession:
    session = session_class(model, options or quiet_options(), providers=[(PROVIDER, dict(provider_options or {}))])
    if PROVIDER not in session.get_providers():
        raise RuntimeError(f"{PROVIDER} did not load, so ORT would run on the CPU. Try `ort-ops doctor`.")
    return session


def create_context() -> None:
    """Every program pays this, and processes that do it at once wait for each other, so it is not timed."""
    ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), DEVICE, 0)


def settle(*calls: Callable[[], object]) -> None:
    """Runs the calls until their sizes have specialised plans. Nodes that share plans ask for one at a time."""
    for _ in range(4):
        for call in (*calls, *calls):
            call()
        background.wait()


class DeviceRun:
    """A session with its feeds bound. Without `outputs_like`, ORT allocates the outputs in the first call."""

    def __init__(self, session: ort.InferenceSession, feeds: Feeds, outputs_like: Sequence[np.ndarray] = ()) -> None:
        self._session = session
        self._binding = session.io_binding()
        for name, value in feeds.items():
            self._binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value, DEVICE, 0))
        for number, output in enumerate(session.get_outputs()):
            if outputs_like:
                zeros = np.zeros(outputs_like[number].shape, outputs_like[number].dtype)
                self._binding.bind_ortvalue_output(output.name, ort.OrtValue.ortvalue_from_numpy(zeros, DEVICE, 0))
            else:
                self._binding.bind_output(output.name, DEVICE)
        self._binding.synchronize_inputs()

    def __call__(self) -> None:
        """Returns when the device has finished."""
        self._session.run_with_iobinding(self._binding)

    def outputs(self) -> list[np.ndarray]:
        self()
        return self._binding.copy_outputs_to_cpu()


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """In norm, for the worst output. NaN if either side holds one."""
    errors = []
    for got, want in zip(outputs, expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"an output is {got.dtype}{got.shape}, and stock's is {want.dtype}{want.shape}")
        exact = want.astype(np.float64)
        errors.append(np.sqrt(np.square(got - exact).sum() / np.square(exact).sum()))
    return float(np.max(errors))
