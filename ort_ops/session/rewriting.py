"""Rewrites a session's model: as a file would be, or after ONNX Runtime's optimiser."""

import contextlib
import dataclasses
import mmap
import os
from collections.abc import Callable, Iterator, Set
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops import ops
from ort_ops.cuda import preparation
from ort_ops.custom import definition
from ort_ops.errors import FileError, InvalidModel, NewerFormat, OrtOpsError
from ort_ops.extensions import python_ops as extensions_route
from ort_ops.graph import inlining
from ort_ops.graph.bodies import DOMAINS
from ort_ops.passes import extensions, migration, pipeline
from ort_ops.passes.descriptions import described_nodes
from ort_ops.passes.report import Report
from ort_ops.passes.simplification.copies import strip_copies
from ort_ops.passes.single_nodes import lowering
from ort_ops.passes.standard_form import write_out_in_standard_nodes
from ort_ops.passes.state import Goal
from ort_ops.passes.users.user_nodes import InvalidUserNode
from ort_ops.rewrite import api
from ort_ops.runtime import native
from ort_ops.session import ort_optimiser, ort_options
from ort_ops.session.ort_optimiser import Optimised
from ort_ops.session.request import Loadable, Request, Route
from ort_ops.storage import damage, external_data, files, protos

_BUILT_IN_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", "ai.onnx.training", "com.microsoft", "com.ms.")


class Refused(Exception):
    """The model is damaged, or past one of the rewriter's limits. ONNX Runtime may still take it."""

    def __init__(self, error: OrtOpsError) -> None:
        self.error = error


@dataclasses.dataclass
class _Rewritten:
    proto: onnx.ModelProto
    report: Report
    changed: bool
    plans: preparation.Prepared
    portable: Callable[[], onnx.ModelProto]
    """Makes the form that a file must have."""


class Rewriter:
    def __init__(self, request: Request, route: Route, folder: Callable[[], Path]) -> None:
        self.request, self.route, self.folder = request, route, folder
        goal = api.goal_of(request.select)
        self.settings = pipeline.Settings(
            Goal.NEED if route.target == "standard" or (goal is Goal.SPEED and not route.on_cuda) else goal,
            "extensions" if route.target == "extensions" else "native",
            request.repair,
            request.example_inputs,
            captured=any(given.get("enable_cuda_graph") in ("1", "True", "true") for _, given in request.providers),
        )

    def as_it_is(self, refusal: OrtOpsError) -> Loadable:
        report = Report(self.settings.target, "profitable", notes=[f"Not rewritten: {refusal}"])
        warnings = [f"The model runs without a rewrite. {refusal}"] if self.route.on_cuda else []
        return Loadable(self.request.source, self.request.options, report, warnings=warnings, refusal=refusal)

    def in_ort_format(self) -> Loadable:
        """Such a model cannot be rewritten. One that our session saved has our nodes, and no bodies for them."""
        loadable = self.as_it_is(InvalidModel("The model is in ORT format. Give the .onnx file."))
        loadable.refusal = None
        if not _mentions(self.request.source, {ops.DOMAIN, *definition.domains()}):
            return loadable
        if self.route.target == "standard" and self.request.providers:
            loadable.refusal = InvalidModel("These providers cannot run our nodes in ORT format. Give the .onnx file.")
        else:
            loadable.options, loadable.warnings = self._with_our_nodes(self.request.options), []
        return loadable

    def for_optimiser(self) -> tuple[bytes, Path | None, Report]:
        """The model with only those nodes taken that keep ONNX Runtime from loading it, and the folder of its data."""
        rewritten, supplied = self._rewrite_source(dataclasses.replace(self.settings, goal=Goal.NEED))
        with _refusing():
            data_folder = self._data_folder(rewritten.proto, supplied)
            return files.serialize(rewritten.proto), data_folder, rewritten.report

    def after_optimiser(self, optimised: Optimised, before: Report | None) -> Loadable:
        with _refusing():
            proto = files.read(optimised.path.read_bytes())
            origin = Path(os.fsdecode(self.request.source)) if optimised.in_place else optimised.path
            if optimised.in_place:
                external_data.check_and_load_small(proto, origin)
        # Without a copy to lose, stock captures the model too.
        captured = self.settings.captured and any(node.op_type.startswith("Memcpy") for node in proto.graph.node)
        settings = dataclasses.replace(self.settings, repair=False, optimised=True, captured=captured)
        rewritten = self._rewrite(proto, origin, settings, set(), strip_copies)
        rewritten.report.taken[:0] = before.taken if before else []

        options = optimised.options
        native.register(options)
        ort_optimiser.finish_options(options)
        with _refusing():
            data_folder = self._data_folder(rewritten.proto, False) if optimised.in_place else origin.parent
            ort_options.set_entry(options, ort_options.DATA_FOLDER, data_folder)
            if options.optimized_model_filepath and not ort_options.saves_ort_format(options):
                # ONNX Runtime's own copy would point into the temporary folder, and lack the bodies.
                data_name = ort_options.entry(self.request.options, ort_optimiser.DATA_FILE_NAME)
                files.save(rewritten.portable(), options.optimized_model_filepath, optimised.path, data_name=data_name)
                options.optimized_model_filepath = ""
            loadable = _loadable(files.serialize(rewritten.proto), options, rewritten, tied=True)
        loadable.made_weights = None if optimised.in_place else origin.parent / ort_optimiser.WEIGHTS
        return loadable

    def directly(self) -> Loadable:
        """Rewrites the model as `ort_ops.rewrite` does, and leaves the optimiser to the session itself."""
        request = self.request
        rewritten, supplied = self._rewrite_source(self.settings)
        proto = rewritten.proto
        if not rewritten.changed:
            return _loadable(request.source, request.options, rewritten)
        with _refusing():
            has_library = request.options is not None and _has_foreign_nodes(proto)
            if has_library or request.providers_are_in_options or request.reads_config_from_model:
                # No copy can stand in for these options, and they must not keep an entry for our folder.
                told = supplied or ort_options.entry(request.options, ort_options.DATA_FOLDER)
                if told or isinstance(request.source, bytes):
                    return _loadable(files.serialize(proto), self._with_our_nodes(request.options), rewritten)
                path = files.save(proto, self.folder() / "rewritten.onnx", request.source)[0]
                return _loadable(str(path), self._with_our_nodes(request.options), rewritten)
            options = self._with_our_nodes(ort_options.copy(request.options))
            ort_options.set_entry(options, ort_options.DATA_FOLDER, self._data_folder(proto, supplied))
            if isinstance(request.source, str) and ort_options.entry(options, "ep.context_enable") == "1":
                # Stock puts a compiled model beside the source, and cannot tell where that is from bytes.
                wanted = ort_options.entry(options, "ep.context_file_path")
                default = f"{os.path.splitext(request.source)[0]}_ctx.onnx"
                ort_options.set_entry(options, "ep.context_file_path", wanted or default)
            return _loadable(files.serialize(proto), options, rewritten)

    def _rewrite_source(self, settings: pipeline.Settings) -> tuple[_Rewritten, bool]:
        """The flag says that the options supply external data, so that the files may be stale or missing."""
        origin = self.request.data_origin
        supplied = self.request.supplies_external_data
        with _refusing():
            proto = files.read(self.request.source, with_data=False)
            unknown = {tensor.name for tensor in proto.graph.initializer if supplied and tensor.external_data}
            if origin and not supplied:
                external_data.check_and_load_small(proto, origin)

        def runs_as_body(node: ir.Node) -> bool:
            if self.route.target != "native":
                return True
            # Off the GPU, stock's kernels beat a region's NumPy twin.
            return not self.route.on_cuda and migration.is_region(node)

        def undo_routes(model: ir.Model) -> None:
            extensions.to_native(model)
            inlining.inline_bodies(model, runs_as_body)

        edit = undo_routes if files.our_domains(proto) else None
        return self._rewrite(proto, origin, settings, unknown, edit), supplied

    def _rewrite(
        self,
        proto: onnx.ModelProto,
        origin: Path | None,
        settings: pipeline.Settings,
        unknown: Set[str],
        edit: Callable[[ir.Model], None] | None,
    ) -> _Rewritten:
        """`unknown` names initializers whose values the model may not tell. `edit` comes before the passes."""
        api.check_input_names(proto, settings.example_inputs)
        put_back = _make_inputs(proto.graph, {*unknown, *self._shared_initializers(proto)})

        def load() -> ir.Model:
            model = files.to_ir(proto, origin)
            if edit:
                edit(model)
            return model

        with _refusing(), damage.refusing(proto):
            outcome = pipeline.run(load, settings)
        plans = self._prepare_plans(outcome)
        changed = bool(edit) or outcome.report.changed

        def stored(portable: bool = True) -> onnx.ModelProto:
            return put_back(files.to_proto(outcome.model, portable=portable) if changed else proto)

        with _refusing(), damage.refusing(proto):
            if self.route.target == "standard" and changed:
                write_out_in_standard_nodes(outcome.model)
                outcome.report.notes.append("Our nodes run as standard ONNX, for these providers.")
            return _Rewritten(stored(not settings.optimised), outcome.report, changed, plans, stored)

    def _shared_initializers(self, proto: onnx.ModelProto) -> set[str]:
        """ONNX Runtime puts the values of `add_initializer` in place last, by name."""
        if self.request.options is None:
            return set()
        names, others = {tensor.name for tensor in proto.graph.initializer}, set()
        for holder in protos.graphs_and_nodes(proto):
            if isinstance(holder, onnx.GraphProto):
                others |= {tensor.values.name for tensor in holder.sparse_initializer}
                others |= {tensor.name for tensor in holder.initializer if holder is not proto.graph}
            elif holder.op_type == "Constant":
                others.update(holder.output)
        shared = ort_options.shared_initializers(self.request.options, names | others)
        if stranded := sorted(shared & others):
            message = f"add_initializer gives {stranded[0]!r}, which is not a dense initializer of the main graph."
            raise Refused(InvalidModel(f"{message} Move it there."))
        return shared

    def _prepare_plans(self, outcome: pipeline.State) -> preparation.Prepared:
        """Gives each of our nodes its general plans, and puts back the nodes of a region that does not compile."""
        awaits_optimiser = outcome.settings.goal is Goal.NEED and not outcome.settings.optimised
        if not self.route.on_cuda or awaits_optimiser:
            return preparation.Prepared()
        nodes = [preparation.Node(*each) for each in described_nodes(outcome.model, outcome.facts)]
        plans = preparation.prepare(nodes, self.request.device_id)
        # Any other node says so when it runs.
        regions = {region.name for region in outcome.report.regions}
        plans.failures = {name: error for name, error in plans.failures.items() if name in regions}
        failed = plans.failures
        for name in failed:
            outcome.report.undo_region(name, "its region's kernel did not compile")
        if failed:
            inlining.inline_bodies(outcome.model, lambda node: node.op_type == "Fused" and node.name in failed)
        return plans

    def _data_folder(self, proto: onnx.ModelProto, supplied: bool) -> Path | None:
        """Where ONNX Runtime finds the external data of `proto`, whose locations are edited to suit."""
        origin = self.request.data_origin
        if ort_options.entry(self.request.options, ort_options.DATA_FOLDER) or origin is None:
            return None
        return origin.parent if supplied else external_data.point_at_real_files(proto, origin)

    def _with_our_nodes(self, options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
        options = options or onnxruntime.SessionOptions()
        if self.route.target == "extensions":
            extensions_route.register(options, extensions_route.current_device())
        if native.why_unavailable() is None:
            native.register(options)
        return options


def has_lost_nodes(optimised: Optimised, source: str | bytes) -> bool:
    """The optimiser drops the bodies that version 1 is migrated from, and inlines those of the extensions form."""
    proto = onnx.ModelProto.FromString(optimised.path.read_bytes())
    # The optimiser also imports every domain that any session of the process has registered.
    imported = {extensions_route.DOMAIN} & {opset.domain for opset in proto.opset_import}
    return migration.is_due(proto) or _mentions(source, imported)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (NewerFormat, InvalidUserNode, inlining.TooManyNodes):
        raise  # ONNX Runtime would run these wrongly, or until the memory ran out.
    except (InvalidModel, FileError) as error:
        raise Refused(error) from None


def _loadable(
    model: str | bytes, options: onnxruntime.SessionOptions | None, rewritten: _Rewritten, tied: bool = False
) -> Loadable:
    hint = next((note for note in rewritten.report.notes if lowering.REPAIR_HINT in note), None)
    warnings = [
        f"Region {name!r} runs as its original nodes, because its kernel did not compile: {error}"
        for name, error in rewritten.plans.failures.items()
    ]
    return Loadable(model, options, rewritten.report, rewritten.plans, tied, warnings, hint=hint)


def _make_inputs(graph: onnx.GraphProto, names: Set[str]) -> Callable[[onnx.ModelProto], onnx.ModelProto]:
    """Turns those initializers into inputs, which no pass reads, renames or drops. Returns the way back."""
    places = [place for place, tensor in enumerate(graph.initializer) if tensor.name in names]
    tensors = [graph.initializer.pop(place) for place in reversed(places)]
    count, inputs = len(graph.input), {value.name for value in graph.input}
    for tensor in tensors:
        if tensor.name not in inputs:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))

    def put_back(rewritten: onnx.ModelProto) -> onnx.ModelProto:
        del rewritten.graph.input[count:]
        rewritten.graph.initializer.extend(tensors)
        return rewritten

    return put_back


def _has_foreign_nodes(proto: onnx.ModelProto) -> bool:
    """Whether a node may need a custom-op library other than ours."""
    known = {*DOMAINS, *definition.domains()}
    functions = {(function.domain, function.name) for function in proto.functions}
    return any(
        not (node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type))
        and node.domain not in known
        and not node.domain.startswith(_BUILT_IN_DOMAINS)
        and (node.domain, node.op_type) not in functions
        for node in protos.nodes(proto)
    )


def _mentions(source: str | bytes, words: Set[str]) -> bool:
    if isinstance(source, bytes):
        return any(word.encode() in source for word in words)
    # ONNX Runtime names the fault of a file that is missing or empty.
    with contextlib.suppress(OSError, ValueError), open(source, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return any(content.find(word.encode()) >= 0 for word in words)
    return False
