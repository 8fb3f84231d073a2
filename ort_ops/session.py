"""`InferenceSession`: ONNX Runtime's session, on a model that is rewritten as it loads."""

import dataclasses
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from ort_ops import ops
from ort_ops.cuda import driver, warm
from ort_ops.errors import FileError, InvalidModel, NewerFormat
from ort_ops.rewrite import (
    api,
    extensions,
    external_data,
    files,
    inlining,
    lowering,
    ort_optimiser,
    pipeline,
    session_options,
)
from ort_ops.rewrite.ort_optimiser import Providers
from ort_ops.rewrite.report import Report
from ort_ops.rewrite.selection import Goal
from ort_ops.rewrite.user_nodes import InvalidUserNode
from ort_ops.runtime import cuda_libraries, native, registration
from ort_ops.runtime import extensions as extensions_route
from ort_ops.runtime.custom import definition

_CUDA = "CUDAExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_BUILT_IN_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", "ai.onnx.training", "com.microsoft", "com.ms.")


class InferenceSession(onnxruntime.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and has its methods.

    With CUDA as the first provider, ONNX Runtime optimises the model, and what is left of its data movement and
    pointwise work is fused. With any other, only the nodes that stock ONNX Runtime cannot run are taken.
    `select`, `repair` and `example_inputs` are those of `ort_ops.rewrite`, and `report` says what was done.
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
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from {type(path_or_bytes).__name__}. Give a path, or a model's bytes.")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.path.abspath(path_or_bytes)
        self._callers_options = sess_options
        self._settings = pipeline.Settings(api.goal_of(select), repair=repair, example_inputs=example_inputs)
        self._kwargs = kwargs
        self._open(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the original model again, and rewrites it for these providers."""
        self._kwargs["enable_fallback"] = self._enable_fallback
        self._open(providers, provider_options)

    def get_session_options(self) -> onnxruntime.SessionOptions:
        """A copy of the options that were given."""
        return session_options.copy(self._callers_options)

    def _open(self, given_providers: Any, given_options: Any) -> None:
        available = onnxruntime.get_available_providers()
        names, options = check_and_normalize_provider_args(given_providers, given_options, available)
        providers = list(zip(names, options, strict=True))
        if _CUDA in names:
            cuda_libraries.load()
        # ONNX Runtime maps the weights into memory, or has copied them, by the time that the folder goes.
        with tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True) as folder:
            self._load(providers, Path(folder))
        if _CUDA in names and _CUDA not in self.get_providers():
            _warn("ONNX Runtime cannot use CUDA, so the model runs on the CPU. Run `ort-ops doctor` for the cause.")
        # Libraries that wrap sessions read these.
        self._model_path = self._source if isinstance(self._source, str) else None
        self._model_bytes = self._source if isinstance(self._source, bytes) else None

    def _load(self, providers: Providers, folder: Path) -> None:
        names = [name for name, _ in providers]
        settings, obstacle = self._settings, native.why_unavailable()
        if _CUDA in names and (obstacle := obstacle or driver.why_unusable()):
            _warn(f"Nothing is fused, because our CUDA kernels cannot run: {obstacle}")
        elif _CUDA in names[1:] and settings.goal is Goal.SPEED:
            _warn(f"Nothing is fused, because {names[0]} comes before {_CUDA}.")
        if obstacle:
            settings = dataclasses.replace(settings, target="extensions")
        if settings.goal is Goal.SPEED and (obstacle or names[:1] != [_CUDA]):
            settings = dataclasses.replace(settings, goal=Goal.NEED)

        notes = []
        if settings.goal is Goal.SPEED and not self._is_ort_format():
            try:
                return self._load_after_optimiser(providers, folder)
            except _NoCuda:
                settings = dataclasses.replace(settings, goal=Goal.NEED)
            except NewerFormat:
                raise
            except Exception as error:  # ONNX Runtime's have no common base. A fault of the model shows again below.
                notes.append(
                    f"Rewritten before ONNX Runtime's optimiser, which may fuse less. After it: {str(error)!r}"
                )
        self._load_directly(settings, providers, folder)
        self.report.notes += notes

    def _load_after_optimiser(self, providers: Providers, folder: Path) -> None:
        proto, before = self._optimise(providers, folder)
        files.check_version(proto)
        api.check_input_names(proto, self._settings.example_inputs)

        def load() -> ir.Model:
            model = files.to_ir(proto, folder / ort_optimiser.FILE_NAME)
            ort_optimiser.strip_copies(model)
            return model

        outcome = pipeline.run(load, dataclasses.replace(self._settings, repair=False, optimised=True))
        _compile_regions(outcome, providers)
        outcome.report.taken[:0] = before.taken
        rewritten = files.to_proto(outcome.model)

        options = self._own_options(folder)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if options.execution_order == onnxruntime.ExecutionOrder.DEFAULT:
            # This one follows the file, whose order keeps few tensors alive at once.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        wanted = options.optimized_model_filepath
        if wanted and not wanted.endswith(".ort"):
            # ONNX Runtime's own copy would point into the temporary folder, and lack the bodies.
            options.optimized_model_filepath = ""
            files.save(rewritten, wanted, folder / ort_optimiser.FILE_NAME)
        self._start(files.serialize(rewritten), options, providers, outcome.report, tied_to_providers=True)

    def _optimise(self, providers: Providers, folder: Path) -> tuple[onnx.ModelProto, Report]:
        """ONNX Runtime's optimised model, and what had to be taken before it would load."""

        def attempt(model: str | bytes, data_folder: Path | None) -> onnx.ModelProto:
            proto, used = ort_optimiser.optimise(
                model, self._own_options(data_folder), providers, folder, **self._kwargs
            )
            if _CUDA not in used:
                raise _NoCuda
            return proto

        if not self._settings.repair:
            try:
                # Most models load, and their weights then never pass through Python.
                return attempt(self._source, None), Report("native", "profitable")
            except _NoCuda:
                raise
            except Exception:  # As in `_load`.
                pass
        settings = dataclasses.replace(self._settings, goal=Goal.NEED)
        proto, report, _ = self._rewrite_source(settings, providers, keep_fused=True)
        data_folder = self._real_data_folder(proto)
        return attempt(files.serialize(proto), data_folder), report

    def _load_directly(self, settings: pipeline.Settings, providers: Providers, folder: Path) -> None:
        """Rewrites the model as `ort_ops.rewrite` does, and leaves the optimiser to the session itself."""
        on_cuda = bool(providers) and providers[0][0] == _CUDA and settings.goal is not Goal.NEED
        try:
            if self._is_ort_format():
                raise InvalidModel("The model is in ORT format. Give the .onnx file.")
            proto, report, changed = self._rewrite_source(settings, providers, keep_fused=on_cuda)
        except (NewerFormat, InvalidUserNode):
            raise
        except (InvalidModel, FileError) as refusal:
            try:
                self._start(self._source, self._callers_options, providers, Report(settings.target, "profitable"))
            except Exception as error:  # As in `_load`.
                raise refusal from error
            self.report.notes.append(f"Not rewritten: {refusal}")
            if on_cuda:
                _warn(f"The model runs without a rewrite. {refusal}")
            return

        source = None if isinstance(self._source, bytes) else Path(self._source)
        given = self._callers_options
        if _has_foreign_nodes(proto) or (given is not None and given.has_providers()):
            # What was registered on the caller's options cannot be copied, so ours must join it there.
            options = given or onnxruntime.SessionOptions()
            registration.register(options, extensions_route.current_device())
            if changed and source is not None:
                model: str | bytes = str(files.save(proto, folder / "rewritten.onnx", source)[0])
            else:
                model = files.serialize(proto) if changed else self._source
        elif changed:
            options = self._own_options(self._real_data_folder(proto))
            if extensions_route.DOMAIN in files.our_domains(proto):
                extensions_route.register(options, extensions_route.current_device())
            model = files.serialize(proto)
        else:
            options, model = given, self._source
        del proto
        self._start(model, options, providers, report)

    def _rewrite_source(
        self, settings: pipeline.Settings, providers: Providers, keep_fused: bool
    ) -> tuple[onnx.ModelProto, Report, bool]:
        """The caller's model rewritten, the report, and whether the model differs from the caller's."""
        proto = files.read(self._source)
        api.check_input_names(proto, settings.example_inputs)
        was_rewritten = bool(files.our_domains(proto))

        def load() -> ir.Model:
            model = files.to_ir(proto, files.source_path(self._source))
            if was_rewritten:
                extensions.to_native(model)
                # Off the GPU, stock's kernels beat a region's NumPy twin.
                no_native_route = settings.target == "extensions"
                inlining.inline_bodies(model, lambda n: no_native_route or (n.op_type == "Fused" and not keep_fused))
            return model

        outcome = pipeline.run(load, settings)
        _compile_regions(outcome, providers)
        changed = was_rewritten or outcome.report.changed
        return files.to_proto(outcome.model) if changed else proto, outcome.report, changed

    def _real_data_folder(self, proto: onnx.ModelProto) -> Path | None:
        return None if isinstance(self._source, bytes) else external_data.point_at_real_files(proto, Path(self._source))

    def _own_options(self, data_folder: Path | None) -> onnxruntime.SessionOptions:
        options = session_options.copy(self._callers_options)
        if native.why_unavailable() is None:
            native.register(options)
        if data_folder is not None:
            options.add_session_config_entry(_DATA_FOLDER, str(data_folder))
        return options

    def _is_ort_format(self) -> bool:
        if session_options.entry(self._callers_options, "session.load_model_format") == "ORT":
            return True
        return self._source[4:8] == b"ORTM" if isinstance(self._source, bytes) else self._source.endswith(".ort")

    def _start(
        self,
        model: str | bytes,
        options: onnxruntime.SessionOptions | None,
        providers: Providers,
        report: Report,
        tied_to_providers: bool = False,
    ) -> None:
        # A graph that was optimised for CUDA must not be retried on the CPU.
        kwargs = {**self._kwargs, "enable_fallback": 0} if tied_to_providers else self._kwargs
        try:
            super().__init__(model, options, providers or None, **kwargs)
        except Exception as error:  # As in `_load`.
            if hint := next((note for note in report.notes if lowering.REPAIR_HINT in note), None):
                error.args = (f"{error} {hint}",)
            raise
        if tied_to_providers and int(self._kwargs.get("enable_fallback", 1)):
            self.enable_fallback()
        self.report = report


class _NoCuda(Exception):
    """ONNX Runtime fell back to the CPU."""


def _compile_regions(outcome: pipeline.Outcome, providers: Providers) -> None:
    """Compiles the regions' kernels ahead of the first run, and puts back the nodes of any that fails."""
    if not outcome.regions:
        return
    device_id = int(dict(providers)[_CUDA].get("device_id", 0))
    errors = warm.precompile([region.precompile for region in outcome.regions], device_id)
    failed = {region.name: error for region, error in zip(outcome.regions, errors, strict=True) if error}
    for name, error in failed.items():
        _warn(f"Region {name!r} runs as its original nodes, because its kernel did not compile: {error}")
        outcome.report.undo_region(name, "its region's kernel did not compile")
    if failed:
        inlining.inline_bodies(outcome.model, lambda node: node.op_type == "Fused" and node.name in failed)


def _has_foreign_nodes(proto: onnx.ModelProto) -> bool:
    """Whether a node needs a custom-op library other than ours."""
    known = {"", "ai.onnx", ops.DOMAIN, *definition.domains()}
    functions = {(function.domain, function.name) for function in proto.functions}
    return any(
        isinstance(node, onnx.NodeProto)
        and node.domain not in known
        and not node.domain.startswith(_BUILT_IN_DOMAINS)
        and (node.domain, node.op_type) not in functions
        for node in external_data.graphs_and_nodes(proto, files.MAX_NESTING)
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
