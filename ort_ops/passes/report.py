"""What a rewrite took, what it declined, and why."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

UNCHANGED = "No node was replaced or fused."


@dataclasses.dataclass(frozen=True)
class Decision:
    """The fate of one Cast, Tile, Split, OneHot or NonZero node, or of a node that a rule matched."""

    name: str
    """The node's name, or that of its first output if it has none."""
    op_type: str
    reason: str
    repaired: bool = False
    """The node was, or could be, invalid ONNX, and now has Paddle's meaning."""
    region: str | None = None
    """The `Fused` node that it is part of."""


@dataclasses.dataclass(frozen=True)
class FusedRegion:
    """One `Fused` node, and the nodes that it stands for."""

    name: str
    node_names: tuple[str, ...]
    op_types: tuple[str, ...]
    bytes_saved: int
    """Memory traffic saved in one run, at the example or guessed input sizes."""


@dataclasses.dataclass(frozen=True)
class Engine:
    """One node of a session that runs a whole stretch of the model."""

    name: str
    stages: tuple[tuple[str, str], ...]
    """The name and the kind of each, in order. `Report.regions` has the nodes that they stand for."""


@dataclasses.dataclass
class Report:
    target: str
    select: str
    taken: list[Decision] = dataclasses.field(default_factory=list)
    declined: list[Decision] = dataclasses.field(default_factory=list)
    regions: list[FusedRegion] = dataclasses.field(default_factory=list)
    inlined_functions: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    user_nodes: list[str] = dataclasses.field(default_factory=list)
    """The nodes of operators that `custom_op` has defined. They were checked, and their outputs given types."""
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The free axes that were fixed."""
    engines: list[Engine] = dataclasses.field(default_factory=list)
    stock_nodes: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """In a session with engines: the name and the type of each node that ONNX Runtime still runs."""

    @property
    def changed(self) -> bool:
        return bool(self.taken or self.regions or self.user_nodes or self.sizes)

    @property
    def repaired(self) -> list[Decision]:
        return [decision for decision in self.taken if decision.repaired]

    def undo_region(self, name: str, reason: str) -> None:
        """Records that a region was put back as its original nodes."""
        self.regions = [region for region in self.regions if region.name != name]
        self.declined += [Decision(d.name, d.op_type, reason) for d in self.taken if d.region == name]
        self.taken = [decision for decision in self.taken if decision.region != name]
        self.notes.append(f"Region {name!r} was put back: {reason}.")

    def to_dict(self) -> dict[str, Any]:
        """The whole report, fit for `json.dumps`."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = [fusion_summary(self)] if self.regions else []
        lines += engine_summary(self)
        for heading, decisions in sections(self):
            lines.append(heading)
            lines += (f"  {len(group)} {kind}: {reason}" for (kind, reason), group in by_reason(decisions).items())
        if self.user_nodes:
            lines.append(f"Checked: {counted(len(self.user_nodes), 'node')} of your own operators")
        if self.sizes:
            lines.append(fixed_sizes(self))
        if self.inlined_functions:
            lines.append(f"Inlined functions: {', '.join(map(repr, self.inlined_functions))}")
        return "\n".join([*([] if self.changed else [UNCHANGED]), *lines, *self.notes])


def fusion_summary(report: Report) -> str:
    nodes = counted(sum(len(region.op_types) for region in report.regions), "node")
    saved = sum(region.bytes_saved for region in report.regions)
    amount = f"{saved / 1e6:.1f} MB" if saved >= 1e6 else f"{saved / 1e3:.1f} kB"
    regions = counted(len(report.regions), "region")
    return f"Fused: {nodes} merged into {regions}, saving about {amount} of memory traffic a run"


def fixed_sizes(report: Report) -> str:
    return f"Fixed: {', '.join(f'{name!r} = {size}' for name, size in report.sizes.items())}"


def engine_summary(report: Report) -> list[str]:
    if not report.engines:
        return []
    kinds = collections.Counter(kind for engine in report.engines for _, kind in engine.stages)
    left = collections.Counter(op_type for _, op_type in report.stock_nodes)
    stages, stock = (", ".join(f"{count} {kind}" for kind, count in each.most_common()) for each in (kinds, left))
    return [f"Engines: {len(report.engines)}, with the stages {stages}", f"Stock nodes: {stock or 'none'}"]


def sections(report: Report) -> list[tuple[str, list[Decision]]]:
    """The lists of decisions that are not empty, each under its heading."""
    parts = ("Taken", "replaced", report.taken), ("Declined", "left to ONNX Runtime", report.declined)
    return [(f"{title}: {counted(len(group), 'node')}, {fate}", group) for title, fate, group in parts if group]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def by_reason(decisions: Iterable[Decision]) -> dict[tuple[str, str], list[Decision]]:
    """The decisions under their (operator, reason), largest group first."""
    groups: dict[tuple[str, str], list[Decision]] = {}
    for decision in decisions:
        groups.setdefault((decision.op_type, decision.reason), []).append(decision)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))
