"""CUDA sessions, and runs whose inputs and outputs stay on the device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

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


class DeviceRun:
    """A session with its feeds bound. ORT allocates the outputs in the first call, and writes to them from then on."""

    def __init__(self, session: ort.InferenceSession, feeds: Feeds) -> None:
        self._session = session
        self._binding = session.io_binding()
        for name, value in feeds.items():
            self._binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value, DEVICE, 0))
        for output in session.get_outputs():
            self._binding.bind_output(output.name, DEVICE)
        self._binding.synchronize_inputs()

    def __call__(self) -> None:
        """Returns when the device has finished."""
        self._session.run_with_iobinding(self._binding)

    def outputs(self) -> list[np.ndarray]:
        self()
        return self._binding.copy_outputs_to_cpu()
