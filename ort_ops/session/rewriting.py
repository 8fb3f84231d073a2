"""Rewrites a session's model. ONNX Runtime's optimiser then sees what is left."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops import ops, shapes, stock_ort
from ort_ops.cuda import driver, preparation
from ort_ops.custom import definition
from ort_ops.errors import CompileError, FileError, InvalidModel, NewerFormat, OrtOpsError
from ort_ops.extensions import python_ops as extensions_route
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import DOMAINS
from ort_ops.passes import constants, engines, extensions, migration, pipeline
from ort_ops.passes.descriptions import described_nodes
from ort_ops.passes.report import Report
from ort_ops.passes.single_nodes import lowering
from ort_ops.passes.standard_form import write_out_in_standard_nodes
from ort_ops.passes.state import Goal, State, Target
from ort_ops.passes.users.user_nodes import InvalidUserNode
from ort_ops.passes.wishes import Wishes
from ort_ops.rewrite import api
from ort_ops.runtime import native
from ort_ops.session import ort_options, weights
from ort_ops.session.request import Loadable, Request, Route
from ort_ops.session.supplied import SuppliedWeights
from ort_ops.storage import damage, external_data, files, protos, raw_proto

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
    transient: Set[int]
    """See `weights.Graph`."""


class Rewriter:
    def __init__(
        self, request: Request, route: Route, folder: Callable[[], Path], failed: Mapping[str, CompileError]
    ) -> None:
        self.request, self.route, self.folder, self.failed = request, route, folder, failed
        goal = api.goal_of(request.select)
        self.settings = pipeline.Settings(
            Goal.NEED if route.target == "standard" or (goal is Goal.SPEED and not route.on_cuda) else goal,
            "extensions" if route.target == "extensions" else "native",
            request.repair,
            request.example_inputs,
            captured=any(given.get("enable_cuda_graph") in ("1", "True", "true") for _, given in request.providers),
            wishes=request.wishes,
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

    def rewritten(self) -> Loadable:
        request, settings = self.request, self.settings
        if self.route.on_cuda and settings.goal is Goal.SPEED and not self._is_saved_by_ort():
            architecture = driver.gpu(request.device_id).card.architecture
            target = Target(architecture, request.is_on("use_tf32", default=True), request.specialises)
            settings = dataclasses.replace(settings, engine=target)
        rewritten = self._rewrite(settings, self._prepare_plans)
        if not rewritten.changed:
            return _loadable(request.source, request.options, rewritten)
        with _refusing():
            graph = weights.Graph(files.serialize(rewritten.proto), rewritten.transient)
            if self._needs_callers_options(rewritten.proto):
                options = self._with_our_nodes(request.options)
                return _loadable(self._whole(rewritten.proto, graph), options, rewritten, bool(settings.engine))
            options = self._with_our_nodes(ort_options.copy(request.options))
            if settings.engine:
                ort_options.follow_the_graphs_order(options)
                if options.optimized_model_filepath:
                    self._save(options.optimized_model_filepath)
                    options.optimized_model_filepath = ""
            if isinstance(request.source, str) and ort_options.entry(options, "ep.context_enable") == "1":
                # Stock puts a compiled model beside the source, and cannot tell where that is from bytes.
                wanted = ort_options.entry(options, "ep.context_file_path")
                default = f"{os.path.splitext(request.source)[0]}_ctx.onnx"
                ort_options.set_entry(options, "ep.context_file_path", wanted or default)
            loadable = _loadable(weights.attach(request, graph, options), options, rewritten, bool(settings.engine))
        loadable.graph = graph
        return loadable

    def _is_saved_by_ort(self) -> bool:
        """Whether the options ask for a file that only ONNX Runtime can write. No file may hold an engine."""
        request, options = self.request, self.request.options
        if options is None or not options.optimized_model_filepath:
            return False
        splits_bytes = isinstance(request.source, bytes) and ort_options.entry(options, ort_options.DATA_FILE_NAME)
        if ort_options.saves_ort_format(options) or request.supplies_external_data or splits_bytes:
            return True
        with _refusing():
            return self._needs_callers_options(files.read(request.source, with_data=False, with_weights=False))

    def _save(self, path: str) -> None:
        """Writes the model as `ort_ops.rewrite` would."""
        request = self.request
        proto = self._rewrite(self.settings, lambda outcome: preparation.Prepared()).proto
        if request.data_origin is None or str(request.data_origin) != request.source:
            proto = files.read(weights.attach(request, weights.Graph(files.serialize(proto)), None))
        data_name = ort_options.entry(request.options, ort_options.DATA_FILE_NAME) or f"{os.path.basename(path)}.data"
        files.save(proto, path, request.data_origin, data_name=data_name)

    def _needs_callers_options(self, proto: onnx.ModelProto) -> bool:
        """No copy can stand in for such options, and they must not keep an entry for our folder."""
        request = self.request
        has_library = request.options is not None and _has_foreign_nodes(proto)
        return has_library or request.providers_are_in_options or request.reads_config_from_model

    def _whole(self, proto: onnx.ModelProto, graph: weights.Graph) -> str | bytes:
        """The model in a form that finds its weights with the caller's options."""
        request = self.request
        is_told = request.supplies_external_data or ort_options.entry(request.options, ort_options.DATA_FOLDER)
        if (
            is_told
            or isinstance(request.source, bytes)
            or not any(map(_is_beside, external_data.external_tensors(proto)))
        ):
            return weights.attach(request, graph, None)
        return str(files.save(proto, self.folder() / "rewritten.onnx", request.source)[0])

    def _rewrite(self, settings: pipeline.Settings, prepare: Callable[[State], preparation.Prepared]) -> _Rewritten:
        origin, supplied = self.request.data_origin, self.request.supplies_external_data
        with _refusing():
            proto = files.read(self.request.source, with_data=False, with_weights=False)
            # If the options supply external data, the files may be stale or missing.
            unknown = {each.name for each in proto.graph.initializer if supplied and _is_beside(each)}
            if origin and not supplied:
                external_data.check_and_load_small(proto, origin)
        api.check_input_names(proto, settings.example_inputs)
        if settings.engine:
            settings = _with_overridden_sizes(settings, proto.graph, self.request.options)
        with _refusing():
            supplied_weights = SuppliedWeights(proto, self.request.options, unknown)
        was_rewritten = bool(files.our_domains(proto))

        def load() -> ir.Model:
            model = files.to_ir(proto, origin)
            if was_rewritten:
                extensions.to_native(model)
                inlining.inline_bodies(model, self._runs_as_body)
            supplied_weights.mark(model)
            return model

        with _refusing(), damage.refusing(proto):
            outcome = pipeline.run(load, settings)
        plans = prepare(outcome)
        changed = was_rewritten or outcome.report.changed or bool(plans.operators())
        transient = _transient_weights(outcome) if settings.engine else set()
        is_simplified = outcome.goal is Goal.SPEED or bool(outcome.report.sizes)
        unfoldable = supplied_weights.newly_exposed(outcome.model, is_simplified)
        with _refusing(), damage.refusing(proto):
            if self.route.target == "standard" and changed:
                write_out_in_standard_nodes(outcome.model)
                outcome.report.notes.append("Our nodes run as standard ONNX, for these providers.")
            stored = files.to_proto(outcome.model, portable=not settings.engine) if changed else proto
        return _Rewritten(supplied_weights.put_back(stored, unfoldable), outcome.report, changed, plans, transient)

    def _runs_as_body(self, node: ir.Node) -> bool:
        """Off the GPU, stock's kernels beat a region's NumPy twin."""
        return self.route.target != "native" or (not self.route.on_cuda and migration.is_region(node))

    def _prepare_plans(self, outcome: pipeline.State) -> preparation.Prepared:
        """Starts on the general plans of our nodes, and puts back the nodes of the regions that have `failed`."""
        if not self.route.on_cuda:
            return preparation.Prepared()
        described = described_nodes(outcome.model, outcome.facts)
        nodes = [preparation.Node(*each) for each in described if each[0] not in self.failed]
        plans = preparation.prepare(nodes, self.request.device_id)
        for name in self.failed:
            outcome.report.undo_region(name, "its region's kernel did not compile")
        if self.failed:
            inlining.inline_bodies(outcome.model, lambda node: node.name in self.failed)
            shapes.refresh(outcome.model, outcome.facts)
        if outcome.settings.engine:
            engines.form(outcome, apart=bool(self.request.options and self.request.options.enable_profiling))
        return plans

    def _with_our_nodes(self, options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
        options = options or onnxruntime.SessionOptions()
        if self.route.target == "extensions":
            extensions_route.register(options, extensions_route.current_device())
        if native.why_unavailable() is None:
            native.register(options)
        return options


def _is_beside(tensor: onnx.TensorProto) -> bool:
    """Whether the model itself keeps it in a data file."""
    return any(entry.key == "location" and entry.value != raw_proto.INLINE for entry in tensor.external_data)


def _with_overridden_sizes(
    settings: pipeline.Settings, graph: onnx.GraphProto, options: onnxruntime.SessionOptions | None
) -> pipeline.Settings:
    """Adds the sizes that the options fix by name, which ONNX Runtime's optimiser would apply only after our passes."""
    inputs = [value for value in graph.input if value.type.tensor_type.HasField("shape")] if options else []
    named: dict[str, set[int | str | None]] = {}
    with contextlib.suppress(*stock_ort.ERRORS):  # The session names what is wrong with the inputs.
        shapes = ort_options.overridden_inputs(options, [value.SerializeToString() for value in inputs])
        for value, shape in zip(inputs, shapes, strict=False):
            for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=False):
                named.setdefault(dim.dim_param, set()).add(size)
    sizes = {name: size for name, (size, *others) in named.items() if name and isinstance(size, int) and not others}
    wishes = Wishes.of(settings.wishes.keep, sizes | dict(settings.wishes.sizes))
    return dataclasses.replace(settings, wishes=wishes)


def _transient_weights(outcome: State) -> set[int]:
    """The offsets of the inline tensors that only go to our nodes on the GPU, perhaps by way of folding."""
    folded, nodes = constants.folded(outcome.model, outcome.facts), list(editing.all_nodes(outcome.model.graph))
    holders = [
        (value, value.const_value) for g in editing.all_graphs(outcome.model.graph) for value in g.initializers.values()
    ]
    holders += [
        (n.outputs[0], n.attributes.get_tensor("value")) for n in nodes if n.op_type == "Constant" and n.outputs
    ]
    return {
        tensor.offset or 0
        for value, tensor in holders
        if isinstance(tensor, ir.ExternalTensor) and tensor.location == raw_proto.INLINE and not value.is_graph_output()
        if all(reader.domain == ops.DOMAIN or reader in folded for reader in value.consumers())
    }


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
    return Loadable(model, options, rewritten.report, rewritten.plans, tied, hint=hint)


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
    with contextlib.suppress(OSError, ValueError):
        content = raw_proto.mapped(Path(source))
        return any(content.find(word.encode()) >= 0 for word in words)
    return False
