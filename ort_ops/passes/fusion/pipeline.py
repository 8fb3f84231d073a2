"""The passes of fusion, in order."""

from collections.abc import Callable, Container

import onnx_ir as ir

from ort_ops import shapes
from ort_ops.graph import editing
from ort_ops.graph.bodies import Bodies
from ort_ops.passes.bindings import Bindings
from ort_ops.passes.fusion import regions
from ort_ops.passes.fusion.grouping import form_groups
from ort_ops.passes.fusion.groups import Group
from ort_ops.passes.fusion.late_reads import exposed, late_reads
from ort_ops.passes.fusion.merging import merge
from ort_ops.passes.fusion.units import Unit, translate
from ort_ops.passes.report import FusedRegion
from ort_ops.passes.simplification.cleanup import Sweeper
from ort_ops.passes.simplification.matmuls import absorb_transposes
from ort_ops.passes.simplification.patches import multiply_patches
from ort_ops.passes.simplification.simplify import simplify
from ort_ops.passes.single_nodes import lowering


def fuse(
    model: ir.Model,
    facts: shapes.Facts,
    *,
    leave: Container[ir.Node],
    optimised: bool,
    bodies: Bodies,
    make_stages: Callable[[], None] | None = None,
) -> list[FusedRegion]:
    """Replaces regions of the main graph and its subgraphs by Fused nodes. `facts` is out of date afterwards.

    The nodes in `leave` are not touched. `optimised` says that ORT's optimiser has run and will not run again;
    otherwise the model is to be a portable file, which stays as it is unless something in it fuses.
    """
    opset = model.opset_imports.get("", 0)
    if opset < lowering.OLDEST_OPSET:
        return []

    def choose(graph: ir.Graph) -> list[Group]:
        units = _units(graph, facts, opset, leave, optimised)
        return regions.worthwhile(_groups(graph, units, facts), facts)

    if not (optimised or make_stages) and not any(map(choose, editing.all_graphs(model.graph))):
        return []
    if optimised and multiply_patches(model, facts, bodies.names):
        shapes.refresh(model, facts)
    sweeper = Sweeper(model)
    simplify(model, facts, leave, bodies.names)
    sweeper.sweep()
    if optimised:
        absorb_transposes(model, facts)
    shapes.refresh(model, facts)
    if make_stages:
        make_stages()
    chosen = [(graph, choose(graph)) for graph in editing.all_graphs(model.graph)]
    # Inner graphs first: their bodies are copied while the outer values are still the original ones.
    made = [
        regions.replace(graph, groups, facts, bodies, name_sizes=not optimised) for graph, groups in reversed(chosen)
    ]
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


def _units(graph: ir.Graph, facts: shapes.Facts, opset: int, leave: Container[ir.Node], optimised: bool) -> list[Unit]:
    units = []
    taken: set[ir.Node] = set()
    for node in graph:
        outputs = [facts[value] for value in node.outputs]
        if node in taken or any(fact.host or (fact.fixed and not optimised) for fact in outputs):
            continue
        unit = translate(node, facts, opset, allow_contrib=optimised)
        if unit is not None and not any(member in leave for member in unit.nodes):
            units.append(unit)
            taken.update(unit.nodes)
    return units
