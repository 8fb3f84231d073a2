"""`InferenceSession`: ONNX Runtime's session, on a model that is rewritten as it loads."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from ort_ops.cuda import libraries
from ort_ops.cuda.preparation import Prepared
from ort_ops.graph import files
from ort_ops.passes import pipeline
from ort_ops.passes.report import Report
from ort_ops.rewrite import api
from ort_ops.runtime.session_plans import SessionPlans
from ort_ops.session import session_options
from ort_ops.session.loading import CUDA, Loader
from ort_ops.session.ort_optimiser import Providers


class InferenceSession(onnxruntime.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and has its methods.

    With CUDA as the first provider, ONNX Runtime optimises the model, and what is left of its data movement and
    pointwise work is fused. With any other, only the nodes that stock ONNX Runtime cannot run are taken.
    `select`, `repair` and `example_inputs` are those of `ort_ops.rewrite`, and `report` says what was done.
    Sizes that recur get kernels of their own in the background. `specialise=False` keeps every run on the same ones.
    """

    report: Report

    def __init__(
        self,
        path_or_bytes: files.PathLike | bytes,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        select: str = "profitable",
        repair: bool = False,
        example_inputs: Mapping[str, np.ndarray] | None = None,
        specialise: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from {type(path_or_bytes).__name__}. Give a path, or a model's bytes.")
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options is a {type(sess_options).__name__}. Give providers by keyword.")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.path.abspath(path_or_bytes)
        self._callers_options = sess_options
        self._settings = pipeline.Settings(api.goal_of(select), repair=repair, example_inputs=example_inputs)
        self._kwargs, self._specialises = kwargs, specialise
        self._open(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the original model again, and rewrites it for these providers."""
        self._kwargs["enable_fallback"] = self._enable_fallback
        self._open(providers, provider_options)

    def warm(self, *feeds: Mapping[str, Any]) -> None:
        """Runs each of the feeds, and returns once its sizes have their specialised and tuned kernels."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")  # A CUDA graph must not capture these buffers.
        self._plans.warm([functools.partial(self.run, None, dict(each), options) for each in feeds])

    def get_session_options(self) -> onnxruntime.SessionOptions:
        """A copy of the options that were given."""
        return session_options.copy(self._callers_options)

    def _open(self, given_providers: Any, given_options: Any) -> None:
        available = onnxruntime.get_available_providers()
        names, options = check_and_normalize_provider_args(given_providers, given_options, available)
        providers = list(zip(names, options, strict=True))
        if CUDA in names:
            libraries.load()
        # ONNX Runtime maps the weights into memory, or has copied them, by the time that the folder goes.
        with contextlib.ExitStack() as stack:

            @functools.cache
            def folder() -> Path:
                made = tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True)
                return Path(stack.enter_context(made))

            prepared = Prepared()
            self._plans = SessionPlans(prepared, self._specialises)
            start = functools.partial(self._start, providers)
            self.report = Loader(
                self._source, self._callers_options, providers, self._kwargs, self._settings, folder, start, prepared
            ).load()
        if CUDA in names and CUDA not in self.get_providers():
            message = "ONNX Runtime cannot use CUDA, so the model runs on the CPU. Run `ort-ops doctor` for the cause."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        # Libraries that wrap sessions read these.
        self._model_path = self._source if isinstance(self._source, str) else None
        self._model_bytes = self._source if isinstance(self._source, bytes) else None

    def _start(
        self, providers: Providers, model: str | bytes, options: onnxruntime.SessionOptions | None, tied: bool
    ) -> None:
        # A graph that was optimised for CUDA must not be retried on the CPU.
        kwargs = {**self._kwargs, "enable_fallback": 0} if tied else self._kwargs
        with self._plans.offered():
            super().__init__(model, options, providers or None, **kwargs)
        if tied and int(self._kwargs.get("enable_fallback", 1)):
            self.enable_fallback()
