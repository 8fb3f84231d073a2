"""`InferenceSession`: ONNX Runtime's session, on a model that is rewritten as it loads."""

import contextlib
import dataclasses
import functools
import importlib
import os
import tempfile
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from ort_ops import stock_ort
from ort_ops.errors import FileError, OrtOpsError
from ort_ops.passes.report import Report
from ort_ops.session import ort_options
from ort_ops.session.request import Loadable, Request, Route

if TYPE_CHECKING:
    from ort_ops.session.caching.load_cache import Slot


class InferenceSession(stock_ort.StockSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and has its methods.

    With CUDA as the first provider, the model is fused and compiled, and ONNX Runtime's optimiser sees what is left.
    With any other, only the nodes that stock ONNX Runtime cannot run are taken.
    `select`, `repair`, `example_inputs`, `keep` and `sizes` are `ort_ops.rewrite`'s, and `report` says what was done.
    Sizes that recur get kernels of their own in the background. `specialise=False` keeps every run on the same ones.
    Such sizes also run as a CUDA graph, unless `cuda_graphs=False`.
    """

    report: Report

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        select: str = "profitable",
        repair: bool = False,
        example_inputs: Mapping[str, np.ndarray] | None = None,
        keep: Collection[str] = (),
        sizes: Mapping[str, int] | None = None,
        specialise: bool = True,
        cuda_graphs: bool = True,
        **kwargs: Any,
    ) -> None:
        from ort_ops.passes.wishes import Wishes

        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from {type(path_or_bytes).__name__}. Give a path, or a model's bytes.")
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options is a {type(sess_options).__name__}. Give providers by keyword.")
        if kwargs.get("disabled_optimizers") is not None:
            kwargs["disabled_optimizers"] = set(kwargs["disabled_optimizers"])  # It is read more than once.
        self._given = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        wishes = Wishes.of(keep, sizes)
        self._specialises = specialise and not (sess_options and sess_options.use_deterministic_compute)
        self._request = Request(
            _source(self._given), sess_options, (), kwargs, select, repair, example_inputs, wishes, self._specialises
        )
        self._cuda_graphs = cuda_graphs
        self._open(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the original model again, and rewrites it for these providers."""
        self._request.kwargs["enable_fallback"] = self._enable_fallback
        self._open(providers, provider_options)

    def warm(self, *feeds: Mapping[str, Any]) -> None:
        """Runs each of the feeds, and returns once its sizes have their specialised and tuned kernels."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")  # A CUDA graph must not capture these buffers.
        is_parallel = self.get_session_options().execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
        self._plans.warm([functools.partial(self.run, None, dict(each), options) for each in feeds], is_parallel)

    def _open(self, given_providers: Any, given_options: Any) -> None:
        available = onnxruntime.get_available_providers()
        names, options = check_and_normalize_provider_args(given_providers, given_options, available)
        request = dataclasses.replace(self._request, providers=tuple(zip(names, options, strict=True)))
        # This comes first: the first session that a process builds decides whether its thread flushes subnormals.
        callers_options = None if request.is_ort_format else ort_options.copy(request.options)
        with _cuda_starting(request):
            from ort_ops.session import loading
            from ort_ops.session.caching import load_cache

            route = loading.route_of(request)
        slot = load_cache.slot_for(request, route)
        loadable = (slot and self._start_from_cache(request, slot)) or self._start_anew(request, route, slot)
        self.report = loadable.report
        for message in (*route.warnings, *loadable.warnings, *loading.shortfalls(request, self.get_providers())):
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        # `get_session_options`, and libraries that wrap sessions, read these.
        self._sess_options_initial = request.options
        if callers_options and loadable.options is not request.options and not request.reads_config_from_model:
            self._sess_options = callers_options
        self._model_path = self._given if isinstance(self._given, str) else None
        self._model_bytes = self._given if isinstance(self._given, bytes) else None

    def _start_from_cache(self, request: Request, slot: "Slot") -> Loadable | None:
        """An entry that fails only costs time: if the model or a provider is at fault, that shows again without it."""
        if (loadable := slot.read()) is None:
            return None
        try:
            self._start(request, loadable)
        except stock_ort.ERRORS:
            return None
        lost_provider = loadable.tied and request.provider_names[0] not in self.get_providers()
        return loadable if slot.still_holds() and not lost_provider else None

    def _start_anew(self, request: Request, route: Route, slot: "Slot | None") -> Loadable:
        from ort_ops.session import loading

        if slot:
            slot.watch()
        # ONNX Runtime maps the weights into memory, or has copied them, by the time that the folder goes.
        with contextlib.ExitStack() as stack:

            @functools.cache
            def folder() -> Path:
                made = tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True)
                return Path(stack.enter_context(made))

            before = _version(request.source)
            # The kernels compile while ONNX Runtime loads the weights, and hardly ever fail.
            self._start(request, loadable := loading.prepare(request, route, folder, {}))
            if failed := loadable.failed_regions():
                self._start(request, loadable := loading.prepare(request, route, folder, failed))
            if loadable.model is not request.source and _version(request.source) != before:
                raise FileError(f"{request.source!r} changed while it was loaded. Load it again.")
            if slot:
                slot.write(loadable)
        return loadable

    def _start(self, request: Request, loadable: Loadable) -> None:
        from ort_ops.cuda.preparation import Prepared
        from ort_ops.runtime.session_plans import SessionPlans

        self._plans = SessionPlans(loadable.plans or Prepared(), self._specialises, self._cuda_graphs)
        kwargs = {**request.kwargs, "enable_fallback": 0} if loadable.tied else request.kwargs
        try:
            with self._plans.offered():
                super().__init__(loadable.model, loadable.options, request.providers or None, **kwargs)
        except stock_ort.ERRORS as error:
            if loadable.plans:
                loadable.plans.wait()  # If the compiler is at fault, this raises its own error.
            if loadable.refusal:
                raise loadable.refusal from error
            if loadable.hint:
                error.args = (f"{error} {loadable.hint}",)
            raise
        if loadable.tied and int(request.kwargs.get("enable_fallback", 1)) == 1:
            self.enable_fallback()


@contextlib.contextmanager
def _cuda_starting(request: Request) -> Iterator[None]:
    """Creating the GPU's context needs no GIL, so our imports and ONNX Runtime's libraries load meanwhile."""
    from ort_ops.cuda import driver

    def start() -> None:
        with contextlib.suppress(OrtOpsError, ValueError):  # The load meets these again, and explains them.
            driver.gpu(request.device_id)

    thread = threading.Thread(target=start)
    if request.provider_names[:1] == [stock_ort.CUDA]:
        # No thread starts once the main one has ended.
        with contextlib.suppress(RuntimeError, ImportError):
            thread.start()
            importlib.import_module("cuda.pathfinder")  # It finds NVRTC.
    try:
        yield
    finally:
        if thread.ident:
            thread.join()


def _version(source: str | bytes) -> tuple[int, ...] | None:
    """Our passes and ONNX Runtime read a file at different times, the second by the offsets that the first found."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(source) if isinstance(source, str) else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def _source(given: str | bytes) -> str | bytes:
    """The model as it can be read many times, from any working folder."""
    if isinstance(given, bytes):
        return given
    with contextlib.suppress(OSError):
        if Path(given).is_fifo():
            return Path(given).read_bytes()
    # `link/..` is the folder above the link's target. The file itself may be a link, and its data lie beside that.
    folder, name = os.path.split(given)
    return os.path.join(os.path.realpath(folder), name)
