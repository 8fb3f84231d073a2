"""Finds the nodes that ONNX Runtime is to fold as it loads a model with engines. They stay stock.

So a pass makes a new weight by standard nodes on the old ones, and no weight passes through Python.
"""

from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Kind, Trait, entry, has_trait, reads_sizes
from ort_ops.passes import cost
from ort_ops.shapes import Facts

# ORT folds with its CPU kernels, which have no arithmetic for these.
NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ANY_TYPE = ("Cast", "Concat", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Transpose")


def folded(model: ir.Model, facts: Facts, widened: Container[ir.Node] = ()) -> set[ir.Node]:
    """Constant nodes are among them. The other nodes with fixed outputs run each time.

    The 16-bit nodes in `widened` count as if they computed in float32.
    """
    fixed = [node for node in editing.all_nodes(model.graph) if all(facts[value].fixed for value in node.outputs)]
    free = _free_to_compute(fixed, facts)
    found: set[ir.Node | None] = {None}
    for node in fixed:
        is_ready = reads_sizes(node) or found.issuperset(value.producer() for value in node.inputs if value)
        has_kernel = _has_cpu_kernel(node, facts) or node in widened
        if is_ready and has_kernel and not (node in free and _bloats(node, facts)):
            found.add(node)
    return {node for node in fixed if node in found}


def _has_cpu_kernel(node: ir.Node, facts: Facts) -> bool:
    if node.op_type in ("Constant", *_ANY_TYPE) or entry(node).kind is Kind.RESHAPE or reads_sizes(node):
        return True
    return not any(facts[value].dtype in NARROW for value in (*node.inputs, *node.outputs))


def _bloats(node: ir.Node, facts: Facts) -> bool:
    """Whether it makes a large tensor out of next to nothing, as a causal mask starts."""
    spreads = has_trait(node, Trait.BROADCAST) or entry(node).kind is Kind.SOURCE
    return spreads and cost.value_bytes(facts, node.outputs[0]) > cost.SMALL_BYTES


def _free_to_compute(fixed: list[ir.Node], facts: Facts) -> set[ir.Node]:
    """Those whose results a pointwise reader could compute on the spot, in place of loading them."""
    free: set[ir.Node] = set()

    def takes_along(reader: ir.Node) -> bool:
        is_fixed = all(facts[value].fixed for value in reader.outputs)
        return reader in free if is_fixed else entry(reader).kind is Kind.POINTWISE

    for node in reversed(fixed):
        is_cheap = entry(node).kind not in (None, Kind.REDUCTION, Kind.SCAN, Kind.SCATTER, Kind.COMPACTION)
        if is_cheap and all(not v.is_graph_output() and all(map(takes_along, v.consumers())) for v in node.outputs):
            free.add(node)
    return free
