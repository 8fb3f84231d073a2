"""Makes convolutions channels-last, and with them the nodes in between, so that no tensor changes layout on the way.

Each rewritten node is followed by a Transpose back, for the readers that are not rewritten. The others look through it,
and it is swept if none is left. Facts are those of the channels-first values throughout.
"""

from collections.abc import Callable, Container, Sequence

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.ops.base import Ints
from ort_ops.ops.table import Kind, entry, form_of, reads_sizes
from ort_ops.passes.bindings import Bindings
from ort_ops.passes.stages.convolutions import layers, norms
from ort_ops.passes.stages.convolutions.lowering import Lowering
from ort_ops.passes.stages.convolutions.writing import Writer, to_first, to_last
from ort_ops.passes.state import State
from ort_ops.symbolic.site import NO_ANSWER, Site, Unknown, attribute, normal_axis, operator

_RANKS = (3, 4, 5)
_TRANSPOSABLE = {dtypes.ONNX_CODE[each] for each in dtypes.ALL - dtypes.FLOAT8S}  # At every opset that has them.
# These count as pointwise, but have an operand that belongs to one axis.
_ALONG_AN_AXIS = ("Expand", "BiasAdd", "BiasGelu", "FastGelu", "SwiGLU")
# The first input and the output are images, and no attribute can say otherwise.
_ON_IMAGES = ("MaxPool", "AveragePool", "Resize", "Upsample", "GridSample", "DepthToSpace", "SpaceToDepth")


def lay_out(state: State, leave: Container[ir.Node]) -> bool:
    graphs = editing.all_graphs(state.model.graph)
    holders = [graph for graph in graphs if any(operator(node) in layers.OP_TYPES for node in graph)]
    return sum(_Layout(graph, state, leave).run() for graph in holders) > 0


class _Layout:
    def __init__(self, graph: ir.Graph, state: State, leave: Container[ir.Node]) -> None:
        self.graph, self.state, self.facts, self.leave = graph, state, state.facts, leave
        self.write = Writer(state.opset)
        # The channels-last form of each value that has one. For those in `native` it is the one that is computed.
        self.last: dict[ir.Value, ir.Value] = {}
        self.native: set[ir.Value] = set()
        # The values that a convolution reads, directly or through nodes that can be rewritten.
        self.wanted: set[ir.Value | None] = set()
        # An input that is bound to an output too may be gone by the time that a reader of such a copy runs.
        bindings = Bindings(graph, self.facts)
        copies = {node for node in graph if operator(node) in ("Transpose", "Pad") and bindings.needs_copy(node)}
        self.kept = copies | {node for node in graph if node in leave}

    def run(self) -> bool:
        for node in reversed(self.graph):
            if operator(node) in layers.OP_TYPES:
                self.wanted.update(node.inputs[:1])
            elif not self.wanted.isdisjoint(node.outputs) and self._rule(node):
                self.wanted.update(node.inputs)
        for node in list(self.graph):  # One that an earlier node has taken in has no inputs any more.
            if node in self.leave or not node.inputs or all(map(self.facts.on_host, node.outputs)):
                continue
            if operator(node) in layers.OP_TYPES:
                self._convolution(node)
            else:
                self._follow(node)
        for value, last in list(self.last.items()):
            if value in self.native or last is self._untransposed(value)[0]:
                for reader in value.consumers():
                    if operator(reader) == "Shape" and reader.graph is self.graph and reader not in self.leave:
                        self._shape(reader)
        return bool(self.native)

    def _convolution(self, node: ir.Node) -> None:
        try:
            layer = layers.read_layer(node, self.state, self.kept)
        except layers.Unfit as reason:
            self.state.decline(node, str(reason))
            return
        assert self.state.settings.engine is not None
        lowering = Lowering(layer, self.write, self.facts, self.state.settings.engine.architecture)
        rank = len(layer.weight_shape)
        result = lowering.result(layer.image if lowering.reads_channels_first else self._last(layer.image, rank))
        if layer.residual is not None:
            result = self.write("Add", result, self._last(layer.residual, rank))
        if layer.activation is not None:
            result = self.write(layer.activation[0], result, **layer.activation[1])
        back = self._replace(node, layer.result, result, rank)
        lowering.core.name = node.name or lowering.core.name
        for each in [node, *layer.affine][:-1]:
            editing.replace_uses(each.outputs[0], back)  # Only its sizes are still read.
        editing.remove(node, *layer.affine)
        self.state.take(node, "runs channels-last, in an engine")

    def _follow(self, node: ir.Node) -> None:
        """Rewrites a node whose input is channels-last, or can be had so at no cost for a convolution to come."""
        if operator(node) == "Transpose":
            if node.inputs[0] in self.native:
                self._join_transposes(node)
            return
        is_wanted = not self.wanted.isdisjoint(node.outputs)
        images = [value for value in node.inputs if value in self.native or (is_wanted and self._is_at_hand(value))]
        if not images or (rule := self._rule(node)) is None:
            return
        if any(self.facts.dtype(value) not in _TRANSPOSABLE for value in (*node.inputs, *node.outputs) if value):
            return
        if entry(node).kind is Kind.POINTWISE:
            largest = max((self.facts.count(v) for v in node.inputs if v and not self.facts[v].fixed), default=0)
            follows = any(value is not None and self.facts.count(value) >= largest for value in images)
        else:
            follows = node.inputs[0] in images or operator(node) == "Concat"
        ranks = {self.facts.rank(value) for value in node.outputs}
        if follows and len(ranks) == 1 and (rank := ranks.pop()) is not None:
            try:
                rule(self.state.site(node), rank)
            except NO_ANSWER:  # A rule asks all its questions before it edits.
                self.write.nodes = []

    def _rule(self, node: ir.Node) -> Callable[[Site, int], None] | None:
        op, kind = operator(node), entry(node).kind
        if kind is None or node.overload or any(each.is_ref() for each in node.attributes.values()):
            return None
        if op in _ON_IMAGES:
            return self._wrap
        if op.startswith("Reduce") or op == "GlobalAveragePool":
            return self._reduction
        if op in norms.OP_TYPES:
            return self._norm
        if kind is Kind.POINTWISE and (op not in _ALONG_AN_AXIS or (len(node.inputs) == 1 and op == "FastGelu")):
            return self._pointwise
        return {
            "Concat": self._along_axis,
            "Split": self._along_axis,
            "Softmax": self._along_axis,
            "Slice": self._slice,
            "Pad": self._pad,
            "Reshape": self._reshape,
        }.get(op)

    def _pointwise(self, site: Site, rank: int) -> None:
        given = [fact for position, fact in enumerate(site.inputs) if site.has(position)]
        if rank not in _RANKS or any(fact.dims is None for fact in given):
            raise Unknown
        self._rewire(site.node, [value and self._operand(value, rank) for value in site.node.inputs], rank)

    def _along_axis(self, site: Site, rank: int) -> None:
        node, count = site.node, len(site.inputs) if site.op == "Concat" else 1
        if rank not in _RANKS or any(len(site.dims(position)) != rank for position in range(count)):
            raise Unknown
        if site.op == "Softmax" and site.opset < 13:  # A row was all the axes from `axis` on.
            raise Unknown
        axis = to_first(rank)[site.axis(-1 if site.op == "Softmax" else 0)]
        node.attributes.add(ir.AttrInt64("axis", axis))
        self._rewire(node, [*(self._last(value, rank) for value in node.inputs[:count]), *node.inputs[count:]], rank)

    def _slice(self, site: Site, rank: int) -> None:
        node = site.node
        given = site.numbers(3, "axes") or range(len(site.required(1, "starts")))
        axes = self._moved(site, given, rank)
        inputs = [self._last(node.inputs[0], rank), *node.inputs[1:]]
        if len(inputs) == 1:
            node.attributes.add(ir.AttrInt64s("axes", axes))
        else:
            inputs[3:4] = [self.write.constant(axes, (site.inputs[1].dtype or ir.DataType.INT64).numpy())]
        self._rewire(node, inputs, rank)

    def _pad(self, site: Site, rank: int) -> None:
        node, order = site.node, [side + axis for side in (0, rank) for axis in to_last(rank)]
        axes = self._moved(site, site.numbers(3) or (), rank)
        if not axes and len(site.required(1, "pads")) != 2 * rank:
            raise Unknown
        readers = [each for each in node.outputs[0].consumers() if not reads_sizes(each)]
        if readers and all(layers.margins_for(each, site) for each in readers):
            raise Unknown
        inputs = [self._last(node.inputs[0], rank), *node.inputs[1:]]
        if axes:
            inputs[3] = self.write.constant(axes)
        elif len(inputs) == 1:
            node.attributes.add(ir.AttrInt64s("pads", [site.attribute("pads")[place] for place in order]))
        else:
            inputs[1] = self._reordered(inputs[1], order)
        self._rewire(node, inputs, rank)

    def _reshape(self, site: Site, rank: int) -> None:
        """Of the spatial axes alone. A 0 in the target copies the same spatial size in both layouts."""
        if any(operator(reader) == "InstanceNormalization" for reader in site.node.outputs[0].consumers()):
            return self._norm(site, rank)
        node, before, after, target = site.node, site.dims(), site.facts[site.node.outputs[0]].dims, site.required(1)
        if rank not in _RANKS or len(before) not in _RANKS or after is None or after[:2] != before[:2]:
            raise Unknown
        if not isinstance(before[1], int) or not isinstance(target[1], int) or before[1] < 1:
            raise Unknown
        # A 0 beyond the input's axes is an error, and here it would copy the channels.
        if rank > len(before) and 0 in target[len(before) :]:
            raise Unknown
        moved = self._reordered(node.inputs[1], to_last(rank)[:-1])
        shape = self.write("Concat", moved, [before[1]], axis=0)
        if (constant := site.inputs[1].constant) is not None:
            shape = self.write.constant([constant[0], *constant[2:], before[1]])
        self._rewire(node, [self._last(node.inputs[0], len(before)), shape], rank)

    def _reduction(self, site: Site, rank: int) -> None:
        node, before = site.node, len(site.dims())
        given = range(2, before) if site.op == "GlobalAveragePool" else site.numbers(1, "axes") or ()
        axes = sorted(self._moved(site, given, before))
        kept = [axis for axis in to_last(before) if to_first(before)[axis] not in axes]
        if not axes or (rank < before and kept != sorted(kept)):
            raise Unknown
        x = self._last(node.inputs[0], before)
        if site.op == "GlobalAveragePool":
            self._replace(node, node.outputs[0], self.write.along("ReduceMean", x, axes), rank)
            return editing.remove(node)
        if not site.has(1):
            node.attributes.add(ir.AttrInt64s("axes", axes))
        self._rewire(node, [x, *[self.write.constant(axes)] * site.has(1)], rank if rank == before else None)

    def _norm(self, site: Site, rank: int) -> None:
        norm = norms.read_norm(site)
        if norm.rank not in _RANKS or any(each in self.leave for each in norm.nodes):
            raise Unknown
        result = norms.write_norm(self.write, norm, self._last(site.node.inputs[0], norm.rank))
        self._replace(site.node, norm.nodes[-1].outputs[0], result, norm.rank)
        editing.remove(*norm.nodes)

    def _wrap(self, site: Site, rank: int) -> None:
        node = site.node
        if rank not in _RANKS or len(site.dims()) != rank or len(node.outputs) != 1 or form_of(site) is None:
            raise Unknown
        editing.set_input(node, 0, self.write.opening(self._last(node.inputs[0], rank), rank))
        self._flush(node)
        (old,) = node.outputs
        result = self.write.open_transpose(to_last(rank))
        closing = self.write.nodes[-1]
        self._replace(node, old, result, rank, behind=True)
        editing.set_input(closing, 0, old)

    def _shape(self, node: ir.Node) -> None:
        """Reads the sizes of the tensor that is computed, so that the other need not be."""
        assert node.inputs[0] is not None
        rank = self.facts.rank(node.inputs[0])
        if rank is not None:
            axes = to_first(rank)[attribute(node, "start", 0) : attribute(node, "end")]
            sizes = self.write("Gather", self.write("Shape", self.last[node.inputs[0]]), axes)
            self.facts[sizes] = self.facts[node.outputs[0]]
            self._flush(node)
            editing.take_over(node.outputs[0], sizes)
            editing.remove(node)

    def _join_transposes(self, node: ir.Node) -> None:
        assert node.inputs[0] is not None
        rank, x = self.facts.rank(node.inputs[0]), self.last[node.inputs[0]]
        order = list(attribute(node, "perm") or range(rank or 0)[::-1])
        if rank is None or sorted(order) != list(range(rank)):
            return
        joined = [to_first(rank)[axis] for axis in order]
        if joined == sorted(joined) and not node.outputs[0].is_graph_output():
            self.facts[x] = self.facts[node.outputs[0]]
            editing.replace_uses(node.outputs[0], x)
        else:
            node.attributes.add(ir.AttrInt64s("perm", joined))
            editing.set_input(node, 0, x)

    def _moved(self, site: Site, axes: Sequence[int], rank: int) -> list[int]:
        """Where axes of the first input are once it is channels-last."""
        if rank not in _RANKS or len(site.dims()) != rank:
            raise Unknown
        return [to_first(rank)[normal_axis(axis, rank)] for axis in axes]

    def _reordered(self, vector: ir.Value | None, order: Sequence[int]) -> ir.Value:
        constant = self.facts[vector].constant
        return self.write("Gather", vector, order) if constant is None else self.write.constant(constant[list(order)])

    def _is_at_hand(self, value: ir.Value | None) -> bool:
        order = self._untransposed(value)[1] if value else ()
        return value in self.last or (len(order) in _RANKS and order == to_first(len(order)))

    def _untransposed(self, value: ir.Value) -> tuple[ir.Value, Ints]:
        """The input and the permutation of the model's own Transpose that gives `value`, if one does."""
        source = value.producer()
        if (
            source is None
            or source.graph is not self.graph
            or operator(source) != "Transpose"
            or source.meta.get(editing.MADE)
        ):
            return value, ()
        if source in self.kept or source.inputs[0] is None:
            return value, ()
        return source.inputs[0], tuple(attribute(source, "perm", ()))

    def _operand(self, value: ir.Value, rank: int) -> ir.Value:
        """Of a node that broadcasts."""
        dims = self.facts[value].dims or ()
        if set(dims) <= {1}:
            return value
        full = (1,) * (rank - len(dims)) + dims
        if value not in self.native and isinstance(full[1], int) and set(full[:1] + full[2:]) == {1} and full[1]:
            return self.write.reshaped(value, full[1])
        return self._last(value, rank)

    def _last(self, value: ir.Value | None, rank: int) -> ir.Value:
        """`value` with its channels last, after leading axes of 1 have brought it to `rank`."""
        assert value is not None
        if missing := rank - (self.facts.rank(value) or rank):
            return self.write.transposed(self.write.along("Unsqueeze", value, range(missing)), to_last(rank))
        if value not in self.last:
            x, earlier = self._untransposed(value)
            if sorted(earlier) != list(range(rank)):
                x, earlier = value, tuple(range(rank))
            self.last[value] = self.write.transposed(x, [earlier[axis] for axis in to_last(rank)])
        return self.last[value]

    def _rewire(self, node: ir.Node, inputs: Sequence[ir.Value | None], rank: int | None) -> None:
        """Gives the node channels-last inputs. With a `rank`, its outputs are then channels-last too."""
        editing.set_inputs(node, inputs)
        self._flush(node)
        for old in node.outputs if rank else ():
            self._replace(node, old, old, rank or 0, behind=True)

    def _replace(self, node: ir.Node, old: ir.Value, last: ir.Value, rank: int, behind: bool = False) -> ir.Value:
        """Gives the readers of `old` a Transpose of `last`, which it returns."""
        back = self.write.open_transpose(to_first(rank))
        transpose = self.write.nodes[-1]
        self._flush(node, behind)
        spare, fact = back.name, self.facts[old]
        editing.take_over(old, back)
        old.name, old.shape = spare, None
        editing.set_input(transpose, 0, last)
        self.facts[back], self.last[back] = fact, last
        self.native.add(back)
        if old in self.wanted:
            self.wanted.add(back)
        return back

    def _flush(self, node: ir.Node, behind: bool = False) -> None:
        """Puts what was written into the graph."""
        self.write.name_after(node, self.state.bodies.names)
        (self.graph.insert_after if behind else self.graph.insert_before)(node, self.write.nodes)
        self.write.nodes = []
