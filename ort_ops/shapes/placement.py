"""Where a CUDA session computes each value: while it loads, on the host or on the device.

A captured CUDA graph repeats nothing that the host does, so a feed that the host reads freezes at its captured value.
ORT's one safeguard is that it refuses to capture a model with a Memcpy node. A rewrite must not take that away.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Trait, entry, has_trait, reads_sizes
from ort_ops.symbolic.facts import Facts
from ort_ops.symbolic.site import Site

# ORT keeps a node on the CPU only if its constant inputs have at most this many elements, and none has these types.
_MAX_HOST_CONSTANT = 100
_DEVICE_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def flags(site: Site) -> dict[str, Any]:
    """Those fields of `Fact` for the node's outputs."""
    fixed = _is_fixed(site)
    fed = not reads_sizes(site.node) and any(fact.fed for fact in site.inputs)
    return {"fixed": fixed, "host": not fixed and _is_on_host(site), "fed": fed}


def _is_fixed(site: Site) -> bool:
    if reads_sizes(site.node):
        dims = site.inputs[0].dims
        return dims is not None and all(isinstance(dim, int) for dim in dims)
    given = [fact for position, fact in enumerate(site.inputs) if site.has(position)]
    is_foldable = not site.node.domain and not has_trait(site.node, Trait.NEVER_FOLDED)
    return bool(given) and is_foldable and all(fact.fixed for fact in given)


def _is_on_host(site: Site) -> bool:
    """ORT's rule for moving a node of a CUDA session to the CPU."""
    if reads_sizes(site.node) or site.op == "MemcpyToHost":
        return True
    if site.op == "MemcpyFromHost" or "::" in site.op or not any(fact.host for fact in site.inputs):
        return False
    for position, (value, fact) in enumerate(zip(site.node.inputs, site.inputs, strict=True)):
        if value is None:
            continue
        if fact.dtype in _DEVICE_DTYPES:
            return False
        if (fact.fixed and site.facts.count(value) <= _MAX_HOST_CONSTANT) or value.is_graph_input():
            continue
        if not fact.host or position in entry(site.node).host_inputs:
            return False
    return True


def _operands(node: ir.Node) -> tuple[list[ir.Value], list[ir.Value]]:
    """Those that the node's CUDA kernel reads on the host, and on the device."""
    on_host = entry(node).host_inputs
    given = [(position in on_host, value) for position, value in enumerate(node.inputs) if value is not None]
    return [value for is_size, value in given if is_size], [value for is_size, value in given if not is_size]


def _is_feed_on_host(value: ir.Value, facts: Facts) -> bool:
    return facts[value].fed and (facts[value].host or value.is_graph_input())


def _takes_feed_on_host(node: ir.Node, facts: Facts) -> bool:
    """Whether the node's kernel reads a feed's elements on the host, with no Memcpy node before it."""
    return bool(entry(node).host_inputs) and any(_is_feed_on_host(value, facts) for value in _operands(node)[0])


def guards_feed(site: Site) -> bool:
    """Whether our kernel would read a feed on the host, where stock runs the node on the CPU between Memcpy nodes."""
    return _takes_feed_on_host(site.node, site.facts) and not entry(site.node).stock_runs_on_cuda(site)


def host_reads_feed(graph: ir.Graph, facts: Facts) -> bool:
    return any(
        _takes_feed_on_host(node, facts) or any(_is_feed_on_host(value, facts) for value in node.outputs)
        for node in graph
    )


def anchors(graph: ir.Graph, facts: Facts, idle_source: Callable[[ir.Node], ir.Value | None]) -> set[ir.Node]:
    """The nodes that must stay on the device as they are, or a later one would read a feed on the host.

    `idle_source` gives the value that a node which does nothing passes on.
    """
    nodes = list(editing.all_nodes(graph))
    bare = set(graph.inputs)  # The feeds on the host, once the idle nodes are gone.
    for node in nodes:
        if any(facts[value].fed and facts[value].host for value in node.outputs) or idle_source(node) in bare:
            bare.update(node.outputs)
    needed: set[ir.Value] = set()  # On the device.
    found = set()
    for node in reversed(nodes):
        if any(map(facts.on_host, node.outputs)):
            continue
        sizes, tensors = _operands(node)
        needed.update(bare.intersection(sizes))
        outputs = [value for value in node.outputs if value in needed]
        may_move = any(facts[value].host or not (facts[value].fed or facts[value].fixed) for value in tensors)
        if (may_move and not bare.isdisjoint(tensors)) or any(v in bare or not facts[v].fed for v in outputs):
            needed.update(tensors)
        is_replaceable = any(value in bare or facts[value].contents is not None for value in outputs)
        if is_replaceable or (outputs and any(facts[value].host for value in tensors)):
            found.add(node)
    return found
