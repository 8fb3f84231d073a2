"""The passes of a rewrite, in order, on an onnx-ir model.

onnx-ir's ready-made passes are not among them. Those also change what a rewrite promises to keep: they drop the model's
own unread nodes, functions and opsets, and merge two equal Bernoulli nodes.
"""

import functools
from collections.abc import Callable

import onnx_ir as ir

from ort_ops import shapes
from ort_ops.custom import definition
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import ORIGIN_KEY
from ort_ops.passes import extensions, fusion, migration, stages, steering
from ort_ops.passes.fusion import softmax_names
from ort_ops.passes.report import Decision
from ort_ops.passes.simplification.cleanup import Sweeper
from ort_ops.passes.simplification.simplify import simplify
from ort_ops.passes.single_nodes import lowering, replacing
from ort_ops.passes.stages import weights
from ort_ops.passes.state import Goal, Settings, State
from ort_ops.passes.users import rules, user_nodes


def _rewrite(model: ir.Model, settings: Settings, is_first: bool = True) -> State:
    reopened = migration.reopen(model, any_version=settings.engine is not None)
    if settings.engine and model.functions:  # A session's form has one name for all the bodies of an operator.
        inlining.inline_rule_bodies(model, lambda node: not definition.find(node.domain, node.op_type))
    if is_first:
        steering.check_kept(model, settings.wishes)
    steering.fix_sizes(model.graph, settings.wishes, settings.example_inputs)
    state = State(model, settings, reopened)
    passes: list[Callable[[State], None]] = [
        _settle_goal,
        replacing.repair,  # Early, since the nodes that it mends mislead inference.
        rules.apply,
        user_nodes.describe,
        _fold_fixed_sizes,
        _name_softmax_operands,
        _fuse,
        replacing.replace_single_nodes,
        weights.mark,
        _convert_to_target,
    ]
    for each in passes:
        each(state)
    state.report.taken, state.report.declined = list(state.taken.values()), list(state.declined.values())
    return state


def _settle_goal(state: State) -> None:
    """Gives up on speed where none can be gained, or where it could freeze a feed."""
    if state.settings.captured and state.facts.host_reads_feed:
        state.goal = Goal.NEED
        state.report.notes.append("The host reads an input that a CUDA graph would freeze, so the model stays stock.")
    if state.goal is not Goal.SPEED:
        return
    is_fresh = state.settings.engine or state.reopened is not None
    if state.settings.target == "extensions":
        state.goal = Goal.NEED
        state.report.notes.append("The extensions route copies tensors to the host, so no node gains speed on it.")
    elif not is_fresh and any(ORIGIN_KEY in node.metadata_props for node in editing.all_nodes(state.model.graph)):
        state.goal = Goal.NEED
        state.report.notes.append("The model was rewritten before. Restore it first to choose its nodes anew.")


def _fold_fixed_sizes(state: State) -> None:
    """For any goal: a branch that is no longer taken may be invalid now, and ONNX Runtime would refuse it."""
    model, facts = state.model, state.facts
    state.report.sizes = dict(state.settings.wishes.sizes)
    if not state.report.sizes or state.opset < lowering.OLDEST_OPSET:
        return
    facts.believes_scalars, sweeper = False, Sweeper(model)
    shapes.refresh(model, facts)
    steering.declare_outputs(model.graph, facts)
    simplify(model, facts, state.sealed, state.bodies.names, state.kept)
    sweeper.sweep()
    facts.believes_scalars = True
    shapes.refresh(model, facts)


def _name_softmax_operands(state: State) -> None:
    softmax_names.declare(state.model, state.facts)


def _fuse(state: State) -> None:
    if state.goal is not Goal.SPEED:
        return
    model, facts = state.model, state.facts
    state.left_to_ort = (fusion.quantised_products if state.settings.engine else fusion.left_to_ort)(model, facts)
    labels = {node: editing.label(node) for node in replacing.candidates(model)}
    # An invalid node fails with a better message on its own.
    invalid = [node for node in labels if getattr(lowering.lower(state.site(node)), "invalid", None)]
    leave = {*state.left_to_ort, *state.sealed, *invalid}
    if not invalid and any(facts.rank(value) == 0 for value in model.graph.inputs):
        facts.believes_scalars = False
        shapes.refresh(model, facts)
    stages.run(stages.EXPANSIONS, state, leave)
    regions = fusion.fuse(
        model,
        facts,
        leave=leave,
        kept=state.kept,
        bodies=state.bodies,
        make_stages=functools.partial(stages.run, stages.STAGES, state, leave) if state.settings.engine else None,
    )
    state.report.regions += regions
    facts.believes_scalars = True  # What is inferred from here on only describes nodes, for plans that check it.
    homes = {name: region.name for region in state.report.regions for name in region.node_names}
    for node, name in labels.items():
        if node.graph is None:
            reason = "merged with its neighbours into a region" if name in homes else "removed as needless"
            state.taken[node] = Decision(name, node.op_type, reason, region=homes.get(name))


def _convert_to_target(state: State) -> None:
    if state.settings.target == "extensions":
        extensions.to_extensions(state.model)


@editing.collector_paused()
def run(load: Callable[[], ir.Model], settings: Settings) -> State:
    """Rewrites the model that `load` makes afresh on each call.

    Custom nodes do not load inside functions, so a function that holds one must be inlined, and the others stay.
    Only the inlined calls show the types that decide it: a model with functions is rewritten once as a trial.
    For engines they are all inlined, as ONNX Runtime would do next.
    """
    model = load()
    if not any(inlining.is_users(function) for function in model.functions.values()):
        return _rewrite(model, settings)

    kept = {node.op_identifier() for node in steering.kept_nodes(model, settings.wishes)}
    members = inlining.inline_functions(model, set(model.functions) - kept)
    trial = _rewrite(model, settings)
    if settings.engine:
        return trial
    custom = {*trial.taken, *trial.user_nodes}
    holders = {key for key, nodes in members.items() if any(node in custom for node in nodes)}

    model = load()
    inlined = inlining.inline_functions(model, inlining.with_callers(model, holders) - kept)
    outcome = _rewrite(model, settings, is_first=False)
    outcome.report.inlined_functions = [f"{domain}::{name}" for domain, name, _ in inlined]
    for key, nodes in members.items():
        if key not in inlined:
            outcome.report.declined += [trial.declined[node] for node in nodes if node in trial.declined]
    return outcome
