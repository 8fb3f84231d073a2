"""One pass over a model, subgraphs and called functions included, that gives each value its facts.

Proofs start from constants and from the main graph's inputs, whose shapes ORT checks, and go through the rules of the
operators' table. Any other shape that a model declares is a guess, since ORT at most warns of a stale one.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops import ops
from ort_ops.custom import definition
from ort_ops.errors import OrtOpsError
from ort_ops.graph.bodies import op_of
from ort_ops.graph.copying import copy_call
from ort_ops.graph.editing import all_graphs, all_nodes, subgraphs
from ort_ops.ops.table import entry
from ort_ops.shapes import inputs, placement, user_operators
from ort_ops.shapes.one_node import constant_fact, constant_node_fact, own_facts, table_facts
from ort_ops.symbolic.dims import Dims, guess, replaced
from ort_ops.symbolic.facts import Fact, Facts, tensor_dtype
from ort_ops.symbolic.site import TYPICAL_SIZE, Site, Unknown, normal_axis

# Functions that each call the next twice grow without bound. Past these limits, a call proves nothing.
_MAX_CALLED_NODES = 200_000
_MAX_CALL_DEPTH = 16
# How often a loop's body may refute what was assumed of its states, before nothing is.
_MAX_REFUTATIONS = 3
# The domain's operators that have shape rules. The others are inferred through their bodies.
_ALONE = ops.OPS.keys() - {"Fused"}


def infer(model: ir.Model, example_inputs: Mapping[str, np.ndarray] | None = None) -> Facts:
    """The facts of every value in the main graph and its subgraphs. The model is not changed.

    The shapes of `example_inputs` only improve the guesses.
    """
    facts = Facts(model.graph, {name: np.shape(array) for name, array in (example_inputs or {}).items()})
    refresh(model, facts)
    if signals := inputs.longer_signals(model, facts):
        facts.example_shapes = {**facts.example_shapes, **signals}
        refresh(model, facts)
    return facts


def refresh(model: ir.Model, facts: Facts) -> None:
    """Infers `facts` again, after the model was edited."""
    facts.reset(_unused_prefix(model))
    _Inference(model, facts).run()


def _unused_prefix(model: ir.Model) -> str:
    outputs = (value for node in all_nodes(model.graph) for value in node.outputs)
    formals = (value for graph in all_graphs(model.graph) for value in graph.inputs)
    shapes = (value.shape for value in itertools.chain(formals, outputs) if value.shape is not None)
    names = " ".join({str(dim) for shape in shapes for dim in shape if not isinstance(dim, int)})
    return next(prefix for prefix in (f"size{'_' * n}" for n in itertools.count(1)) if prefix not in names)


def _form(fact: Fact) -> Fact:
    """The type and shape alone."""
    return Fact(fact.dtype, fact.dims, guessed_dims=fact.guessed_dims)


def _identity(fact: Fact) -> Hashable:
    arrays = (fact.contents, fact.guessed_contents)
    contents = (x if x is None else tuple(x.ravel()) if x.dtype == object else x.tobytes() for x in arrays)
    return fact.dtype, fact.dims, fact.guessed_dims, fact.host, fact.fixed, *contents


class _Inference:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self.model = model
        self.facts = facts
        self.symbols = facts.symbols
        self.opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))
        # Typical sizes by the name that the model gives them. Equal names promise nothing: ORT does not check them.
        self.typical: dict[str, int] = {}
        self.call_depth = self.called_nodes = 0
        self.results: dict[Hashable, list[Fact]] = {}
        # Kept while an outer loop is inferred again, so that nested loops cost no more than their depth.
        self.refutations: Counter[ir.Node] = Counter()
        self.changes_rank: set[ir.Value] = set()

    def run(self) -> None:
        self.typical = inputs.describe(self.model.graph, self.facts)
        self._graph(self.model.graph)
        self.facts.host_reads_feed = placement.host_reads_feed(self.model.graph, self.facts)

    def _graph(self, graph: ir.Graph) -> None:
        # Before IR version 4 every initializer had to be listed as an input, and ORT lets no feed replace it.
        overridable = set(graph.inputs) if self.model.ir_version >= 4 or graph is not self.model.graph else set()
        for value in graph.initializers.values():
            if value not in overridable and value.const_value is not None:
                self.facts[value] = constant_fact(value.const_value)
        self._nodes(graph)

    def _nodes(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            self.called_nodes += bool(self.call_depth)
            site = Site(node, self.facts, self.opset)
            if site.op == "Constant":
                self.facts[node.outputs[0]] = constant_node_fact(node)
                continue
            branches = bool(subgraphs(node))
            found = self._control_flow(site) if branches else self._operator(site)
            flags: dict[str, Any] = {"fed": True} if branches else placement.flags(site)
            for position, value in enumerate(node.outputs):
                fact = found[position] if position < len(found) else Fact()
                self.facts[value] = replace(self._completed(fact, value, site), **flags)

    def _operator(self, site: Site) -> list[Fact]:
        with contextlib.suppress(OrtOpsError):
            node = site.node
            users = definition.find(node.domain, node.op_type)
            if users and (found := user_operators.output_facts(users, node, self.facts)):
                return found
            if node.domain == ops.DOMAIN and node.op_type in _ALONE and site.has(0) and site.inputs[0].dtype:
                return own_facts(op_of(node), site)
        if "::" in site.op and (function := self.model.functions.get(site.node.op_identifier())) is not None:
            return self._call(site, function)
        return table_facts(site, self.model.opset_imports.get(site.node.domain, self.opset))

    def _call(self, site: Site, function: ir.Function) -> list[Fact]:
        """ORT puts a function's nodes in the place of its call, so a copy of them is inferred there."""
        if self.call_depth == _MAX_CALL_DEPTH or self.called_nodes > _MAX_CALLED_NODES:
            return []
        # Like layers call one body of ours on like inputs. These bodies refer to no attribute.
        key = function, *map(_identity, site.inputs)
        is_shared = site.node.domain == ops.DOMAIN and site.node.op_type in ("Fused", *ops.STAGES)
        if is_shared and key in self.results:
            return self.results[key]
        symbol_count = self.symbols.count
        stand_ins = [value and ir.Value() for value in site.node.inputs]
        for stand_in, fact in zip(stand_ins, site.inputs, strict=True):
            if stand_in:
                self.facts[stand_in] = fact
        nodes, results = copy_call(function, stand_ins, site.node)
        for value in (value for node in nodes for value in node.outputs):
            value.type = None  # What a function says of its values need not hold for every call.
        self.call_depth += 1
        self._nodes(nodes)
        self.call_depth -= 1
        found = [_form(self.facts[value]) for value in results]
        if is_shared and self.symbols.count == symbol_count:  # A new symbol may stand for a size of this call alone.
            self.results[key] = found
        return found

    def _control_flow(self, site: Site) -> list[Fact]:
        body, is_scan = site.attribute("body"), site.op == "Scan" and self.opset >= 9
        if isinstance(body, ir.Graph) and (len(body.inputs) >= 2 if site.op == "Loop" else is_scan):
            return self._loop(site, body)
        for graph in subgraphs(site.node):
            self._body(graph, [], site)
        if site.op != "If":
            return []
        branches = [site.attribute(name).outputs for name in ("then_branch", "else_branch")]
        condition = site.inputs[0].constant
        if condition is not None and condition.size == 1:
            branches = [branches[0 if condition.item() else 1]] * 2
        return [self._either(site, self.facts[a], self.facts[b]) for a, b in zip(*branches, strict=False)]

    def _body(self, graph: ir.Graph, given: list[Fact], site: Site) -> None:
        for position, value in enumerate(graph.inputs):
            fact = given[position] if position < len(given) else Fact()
            self.facts[value] = replace(self._completed(fact, value, site), fed=True)
        self._graph(graph)

    def _either(self, site: Site, a: Fact, b: Fact) -> Fact:
        if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
            return Fact(a.dtype or b.dtype, guessed_dims=a.likely_dims)
        dims = (x if x == y else site.some_size(max(guess(x), guess(y))) for x, y in zip(a.dims, b.dims, strict=True))
        return Fact(a.dtype or b.dtype, tuple(dims))

    def _loop(self, site: Site, body: ir.Graph) -> list[Fact]:
        """Proves by induction that the states keep their shapes, or else their ranks."""
        if site.op == "Loop":
            # ORT makes these two a scalar or a vector of one, as the body declares them. The condition is a state.
            counter, condition = (None if v.shape is None else (1,) * bool(len(v.shape)) for v in body.inputs[:2])
            before, after = [Fact(ir.DataType.INT64, counter)], []
            initial = [Fact(ir.DataType.BOOL, condition), *site.inputs[2:]]
        else:
            count = len(site.inputs) - site.attribute("num_scan_inputs", 0)
            axes = site.attribute("scan_input_axes") or itertools.repeat(0)
            before, initial, after = [], site.inputs[:count], list(map(_scanned, site.inputs[count:], axes))
        formals = body.inputs[len(before) :]
        while True:
            states = [self._assumed(site, fact, formal) for fact, formal in zip(initial, formals, strict=False)]
            self._body(body, [*before, *states, *after], site)
            refuted = False
            for state, formal, result in zip(states, formals, body.outputs, strict=False):
                dims = self.facts[result].dims
                if state.dims is not None and (dims is None or len(dims) != len(state.dims)):
                    self.changes_rank.add(formal)
                    refuted = True
                elif state.dims not in (None, dims) and not self.refutations[site.node]:
                    refuted = True
            if not refuted:
                break
            self.refutations[site.node] += 1
        # Without an iteration, ORT shapes a stacked output by its own inference.
        stacked = [self.facts[value] for value in body.outputs[len(states) :]]
        return [
            *(self._assumed(site, *each) for each in list(zip(initial, formals, strict=False))[len(before) :]),
            *(Fact(fact.dtype, guessed_dims=fact.guess and (inputs.TYPICAL_BATCH, *fact.guess)) for fact in stacked),
        ]

    def _assumed(self, site: Site, initial: Fact, formal: ir.Value) -> Fact:
        """The most that is not yet refuted of a loop's state."""
        refutations = self.refutations[site.node]
        if initial.dims is None or formal in self.changes_rank or refutations >= _MAX_REFUTATIONS:
            return Fact(initial.dtype, guessed_dims=initial.likely_dims)
        return Fact(initial.dtype, tuple(map(site.some_size, initial.dims)) if refutations else initial.dims)

    def _completed(self, fact: Fact, value: ir.Value, site: Site) -> Fact:
        """`fact`, with the declared type, which ORT enforces, and with a guess if its rank is unknown."""
        if fact.dtype is not None and fact.dims is not None:
            return fact
        dtype, likely = fact.dtype or tensor_dtype(value), fact.guessed_dims
        like = site.inputs[0].likely_dims if site.inputs and 0 not in entry(site.node).host_inputs else None
        if dtype is not None and likely is None:
            likely = like if value.shape is None else self._declared_dims(value.shape, like)
        return replace(fact, dtype=dtype, guessed_dims=likely)

    def _declared_dims(self, shape: ir.Shape, like: Dims | None) -> Dims:
        dims = []
        for axis, dim in enumerate(shape):
            typical = guess(like[axis]) if like and len(like) == len(shape) else TYPICAL_SIZE
            dims.append(self.symbols.fresh(dim if isinstance(dim, int) else self.typical.get(dim.value or "", typical)))
        return tuple(dims)


def _scanned(fact: Fact, axis: int) -> Fact:
    """What one iteration of a Scan gets of an input."""
    with contextlib.suppress(Unknown):
        if fact.dims is not None:
            return Fact(fact.dtype, replaced(fact.dims, normal_axis(axis, len(fact.dims))))
    return Fact(fact.dtype)
