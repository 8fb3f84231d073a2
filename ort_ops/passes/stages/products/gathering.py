"""Decides which products share a stage, and which of their neighbours it takes in.

A node joins one stage at most, and only views of weights are computed twice. So no input is read later than before.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.ops.product import MAX_PRODUCTS
from ort_ops.ops.table import Kind, Trait, reads_sizes
from ort_ops.passes.fusion.units import Unit, translate
from ort_ops.passes.stages.products.multiplications import Multiplication
from ort_ops.shapes import Facts

_MOST_STEPS = 32  # Of a norm, and of an epilogue.
_MOST_VIEWS = 4


@dataclass(eq=False)
class Stage:
    products: list[Multiplication]
    before: list[Unit] = field(default_factory=list)
    after: list[Unit] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)

    @property
    def nodes(self) -> list[ir.Node]:
        """Each after those that it reads."""
        before, after = ([unit.nodes[0] for unit in units] for units in (self.before, self.after))
        return [*before, *(each.node for each in self.products), *after]


class Gatherer:
    def __init__(self, graph: ir.Graph, facts: Facts, opset: int, leave: Container[ir.Node]) -> None:
        self._graph, self._facts, self._opset, self._leave = graph, facts, opset, leave
        self._places = {node: place for place, node in enumerate(graph)}
        self._units: dict[ir.Node, Unit | None] = {}
        self._taken: set[ir.Node] = set()
        self._measured: set[ir.Value] = set()
        for node in graph:
            if reads_sizes(node) or editing.subgraphs(node) or not self._measured.isdisjoint(node.inputs):
                self._measured.update(node.outputs)

    def stages(self, products: Sequence[Multiplication]) -> list[Stage]:
        stages: list[Stage] = []
        for each in products:
            if stages and self._may_join(stages[-1].products, each):
                stages[-1].products.append(each)
            else:
                stages.append(Stage([each]))
        for stage in stages:
            self._add_prologue(stage)
            self._add_epilogue(stage)
            if len({size for unit in stage.before + stage.after for size in unit.sizes}) > HOST_SLOTS:
                stage.before, stage.after, stage.outputs = [], [], [each.result for each in stage.products]
            self._taken.update(node for node in stage.nodes if not self._facts[node.outputs[0]].fixed)
        return stages

    def _is_constant(self, value: ir.Value) -> bool:
        """Unlike a fixed value, it never has to wait for another, as the Shape of one does."""
        return self._facts[value].fixed and value not in self._measured

    def _is_weight(self, value: ir.Value) -> bool:
        return self._is_constant(value) and self._facts.rank(value) == 2

    def _may_join(self, others: list[Multiplication], new: Multiplication) -> bool:
        """Only neighbours do, so that no result waits in memory for long."""
        first = others[0]
        return (
            len(others) < MAX_PRODUCTS
            and (new.left, new.scale, repr(new.before[0])) == (first.left, first.scale, repr(first.before[0]))
            and all(self._is_weight(each.right) and each.node.op_type != "Einsum" for each in (first, new))
            and (new.addend is None or self._is_constant(new.addend))
            and not self._facts[new.left].fixed  # Or one weight might be made of another's product.
        )

    def _unit(self, node: ir.Node | None) -> Unit | None:
        """For a node that a region could hold, and that no stage has."""
        if node is None or node not in self._places or node in self._taken or node in self._leave:
            return None
        if node not in self._units:
            on_host = any(self._facts[value].host for value in node.outputs)
            self._units[node] = None if on_host else translate(node, self._facts, self._opset, allow_contrib=True)
        return self._units[node]

    def _readers(self, value: ir.Value) -> list[ir.Node | None]:
        """None stands for the graph's caller."""
        return [*value.consumers(), *[None] * value.is_graph_output()]

    def _is_computed_by_region(self, value: ir.Value) -> bool:
        while (unit := self._unit(value.producer())) and unit.is_alias and unit.tensors:
            value = unit.tensors[0][1]
        return unit is not None and not self._facts[value].fixed

    def _is_read_by_region(self, value: ir.Value) -> bool:
        values = [value]
        while values:
            for unit in filter(None, map(self._unit, values.pop().consumers())):
                if not unit.is_alias:
                    return True
                values += unit.outputs
        return False

    def _add_prologue(self, stage: Stage) -> None:
        first, nodes = stage.products[0], {each.node for each in stage.products}
        is_flat = self._facts.rank(first.right) == 2
        units = self._norm(first, nodes) if self._is_weight(first.right) and not first.before[0] else []
        if units and not nodes.issuperset(self._readers(first.left)):
            stage.outputs.append(first.left)
        units = units or self._views(first.left, nodes, is_flat and self._facts.rank(first.left) != 2)
        for each in stage.products:
            units += self._views(each.right, nodes, False)
        stage.before = sorted(set(units), key=lambda unit: self._places[unit.nodes[0]])

    def _views(self, value: ir.Value, readers: set[ir.Node], joins_rows: bool) -> list[Unit]:
        """The steps that only move the elements of a factor. `joins_rows` says that its leading axes become one."""
        chain: list[Unit] = []
        is_fixed = self._facts[value].fixed
        while len(chain) < _MOST_VIEWS and (unit := self._unit(value.producer())) and unit.tensors:
            is_private = {*readers, *(each.nodes[0] for each in chain)}.issuperset(self._readers(value))
            if not (unit.is_alias or unit.form.op_type in ("Transpose", "Slice")) or not (is_private or is_fixed):
                break
            value = unit.tensors[0][1]
            order = list(unit.form.attributes.get("perm") or reversed(range(len(self._facts.guess(value) or ()))))
            has_strides = unit.is_alias or (
                not chain and not joins_rows and unit.form.op_type == "Transpose" and order[:-2] == sorted(order)[:-2]
            )
            # Where strides may not do, a factor is copied. A region moves it for free, and a weight is moved once.
            if not has_strides and (is_fixed or self._is_computed_by_region(value)):
                break
            chain.append(unit)
        while chain and chain[-1].is_alias and not is_fixed:
            chain.pop()
        return chain

    def _norm(self, first: Multiplication, readers: set[ir.Node]) -> list[Unit]:
        """The steps that make the left factor, if they reduce its rows and are all that a region would hold."""
        facts, left = self._facts, first.left
        inner, place = (1, *(facts.guess(left) or ()))[-1], self._places[first.node]
        # If it is an output too, then its other readers have to wait for the products.
        if any(each in self._taken or self._places.get(each, -1) < place for each in left.consumers()):
            return []
        inside: set[ir.Node | None] = {*readers}
        units: list[Unit] = []
        waiting = {left: None}
        while waiting and len(units) <= _MOST_STEPS:
            value = max(waiting, key=lambda each: self._places.get(each.producer(), -1))  # type: ignore[arg-type]
            del waiting[value]
            unit = self._unit(value.producer())
            is_row = unit and unit.kind is Kind.REDUCTION and unit.row == inner and not unit.across
            is_own = value is left or inside.issuperset(self._readers(value))
            if unit and is_own and (is_row or unit.is_alias or _is_pointwise(unit)) and not facts[value].fixed:
                units.append(unit)
                inside.add(unit.nodes[0])
                waiting.update(dict.fromkeys(source for _, source in unit.tensors))
            elif facts.count(value) > facts.count(left) or (
                facts.count(value) == facts.count(left) and self._is_computed_by_region(value)
            ):
                return []
        return units if not waiting and any(unit.kind is Kind.REDUCTION for unit in units) else []

    def _add_epilogue(self, stage: Stage) -> None:
        """Each product ends in one output at most."""
        roots = [each.result for each in stage.products]
        # Stages may share the steps on constants, so two would both take a sum of their results.
        units = [] if self._facts[roots[0]].fixed else list(self._followers(stage, roots))
        while True:
            sources = {root: {root} for root in roots}
            for unit in units:
                sources[unit.outputs[0]] = set().union(*(sources.get(value, ()) for _, value in unit.tensors))
            members = {unit.nodes[0] for unit in units}
            ends = [value for value in sources if not members.issuperset(self._readers(value) or [None])]
            if not (excess := self._excess(stage, units, sources, ends)):
                break
            units = [unit for unit in units if unit is not excess]
            units = list(_connected(units, set(roots), sources))
        stage.after, stage.outputs = units, ends + stage.outputs

    def _followers(self, stage: Stage, roots: list[ir.Value]) -> Iterator[Unit]:
        """In the graph's order, the steps that read the products each at its own place."""
        facts, values, start = self._facts, set(roots), self._places[stage.products[0].node]
        own = {node for node in stage.nodes if node not in (each.node for each in stage.products)}
        # A stage with one output stands where that was made. Any other stands where its first product did.
        may_wait = len(roots) + len(stage.outputs) == 1
        queue = [(self._places[node], node) for node in self._consumers(roots)]
        heapq.heapify(queue)
        seen = {node for _, node in queue}
        while queue and len(values) < len(roots) + _MOST_STEPS:
            node = heapq.heappop(queue)[1]
            if not (unit := self._unit(node)) or not (_is_pointwise(unit) or unit.is_alias):
                continue
            (result,) = unit.outputs
            given = [value for value in node.inputs if value is not None]
            others = [value for value in given if value not in values and not self._is_constant(value)]
            makers = [maker for value in others if (maker := value.producer()) in self._places]
            if any(maker in own or (not may_wait and self._places[maker] >= start) for maker in makers):
                continue
            if values.isdisjoint(unit.sizes) and all(
                facts.count(v) == facts.count(result) for v in given if v in values
            ):
                yield unit
                values.add(result)
                for reader in self._consumers([result]) - seen:
                    heapq.heappush(queue, (self._places[reader], reader))
                    seen.add(reader)

    def _consumers(self, values: Iterable[ir.Value]) -> set[ir.Node]:
        return {node for value in values for node in value.consumers() if node in self._places}

    def _excess(
        self, stage: Stage, units: list[Unit], sources: dict[ir.Value, set[ir.Value]], ends: list[ir.Value]
    ) -> Unit | None:
        """A step that is better left out, if there is one."""
        for product in stage.products:
            own = [unit for unit in units if product.result in sources[unit.outputs[0]]]
            end, *more = [value for value in ends if product.result in sources[value]]
            # A kernel for what the library leaves undone would be one pass more than the region that follows.
            if own and (more or own[-1].is_alias or (self._is_read_by_region(end) and not self._is_free(product, own))):
                return own[-1]
        return None

    def _is_free(self, product: Multiplication, units: list[Unit]) -> bool:
        """Whether the steps look like the library's epilogue: a scale, a bias and a residual, and an activation."""
        facts, value = self._facts, product.result
        if product.after:
            return False
        addends = [product.addend] if product.addend else []
        steps = [unit for unit in units if not unit.is_alias]
        for unit in units:
            operands, name = unit.form.operands, unit.form.op_type
            others = [each for each in operands if each is not value]
            if len(others) != len(operands) - 1:
                return False
            is_tanh_gelu = name == "FastGelu" or (name == "Gelu" and unit.form.attributes.get("approximate") == "tanh")
            if name in ("Mul", "Div") and not addends and len(unit.tensors) == 1 and not unit.sizes:
                if name == "Div" and operands[0] is not value:
                    return False
            elif name == "Add" or ((name == "Relu" or is_tanh_gelu) and unit is steps[-1]):
                if not all(isinstance(each, ir.Value) for each in others):
                    return False
                addends += others  # type: ignore[arg-type]  # They are values.
            elif not unit.is_alias:
                return False
            value = unit.outputs[0]
        columns = (1, *(facts.guess(product.result) or ()))[-1]
        biases = [each for each in addends if facts.count(each) == columns == (1, *(facts.guess(each) or ()))[-1]][:1]
        residuals = [each for each in addends if facts.count(each) == facts.count(value) and each not in biases][:1]
        computed = any(self._is_computed_by_region(each) and editing.use_count(each) == 1 for each in residuals)
        return len(biases + residuals) == len(addends) and not computed


def _is_pointwise(unit: Unit) -> bool:
    return unit.kind is Kind.POINTWISE and not unit.has(Trait.BROADCAST) and len(unit.outputs) == 1


def _connected(units: list[Unit], values: set[ir.Value], before: Container[ir.Value]) -> Iterator[Unit]:
    """Those that read none of the values `before` but `values` and each other's."""
    for unit in units:
        if all(value in values or value not in before for _, value in unit.tensors):
            values.update(unit.outputs)
            yield unit
