"""Prepares the model and the options that an `InferenceSession` starts on, for its providers."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops import ops, registration
from ort_ops.cuda import driver, preparation
from ort_ops.custom import definition
from ort_ops.errors import FileError, InvalidModel, NewerFormat
from ort_ops.extensions import python_ops as extensions_route
from ort_ops.graph import external_data, files, inlining
from ort_ops.passes import extensions, lowering, migration, pipeline
from ort_ops.passes.report import Report
from ort_ops.passes.selection import Goal
from ort_ops.passes.user_nodes import InvalidUserNode
from ort_ops.rewrite import api
from ort_ops.runtime import native
from ort_ops.session import ort_optimiser, session_options
from ort_ops.session.ort_optimiser import Providers

CUDA = "CUDAExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_BUILT_IN_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", "ai.onnx.training", "com.microsoft", "com.ms.")


@dataclasses.dataclass(frozen=True)
class Loader:
    source: str | bytes
    options: onnxruntime.SessionOptions | None
    """The caller's."""
    providers: Providers
    kwargs: dict[str, Any]
    settings: pipeline.Settings
    folder: Callable[[], Path]
    """For temporary files, and made when first needed: a container may have none. It lasts until the session starts."""
    start: Callable[[str | bytes, onnxruntime.SessionOptions | None, bool], None]
    """Starts the session on a model and options. The flag says that the model suits these providers alone."""
    prepared: preparation.Prepared
    """Receives the nodes' plans, which the session takes as it starts."""

    def load(self) -> Report:
        """Starts the session in the best way that works, and warns of each step down."""
        names = [name for name, _ in self.providers]
        settings, obstacle = self.settings, native.why_unavailable()
        if CUDA in names and (obstacle := obstacle or driver.why_unusable()):
            _warn(f"Nothing is fused, because our CUDA kernels cannot run: {obstacle}")
        elif CUDA in names[1:] and settings.goal is Goal.SPEED:
            _warn(f"Nothing is fused, because {names[0]} comes before {CUDA}.")
        if obstacle:
            settings = dataclasses.replace(settings, target="extensions")
        if settings.goal is Goal.SPEED and (obstacle or names[:1] != [CUDA]):
            settings = dataclasses.replace(settings, goal=Goal.NEED)

        failure = None
        if settings.goal is Goal.SPEED and not self._is_ort_format():
            try:
                return self._load_after_optimiser()
            except _NoCuda:
                settings = dataclasses.replace(settings, goal=Goal.NEED)
            except NewerFormat:
                raise
            except Exception as error:  # ONNX Runtime's have no common base. A fault of the model shows again below.
                failure = f"Rewritten before ONNX Runtime's optimiser, which may fuse less. After it: {str(error)!r}"
        report = self._load_directly(settings)
        if failure:
            report.notes.append(failure)
            _warn(failure)
        return report

    def _load_after_optimiser(self) -> Report:
        proto, before = self._optimise()
        files.check_version(proto)
        api.check_input_names(proto, self.settings.example_inputs)

        def load() -> ir.Model:
            model = files.to_ir(proto, self.folder() / ort_optimiser.FILE_NAME)
            ort_optimiser.strip_copies(model)
            return model

        outcome = pipeline.run(load, dataclasses.replace(self.settings, repair=False, optimised=True))
        _compile_regions(outcome, self.providers, self.prepared)
        outcome.report.taken[:0] = before.taken
        rewritten = files.to_proto(outcome.model, portable=False)

        options = self._own_options(self.folder())
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if options.execution_order == onnxruntime.ExecutionOrder.DEFAULT:
            # This one follows the file, whose order keeps few tensors alive at once.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        wanted = options.optimized_model_filepath
        if wanted and not wanted.endswith(".ort"):
            # ONNX Runtime's own copy would point into the temporary folder, and lack the bodies.
            options.optimized_model_filepath = ""
            files.save(files.to_proto(outcome.model), wanted, self.folder() / ort_optimiser.FILE_NAME)
        return self._start(files.serialize(rewritten), options, outcome.report, tied=True)

    def _optimise(self) -> tuple[onnx.ModelProto, Report]:
        """ONNX Runtime's optimised model, and what had to be taken before it would load."""

        def attempt(model: str | bytes, data_folder: Path | None) -> onnx.ModelProto:
            proto, used = ort_optimiser.optimise(
                model, self._own_options(data_folder), self.providers, self.folder(), **self.kwargs
            )
            if CUDA not in used:
                raise _NoCuda
            return proto

        if not self.settings.repair:
            try:
                # Most models load, and their weights then never pass through Python.
                proto = attempt(self.source, None)
                # Nodes in the extensions form have become their bodies, even those of a user's operator.
                if not any(opset.domain == extensions_route.DOMAIN for opset in proto.opset_import):
                    return proto, Report("native", "profitable")
            except _NoCuda:
                raise
            except Exception:  # As in `load`.
                pass
        settings = dataclasses.replace(self.settings, goal=Goal.NEED)
        proto, report, _ = self._rewrite_source(settings, keep_fused=True)
        data_folder = self._real_data_folder(proto)
        return attempt(files.serialize(proto), data_folder), report

    def _load_directly(self, settings: pipeline.Settings) -> Report:
        """Rewrites the model as `ort_ops.rewrite` does, and leaves the optimiser to the session itself."""
        on_cuda = bool(self.providers) and self.providers[0][0] == CUDA and settings.goal is not Goal.NEED
        try:
            if self._is_ort_format():
                raise InvalidModel("The model is in ORT format. Give the .onnx file.")
            proto, report, changed = self._rewrite_source(settings, keep_fused=on_cuda)
        except (NewerFormat, InvalidUserNode, inlining.TooManyNodes):
            raise
        except (InvalidModel, FileError) as refusal:
            try:
                report = self._start(self.source, self.options, Report(settings.target, "profitable"))
            except Exception as error:  # As in `load`.
                raise refusal from error
            report.notes.append(f"Not rewritten: {refusal}")
            if on_cuda:
                _warn(f"The model runs without a rewrite. {refusal}")
            return report

        source = None if isinstance(self.source, bytes) else Path(self.source)
        given = self.options
        if _has_foreign_nodes(proto) or (given is not None and given.has_providers()):
            # What was registered on the caller's options cannot be copied, so ours must join it there.
            options = given or onnxruntime.SessionOptions()
            registration.register(options, extensions_route.current_device())
            if changed and source is not None:
                model: str | bytes = str(files.save(proto, self.folder() / "rewritten.onnx", source)[0])
            else:
                model = files.serialize(proto) if changed else self.source
        elif changed:
            options = self._own_options(self._real_data_folder(proto))
            if extensions_route.DOMAIN in files.our_domains(proto):
                extensions_route.register(options, extensions_route.current_device())
            model = files.serialize(proto)
        else:
            options, model = given, self.source
        del proto
        return self._start(model, options, report)

    def _rewrite_source(self, settings: pipeline.Settings, keep_fused: bool) -> tuple[onnx.ModelProto, Report, bool]:
        """The caller's model rewritten, the report, and whether the model differs from the caller's."""
        proto = files.read(self.source)
        api.check_input_names(proto, settings.example_inputs)
        was_rewritten = bool(files.our_domains(proto))

        def runs_as_body(node: ir.Node) -> bool:
            if settings.target == "extensions":
                return True
            # Off the GPU, stock's kernels beat a region's NumPy twin.
            return not keep_fused and migration.is_region(node)

        def load() -> ir.Model:
            model = files.to_ir(proto, files.source_path(self.source))
            if was_rewritten:
                extensions.to_native(model)
                inlining.inline_bodies(model, runs_as_body)
            return model

        outcome = pipeline.run(load, settings)
        _compile_regions(outcome, self.providers, self.prepared)
        changed = was_rewritten or outcome.report.changed
        return files.to_proto(outcome.model) if changed else proto, outcome.report, changed

    def _real_data_folder(self, proto: onnx.ModelProto) -> Path | None:
        return None if isinstance(self.source, bytes) else external_data.point_at_real_files(proto, Path(self.source))

    def _own_options(self, data_folder: Path | None) -> onnxruntime.SessionOptions:
        options = session_options.copy(self.options)
        if native.why_unavailable() is None:
            native.register(options)
        if data_folder is not None:
            options.add_session_config_entry(_DATA_FOLDER, str(data_folder))
        return options

    def _is_ort_format(self) -> bool:
        if session_options.entry(self.options, "session.load_model_format") == "ORT":
            return True
        return self.source[4:8] == b"ORTM" if isinstance(self.source, bytes) else self.source.endswith(".ort")

    def _start(
        self, model: str | bytes, options: onnxruntime.SessionOptions | None, report: Report, tied: bool = False
    ) -> Report:
        try:
            self.start(model, options, tied)
        except Exception as error:  # As in `load`.
            if hint := next((note for note in report.notes if lowering.REPAIR_HINT in note), None):
                error.args = (f"{error} {hint}",)
            raise
        return report


class _NoCuda(Exception):
    """ONNX Runtime fell back to the CPU."""


def _compile_regions(outcome: pipeline.Outcome, providers: Providers, prepared: preparation.Prepared) -> None:
    """Compiles the regions' kernels ahead of the first run, and puts back the nodes of any that fails."""
    if not outcome.regions:
        return
    device_id = int(dict(providers)[CUDA].get("device_id", 0))
    made = preparation.prepare([preparation.Node(each.name, *each.precompile) for each in outcome.regions], device_id)
    prepared.plans.update(made.plans)
    failed = made.failures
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
