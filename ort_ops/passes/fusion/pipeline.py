"""The passes of fusion, in order."""

from collections.abc import Callable, Container

import onnx_ir as ir

from ort_ops import shapes
from ort_ops.graph import editing
from ort_ops.graph.bodies import Bodies
from ort_ops.passes import constants
from ort_ops.passes.bindings import Bindings
from ort_ops.passes.fusion import bridging, regions
from ort_ops.passes.fusion.grouping import form_groups
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.late_reads import exposed, late_reads
from ort_ops.passes.fusion.merging import merge
from ort_ops.passes.fusion.units import Unit, translate
from ort_ops.passes.fusion.widening import widen
from ort_ops.passes.report import FusedRegion
from ort_ops.passes.simplification.cleanup import Sweeper
from ort_ops.passes.simplification.composites import recognise
from ort_ops.passes.simplification.matmuls import absorb_transposes
from ort_ops.passes.simplification.simplify import simplify
from ort_ops.passes.single_nodes import lowering


def fuse(
    model: ir.Model,
    facts: shapes.Facts,
    *,
    leave: Container[ir.Node],
    bodies: Bodies,
    kept: Container[ir.Node] = (),
    make_stages: Callable[[], None] | None = None,
) -> list[FusedRegion]:
    """Replaces regions of the main graph and its subgraphs by Fused nodes. `facts` is out of date afterwards.

    The nodes in `leave` are not touched, and those of them in `kept` not even bypassed.

    `make_stages` is given for a model that will have engines. Any other is to be a portable file, which gains none of
    ORT's own operators, and stays as it is unless something in it fuses.
    """
    opset = model.opset_imports.get("", 0)
    if opset < lowering.OLDEST_OPSET:
        return []

    is_portable = make_stages is None

    def choose() -> list[tuple[ir.Graph, list[Group]]]:
        folded = set() if is_portable else constants.folded(model, facts)
        chosen = []
        for graph in editing.all_graphs(model.graph):
            units = _units(graph, facts, opset, leave, folded, is_portable)
            groups = _groups(graph, units, facts)
            taken = (
                regions.worthwhile(groups, facts) if is_portable else bridging.for_engine(graph, units, groups, facts)
            )
            chosen.append((graph, taken))
        return chosen

    if is_portable and not any(groups for _, groups in choose()):
        return []
    sweeper = Sweeper(model)
    simplify(model, facts, leave, bodies.names, kept)
    sweeper.sweep()
    if not is_portable:
        absorb_transposes(model, facts, leave)
    shapes.refresh(model, facts)
    if make_stages:
        recognise(model, facts, leave)
        sweeper.sweep()
        widen(model, facts, leave, bodies.names)
        make_stages()
    # Inner graphs first: their bodies are copied while the outer values are still the original ones.
    made = [regions.replace(graph, groups, facts, bodies, name_sizes=is_portable) for graph, groups in choose()[::-1]]
    model.graph.sort()
    sweeper.sweep()
    return [region for each in reversed(made) for region in each]


def _groups(graph: ir.Graph, units: list[Unit], facts: shapes.Facts) -> list[Group]:
    def grouped(once: Container[Unit]) -> list[Group]:
        return merge(graph, form_groups(graph, units, facts, once), facts)

    # Only the merged groups show whether an input is read too late. Mending one such read can make another.
    bindings, groups = Bindings(graph, facts), grouped(())
    if late := late_reads(bindings, groups):
        groups = grouped(late)
        if late_reads(bindings, groups):
            groups = grouped(exposed(bindings, units))
    return groups


def _units(
    graph: ir.Graph,
    facts: shapes.Facts,
    opset: int,
    leave: Container[ir.Node],
    folded: Container[ir.Node],
    is_portable: bool,
) -> list[Unit]:
    units = []
    taken: set[ir.Node] = set()
    for node in graph:
        outputs = [facts[value] for value in node.outputs]
        if node in taken or node in folded or any(fact.host or (fact.fixed and is_portable) for fact in outputs):
            continue
        unit = translate(node, facts, opset, allow_contrib=not is_portable)
        if unit is not None and not any(member in leave for member in unit.nodes):
            units.append(unit)
            taken.update(unit.nodes)
    return units
