"""Sessions that take every step of a CUDA session, on the CPU provider, and run their kernels on the emulator."""

import contextlib
from unittest import mock

import ort_ops
from ort_ops.cuda import compiler, driver
from ort_ops.session import loading
from tests.support import emulator, models


@contextlib.contextmanager
def providers_of(machine):
    if machine == "cuda":
        yield ["CUDAExecutionProvider"]
        return
    with (
        mock.patch.object(loading, "CUDA", models.CPU[0]),
        mock.patch("ort_ops.cuda.libraries.load", lambda: None),
        mock.patch.object(driver, "why_unusable", lambda: None),
        mock.patch.object(driver, "gpu", lambda ordinal: emulator.gpu()),
        mock.patch("ort_ops.runtime.nodes.gpu_for", lambda node: emulator.gpu()),
        mock.patch.object(compiler, "function", emulator.function),
    ):
        yield models.CPU


def session_of(text, providers, **keywords):
    session = ort_ops.InferenceSession(models.parse(text).SerializeToString(), providers=providers, **keywords)
    assert session.report.regions
    return session
