"""The passes of a rewrite, in order, on an onnx-ir model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import ops, shapes
from ort_ops.errors import InvalidModel, OrtOpsError
from ort_ops.graph import editing, files, inlining
from ort_ops.graph.bodies import ORIGIN_KEY, Bodies, make_node
from ort_ops.graph.standard import standard_body
from ort_ops.passes import extensions, fences, fusion, lowering, migration, rules, user_nodes
from ort_ops.passes.lowering import Declined, Lowered
from ort_ops.passes.report import Decision, FusedRegion, Report
from ort_ops.passes.selection import Goal, Verdict, judge


@dataclasses.dataclass(frozen=True)
class Settings:
    goal: Goal
    target: str = "native"
    repair: bool = False
    example_inputs: Mapping[str, np.ndarray] | None = None
    optimised: bool = False
    """ONNX Runtime's optimiser has run, and will not run again."""
    user_rules: Sequence[rules.Rule] = ()


@dataclasses.dataclass
class Outcome:
    model: ir.Model
    report: Report
    regions: list[fusion.Region]


@editing.collector_paused()
def run(load: Callable[[], ir.Model], settings: Settings) -> Outcome:
    """Rewrites the model that `load` makes afresh on each call."""
    try:
        return _run(load, settings)
    except OrtOpsError:
        raise
    except files.SIGNS_OF_DAMAGE:
        with files.refusing_damage():
            # The passes trust a standard node to fit its schema. Looking only now costs a sound model nothing.
            _refuse_invalid_node(load())
            if not settings.user_rules:
                raise
        raise  # It may come from a rule's own condition.


def _refuse_invalid_node(model: ir.Model) -> None:
    inlining.inline_functions(model, set(model.functions))
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        if not node.domain and onnx.defs.has(node.op_type, opset) and (fault := lowering.schema_fault(node, opset)):
            subject = f"{node.op_type} node {editing.label(node)!r}"
            raise InvalidModel(f"{subject} is invalid: {fault}. Check the model with onnx.checker.") from None


def _run(load: Callable[[], ir.Model], settings: Settings) -> Outcome:
    """Custom nodes do not load inside functions, so a function that holds one must be inlined, and the others stay.

    Only the inlined calls show the types that decide it: a model with functions is rewritten once as a trial.
    """
    model = load()
    if not any(inlining.is_users(function) for function in model.functions.values()):
        return _Rewrite(model, settings).run()

    members = inlining.inline_functions(model, set(model.functions))
    trial = _Rewrite(model, settings)
    trial.run()
    custom = {*trial.taken, *trial.user_nodes}
    holders = {key for key, nodes in members.items() if any(node in custom for node in nodes)}

    model = load()
    inlined = inlining.inline_functions(model, inlining.with_callers(model, holders))
    outcome = _Rewrite(model, settings).run()
    outcome.report.inlined_functions = [f"{domain}::{name}" for domain, name, _ in inlined]
    for key, nodes in members.items():
        if key not in inlined:
            outcome.report.declined += [trial.declined[node] for node in nodes if node in trial.declined]
    return outcome


class _Rewrite:
    def __init__(self, model: ir.Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.opset = model.opset_imports.get("", 0)
        self.reopened = migration.reopen(model)
        self.bodies = Bodies(model)
        self.facts = shapes.infer(model, settings.example_inputs)
        self.report = Report(settings.target, "all" if settings.goal is Goal.ALL else "profitable")
        self.taken: dict[ir.Node, Decision] = {}
        self.declined: dict[ir.Node, Decision] = {}
        self.user_nodes: list[ir.Node] = []

    def run(self) -> Outcome:
        goal = self._goal()
        if self.settings.repair:
            self._repair()
        self._take_users_operators()
        regions, left = self._fuse() if goal is Goal.SPEED else ([], {})
        again = self.reopened or ()
        plans = {node: self._plan(node, Goal.ALL if node in again else goal, left) for node in self._candidates()}
        self._describe([node for node, (_, verdict) in plans.items() if verdict.take])
        for node, (lowered, verdict) in plans.items():
            if lowered and verdict.take:
                self._replace(node, lowered, verdict.reason)
            else:
                self.declined[node] = Decision(editing.label(node), node.op_type, verdict.reason)
        if self.settings.target == "extensions":
            extensions.to_extensions(self.model)

        self.report.taken, self.report.declined = list(self.taken.values()), list(self.declined.values())
        self.report.regions = [FusedRegion(r.name, r.node_names, r.op_types, r.bytes_saved) for r in regions]
        return Outcome(self.model, self.report, regions)

    def _goal(self) -> Goal:
        if self.settings.goal is not Goal.SPEED:
            return self.settings.goal
        if self.settings.target == "extensions":
            self.report.notes.append("The extensions route copies tensors to the host, so no node gains speed on it.")
            return Goal.NEED
        is_fresh = self.settings.optimised or self.reopened is not None
        if not is_fresh and any(ORIGIN_KEY in n.metadata_props for n in self.model.graph.all_nodes()):
            self.report.notes.append("The model was rewritten before. Restore it first to choose its nodes anew.")
            return Goal.NEED
        return Goal.SPEED

    def _take_users_operators(self) -> None:
        applier = rules.Applier(self.model, self.facts, self.bodies)
        applier.apply(self.settings.user_rules)
        self.taken |= applier.taken
        self.declined |= applier.declined
        if applier.taken:
            shapes.refresh(self.model, self.facts)
        self.user_nodes = user_nodes.describe(self.model, self.facts)
        self.report.user_nodes = [editing.label(node) for node in self.user_nodes]

    def _fuse(self) -> tuple[list[fusion.Region], dict[ir.Node, str]]:
        """Returns the regions, and the nodes that are left to ONNX Runtime's own fusions."""
        optimised = self.settings.optimised
        left = {} if optimised else fusion.left_to_ort(self.model, self.facts)
        labels = {node: editing.label(node) for node in self._candidates()}
        # An invalid node fails with a better message on its own.
        invalid = [node for node in labels if getattr(lowering.lower(node, self.facts, self.opset), "invalid", None)]
        regions = fusion.fuse(self.model, self.facts, leave={*left, *invalid}, optimised=optimised, bodies=self.bodies)
        homes = {name: region.name for region in regions for name in region.node_names}
        for node, name in labels.items():
            if node.graph is None:
                reason = "merged with its neighbours into a region" if name in homes else "removed as needless"
                self.taken[node] = Decision(name, node.op_type, reason, region=homes.get(name))
        return regions, left

    def _candidates(self) -> list[ir.Node]:
        return [node for node in self.model.graph.all_nodes() if lowering.is_candidate(node)]

    def _plan(self, node: ir.Node, goal: Goal, left: Mapping[ir.Node, str]) -> tuple[Lowered | None, Verdict]:
        lowered = lowering.lower(node, self.facts, self.opset)
        if isinstance(lowered, Declined):
            if lowering.REPAIR_HINT in lowered.reason:
                self.report.notes.append(f"{node.op_type} node {editing.label(node)!r}: {lowered.reason}.")
            return None, Verdict(False, lowered.reason)
        if self.settings.target == "extensions" and fences.are_impossible(node, self.model, self.facts):
            return None, Verdict(False, "in a subgraph, the extensions route takes float8 only from opset 21")
        if lowered.invalid:
            fault = f"{lowered.invalid}, so it will fail. {lowering.REPAIR_HINT}"
            self.report.notes.append(f"{node.op_type} node {editing.label(node)!r}: {fault}.")
        return lowered, judge(node, lowered, self.facts, self.opset, goal, left)

    def _describe(self, nodes: list[ir.Node]) -> None:
        """Writes down the types and shapes of the nodes' outputs: inference stops at a custom node."""
        for node in nodes:
            transpose = lowering.transpose_after(node, self.facts)
            for value in (transpose or node).outputs:
                if value.type is None and (dtype := self.facts.dtype(value)):
                    value.type = ir.TensorType(dtype)
                value.shape = self.facts.shape(value) if value.shape is None else self.facts.declaration(value)

    def _replace(self, node: ir.Node, lowered: Lowered, reason: str) -> None:
        self.taken[node] = Decision(editing.label(node), node.op_type, reason)
        old, op = [node], lowered.op
        if transpose := lowering.transpose_after(node, self.facts):
            old, op = [node, transpose], ops.build("WhereIndex", {}, 1)
        # The values in `lowered.inputs` may have been replaced since.
        self.bodies.replace(old, op, node.inputs[: len(lowered.inputs)], old[-1].outputs)

    def _repair(self) -> None:
        """Mends what paddle2onnx gets wrong, first, because inference is misled by those nodes."""
        plans = [(node, lowering.lower(node, self.facts, self.opset, repair=True)) for node in self._candidates()]
        for node, lowered in plans:
            if isinstance(lowered, Lowered) and lowered.repaired:
                self.taken[node] = Decision(editing.label(node), node.op_type, lowered.repaired, repaired=True)
                self._replace_invalid(node, lowered)
        if self.taken:
            self.facts = shapes.infer(self.model, self.settings.example_inputs)

    def _replace_invalid(self, node: ir.Node, lowered: Lowered) -> None:
        inputs = node.inputs[: len(lowered.inputs)]
        new = make_node(lowered.op, inputs, len(node.outputs), node.name or self.bodies.names.node(editing.label(node)))
        new.doc_string = node.doc_string
        new.metadata_props.update(node.metadata_props)
        for value in new.outputs:
            value.type = ir.TensorType(lowered.output_dtype)
        stand_ins = [ir.Value(type=ir.TensorType(lowered.output_dtype)), *(ir.Value() for _ in inputs[1:])]
        body, results = standard_body(lowered.op, stand_ins, self.opset)
        self.bodies.attach(new, body, stand_ins, results)
        editing.splice([node], [new], node.outputs, new.outputs)
