"""Cuts shape arithmetic loose from the tensors that it reads, and drops the nodes that provably do nothing.

A Shape node keeps its input in memory, and so out of a region. What cannot be proven stays as it is.
"""

from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.table import Kind, Trait, entry, form_of, has_trait, reads_sizes
from ort_ops.passes import cost
from ort_ops.passes.bindings import Bindings
from ort_ops.passes.ranges import give_ranges_scalars
from ort_ops.passes.simplification.branches import inline_branch
from ort_ops.passes.simplification.plain_nodes import make_plain
from ort_ops.passes.simplification.shape_tensors import ShapeTensors
from ort_ops.passes.single_nodes import lowering
from ort_ops.shapes import Facts, placement
from ort_ops.symbolic.dims import product
from ort_ops.symbolic.site import NO_ANSWER, Site, attribute, operator

# ORT shares equal nodes of the other stock operators, but cannot once they are stages.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


def simplify(
    model: ir.Model, facts: Facts, leave: Container[ir.Node], names: editing.Names, kept: Container[ir.Node] = ()
) -> None:
    """Edits the model, but for the nodes in `leave`. The nodes that lose their readers are left for a sweep.

    Shape arithmetic in `leave` may lose them too, unless it is in `kept`.
    """
    _rename_shadows(model.graph, [], names)
    _Simplifier(model, facts, leave, names, kept).walk(model.graph, None)
    give_ranges_scalars(model, facts, names)


def _rename_shadows(graph: ir.Graph, outer: list[set[str | None]], names: editing.Names) -> None:
    """A subgraph may reuse an outer name, and could then not read the outer value that an edit points it to."""
    values = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)])
    for value in values:
        if value.name and any(value.name in scope for scope in outer):
            value.name = names.value(value.name)
    scopes = [*outer, {value.name for value in values}]
    for inner in (each for node in graph for each in editing.subgraphs(node)):
        _rename_shadows(inner, scopes, names)


class _Simplifier:
    def __init__(
        self, model: ir.Model, facts: Facts, leave: Container[ir.Node], names: editing.Names, kept: Container[ir.Node]
    ) -> None:
        self.facts = facts
        self.leave, self.kept = leave, kept
        self.names = names
        self.opset = model.opset_imports[""]
        # The values that need not be computed as the model says, and the graph that can build each.
        self.rebuilt: dict[ir.Value, ShapeTensors] = {}
        self.anchors = placement.anchors(model.graph, facts, self._same_value)

    def walk(self, graph: ir.Graph, outer: ShapeTensors | None) -> None:
        tensors = ShapeTensors(graph, outer, self.facts, self.names, self.opset)
        seen: dict[Hashable, ir.Node] = {}
        bindings = Bindings(graph, self.facts)
        for value in graph.inputs:
            tensors.offer(value)
        for node in graph:
            tensors.cursor = node
            op = operator(node)
            if op == "Constant":
                continue
            if op == "If" and node not in self.leave and inline_branch(node, self.facts, self.names):
                continue  # The walk reaches the nodes of the branch next.
            if reads_sizes(node) and node.inputs[0] is not None and not self.facts[node.inputs[0]].host:
                tensors.offer(node.inputs[0], pins=True)
            if has_trait(node, Trait.MEMCPY) and self._bypass(node):
                continue  # ORT inserts again the copies that are still needed.
            can_build = all(tensors.can_build(self.facts[v]) and not v.is_graph_output() for v in node.outputs)
            if can_build and node not in self.anchors and node not in self.kept:
                self.rebuilt.update(dict.fromkeys(node.outputs, tensors))
                continue
            if node not in self.leave and node not in self.anchors:
                make_plain(node, self.facts)
                if self._same_value(node) and not bindings.needs_copy(node) and self._bypass(node):
                    continue
                self._fix_reshape_target(node, tensors)
                self._rebuild_inputs(node)
                if self._reuse_twin(node, seen):
                    continue
            for inner in editing.subgraphs(node):
                self.walk(inner, tensors)
            for value in node.outputs:
                if self._is_in_memory(node, value):
                    tensors.offer(value)

    def _bypass(self, node: ir.Node) -> bool:
        """Connects the readers of a node that does nothing to what it reads."""
        same = self._same_value(node)
        if same is None or node.outputs[0].is_graph_output():
            return False
        # ORT places a subgraph's nodes by their producers in that subgraph.
        if self.facts[same].host and same.graph is not node.graph:
            return False
        editing.replace_uses(node.outputs[0], same)
        return True

    def _same_value(self, node: ir.Node) -> ir.Value | None:
        op = operator(node)
        if len(node.outputs) != 1 or not node.inputs or (source := node.inputs[0]) is None:
            return None
        before, after = self.facts[source], self.facts[node.outputs[0]]
        if has_trait(node, Trait.MEMCPY) or (op == "Identity" and before.dtype is not None):
            return source
        if before.dtype is None or before.dtype != after.dtype or after.dims is None:
            return None
        # A cast to a float8 type may saturate, even from that type.
        if before.dims == after.dims and "FLOAT8" not in before.dtype.name and self._is_idle(node):
            return source
        earlier = source.producer()
        undoes = earlier is not None and entry(node).kind is entry(earlier).kind is Kind.RESHAPE
        return earlier.inputs[0] if earlier and undoes and self.facts[earlier.inputs[0]].dims == after.dims else None

    def _is_idle(self, node: ir.Node) -> bool:
        try:
            return entry(node).idle_if_alike(Site(node, self.facts, self.opset))
        except NO_ANSWER:
            return False

    def _fix_reshape_target(self, node: ir.Node, tensors: ShapeTensors) -> None:
        """Gives a Reshape a constant target, where 0 and -1 can stand for its run-time sizes."""
        if operator(node) != "Reshape" or len(node.inputs) != 2 or self.facts[node.outputs[0]].host:
            return
        before, after = self.facts[node.inputs[0]].dims, self.facts[node.outputs[0]].dims
        given = self.facts[node.inputs[1]]
        if before is None or after is None or given.contents is None or given.constant is not None or 0 in after:
            return
        target = [
            dim if isinstance(dim, int) else 0 if before[axis : axis + 1] == (dim,) else -1
            for axis, dim in enumerate(after)
        ]
        inferred = [axis for axis, size in enumerate(target) if size == -1]
        # ORT cannot infer a size beside one that is 0, so a new -1 may stand only among positive constants.
        was_inferred = len(inferred) == 1 and given.contents.ravel()[inferred[0]] == -1
        if not was_inferred and (product(before) != product(after) or len(inferred) > (0 not in target)):
            return
        if was_inferred and 0 in target and attribute(node, "allowzero", 0):
            return
        node.attributes.pop("allowzero", None)
        node.replace_input_with(1, tensors.constant(np.array(target, np.int64)))

    def _rebuild_inputs(self, node: ir.Node) -> None:
        facts = [self.facts[value] for value in node.inputs]
        # ORT would move this node to the GPU if it read no host tensor, and then copy its result back.
        needs_anchor = any(self.facts[value].host for value in node.outputs) and not any(
            fact.host and fact.constant is None for fact in facts
        )
        for position, (value, fact) in enumerate(zip(node.inputs, facts, strict=True)):
            if value not in self.rebuilt or value is None or (needs_anchor and fact.host):
                continue
            if fact.constant is not None or fact.host or position in entry(node).host_inputs:
                editing.set_input(node, position, self.rebuilt[value].build(fact))

    def _reuse_twin(self, node: ir.Node, seen: dict[Hashable, ir.Node]) -> bool:
        """Gives the readers of a node the outputs of an earlier one that computes the same."""
        is_product = operator(node) in _PRODUCTS
        if entry(node).kind is None and not reads_sizes(node) and not is_product:
            return False
        if any(value.is_graph_output() or not value.name for value in node.outputs):
            return False
        # Sharing a broadcast would keep a large tensor alive, to save a kernel that reads next to nothing.
        read = max((self.facts.count(value) for value in node.inputs if value is not None), default=0)
        if not is_product and self.facts.count(node.outputs[0]) > max(read, cost.SMALL_BYTES):
            return False
        operands = tuple(
            value if (array := self.facts[value].constant) is None else (array.dtype, array.shape, array.tobytes())
            for value in node.inputs
        )
        attributes = tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values())
        twin = seen.setdefault((node.op_identifier(), operands, attributes, len(node.outputs)), node)
        if twin is not node:
            for value, same in zip(node.outputs, twin.outputs, strict=True):
                editing.replace_uses(value, same)
        return twin is not node

    def _is_in_memory(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether `value` is written whatever is fused, and reading its sizes breaks none of ORT's patterns."""
        readers = [reader for reader in value.consumers() if not reads_sizes(reader)]
        if self.facts[value].host or not value.name or (node in self.leave and any(r in self.leave for r in readers)):
            return False
        if entry(node).kind is Kind.COMPACTION:
            return not (len(readers) == 1 and lowering.gives_coordinates(readers[0], self.facts))
        return value.is_graph_output() or any(self._stays(each) for each in (node, *readers))

    def _stays(self, node: ir.Node) -> bool:
        # A wide node joins no region, and must not be looked at anew for each of its values.
        is_wide = max(len(node.inputs), len(node.outputs)) > cost.MAX_INPUTS
        return is_wide or node in self.leave or form_of(Site(node, self.facts, self.opset)) is None
