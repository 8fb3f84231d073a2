"""`rewrite` and `restore`: from a path or a ModelProto to a new ModelProto."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from ort_ops.errors import InvalidInput, InvalidModel
from ort_ops.extensions import python_ops
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import DOMAINS
from ort_ops.passes import extensions, migration, pipeline
from ort_ops.passes.report import Report
from ort_ops.passes.state import Goal
from ort_ops.passes.users.rules import Rule
from ort_ops.passes.wishes import Wishes
from ort_ops.storage import damage, files

_GOALS = {"profitable": Goal.SPEED, "all": Goal.ALL}
_TARGETS = ("native", "extensions")


@dataclasses.dataclass(frozen=True)
class RewriteResult:
    model: onnx.ModelProto = dataclasses.field(repr=False)
    """External weights stay on disk: their locations are relative to the folder of `source`."""
    report: Report
    source: Path | None = None

    def save(self, path: files.PathLike, progress: Callable[[int, int], None] | None = None) -> list[Path]:
        """Writes the model atomically, with a copy of its external data if it needs one. Returns the files written."""
        return files.save(self.model, path, self.source, progress)


def rewrite(
    model: files.ModelLike,
    target: str = "native",
    select: str = "profitable",
    repair: bool = False,
    example_inputs: Mapping[str, np.ndarray] | None = None,
    rules: Sequence[Rule] = (),
    *,
    keep: Collection[str] = (),
    sizes: Mapping[str, int] | None = None,
) -> RewriteResult:
    """A copy of `model` that uses our operators, and a report of every node taken or declined.

    Args:
        model: A path, bytes or a ModelProto. It is not changed.
        target: "native", or "extensions" for onnxruntime-extensions Python ops.
        select: "profitable" takes and fuses what gets faster on CUDA, and what stock ONNX Runtime cannot run.
            "all" takes every Cast, Tile, Split, OneHot and NonZero that the domain can express, one for one.
        repair: Give the invalid Tile and Split nodes that paddle2onnx writes their meaning in Paddle.
        example_inputs: Arrays by input name. Their shapes guide the estimates of cost, and nothing else.
        rules: Each puts a user's operator in the place of a pattern. They come first, in their order.
        keep: Names of nodes, and operator types, to leave as they are.
        sizes: Fixes the inputs' free axes of these names. A feed of another size is then an error.
    """
    if target not in _TARGETS:
        raise InvalidInput(f"target {target!r} is not known. Use 'native' or 'extensions'.")
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Rule) for rule in rules):
        raise InvalidInput(f"rules is {rules!r:.80}. Give a list of ort_ops.Rule.")
    settings = pipeline.Settings(
        goal_of(select), target, repair, example_inputs, user_rules=rules, wishes=Wishes.of(keep, sizes)
    )
    proto, source = files.read(model), files.source_path(model)
    check_input_names(proto, example_inputs)
    migrates = migration.is_due(proto)
    if migrates and python_ops.DOMAIN in files.our_domains(proto):
        settings = dataclasses.replace(settings, target="extensions")  # Its owner may have no bridge.
    with damage.refusing(proto):
        outcome = pipeline.run(lambda: files.to_ir(proto, source), settings)
        rewritten = files.to_proto(outcome.model) if outcome.report.changed or migrates else _own(proto, model)
    outcome.report.notes += [migration.NOTE] * migrates
    return RewriteResult(rewritten, outcome.report, source)


@editing.collector_paused()
def restore(model: files.ModelLike) -> onnx.ModelProto:
    """A copy of `model` in standard ONNX, with each of our nodes replaced by its body.

    External weights stay on disk, as for `rewrite`. `ort_ops.rewrite.files.save` writes such a model anywhere.
    """
    proto = files.read(model)
    if not files.our_domains(proto) and not proto.functions:
        return _own(proto, model)
    with damage.refusing(proto):
        restored = files.to_ir(proto, files.source_path(model))
        extensions.to_native(restored)
        inlining.inline_bodies(restored, lambda node: True)
        inlining.inline_rule_bodies(restored)
        result = files.to_proto(restored)
    for node in editing.model_nodes(restored):
        if node.domain in DOMAINS:
            raise InvalidModel(f"Node {editing.label(node)!r} has no standard body. Start from the original model.")
    return result


def goal_of(select: str) -> Goal:
    if not isinstance(select, str) or select not in _GOALS:
        raise InvalidInput(f"select {select!r} is not known. Use 'profitable' or 'all'.")
    return _GOALS[select]


def check_input_names(model: onnx.ModelProto, example_inputs: Mapping[str, np.ndarray] | None) -> None:
    if not isinstance(example_inputs, Mapping | None):
        raise InvalidInput(f"example_inputs is a {type(example_inputs).__name__}. Give a dict of arrays by input name.")
    names = [value.name for value in model.graph.input]
    for name in example_inputs or ():
        if name not in names:
            raise InvalidInput(f"The model has no input {name!r}. Use one of {names[:20]}.")


def _own(proto: onnx.ModelProto, given: files.ModelLike) -> onnx.ModelProto:
    """`proto`, as an object that the caller does not hold already."""
    return copy.deepcopy(proto) if proto is given else proto
