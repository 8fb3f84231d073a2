"""What the passes of one rewrite share. A pass is a function that takes a `State`, and edits it and its model."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ort_ops import shapes
from ort_ops.graph import editing
from ort_ops.graph.bodies import Bodies
from ort_ops.passes import steering
from ort_ops.passes.report import Decision, Report
from ort_ops.passes.wishes import Wishes
from ort_ops.symbolic.site import Site

if TYPE_CHECKING:
    from ort_ops.passes.users.rules import Rule


class Goal(enum.Enum):
    ALL = enum.auto()
    """Every node that the domain can express."""
    SPEED = enum.auto()
    """What gets faster on CUDA, and what stock ONNX Runtime cannot run."""
    NEED = enum.auto()
    """Only what stock ONNX Runtime cannot run."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What engines are made for."""

    architecture: int
    """Of the oldest card that they must run on."""
    tf32: bool = True
    """The provider's `use_tf32`."""
    timed: bool = False
    """Whether NVIDIA's libraries may change to an algorithm that timing finds faster, once sizes recur."""


@dataclasses.dataclass(frozen=True)
class Settings:
    goal: Goal
    target: str = "native"
    repair: bool = False
    example_inputs: Mapping[str, np.ndarray] | None = None
    user_rules: Sequence[Rule] = ()
    captured: bool = False
    """A CUDA graph is to be captured, which ONNX Runtime may refuse for the copies between host and device."""
    engine: Target | None = None
    """None for a portable file, which has no engines."""
    wishes: Wishes = dataclasses.field(default_factory=Wishes)


class State:
    def __init__(self, model: ir.Model, settings: Settings, reopened: Container[ir.Node] | None) -> None:
        self.model, self.settings, self.goal = model, settings, settings.goal
        # For a file of an older format: the nodes that it had taken one for one.
        self.reopened = reopened
        self.opset = model.opset_imports.get("", 0)
        self.bodies = Bodies(model)
        self.facts = shapes.infer(model, settings.example_inputs)
        self.report = Report(settings.target, "all" if settings.goal is Goal.ALL else "profitable")
        self.taken: dict[ir.Node, Decision] = {}
        self.declined: dict[ir.Node, Decision] = {}
        self.user_nodes: list[ir.Node] = []
        # The nodes that ONNX Runtime's own fusions need, each with the reason.
        self.left_to_ort: dict[ir.Node, str] = {}
        self.kept = set(steering.kept_nodes(model, settings.wishes))
        # Those, and the nodes in whose place ONNX Runtime could load none of ours, each with the reason.
        self.sealed = {
            node: f"it is inside a {outer.op_type}, which ONNX Runtime expands as a function"
            for outer in editing.all_nodes(model.graph)
            if not outer.domain and outer.op_type not in ("If", "Loop", "Scan")
            for graph in editing.subgraphs(outer)
            for node in editing.all_nodes(graph)
        } | dict.fromkeys(self.kept, steering.KEPT)

    def site(self, node: ir.Node) -> Site:
        return Site(node, self.facts, self.opset)

    def take(self, node: ir.Node, reason: str, **details: Any) -> None:
        self.taken[node] = Decision(editing.label(node), node.op_type, reason, **details)
        self.declined.pop(node, None)

    def decline(self, node: ir.Node, reason: str) -> None:
        self.declined[node] = Decision(editing.label(node), node.op_type, reason)
