"""One pass over a model, subgraphs included, that gives each value its facts."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ort_ops.custom import definition
from ort_ops.errors import OrtOpsError
from ort_ops.graph.editing import subgraphs
from ort_ops.ops.table import entry
from ort_ops.shapes import compute, movement, schemas, user_operators
from ort_ops.shapes.contents import guessed_contents, output_contents
from ort_ops.symbolic.dims import Dim, Dims, guess
from ort_ops.symbolic.facts import Fact, Facts, tensor_dtype
from ort_ops.symbolic.site import TYPICAL_SIZE, Site, Unknown

TYPICAL_BATCH = 8
# The guess for a signal that strided convolutions would otherwise shrink to almost nothing: five seconds of speech.
_TYPICAL_SAMPLES = 80_000
_FEWEST_FRAMES = 8
_MAX_RANK = 64
# Integer constants are read up to this size, which covers the sections of any Split. Others are weights.
_MAX_INTEGER_CONSTANT = 4096
_MAX_OTHER_CONSTANT = 64
# ORT keeps a node on the CPU only if its constant inputs have at most this many elements, and none has these types.
_MAX_HOST_CONSTANT = 100
_DEVICE_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_RULES = {**movement.RULES, **compute.RULES}
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "DequantizeLinear")
# What a rule raises on a node that lacks a fact or is invalid. Reporting an invalid node is left to ORT.
_NO_ANSWER = (Unknown, ArithmeticError, IndexError, TypeError, ValueError)


def infer(model: ir.Model, example_inputs: Mapping[str, np.ndarray] | None = None) -> Facts:
    """The facts of every value in the main graph and its subgraphs. The model is not changed.

    The shapes of `example_inputs` only improve the guesses.
    """
    facts = Facts({name: np.shape(array) for name, array in (example_inputs or {}).items()})
    refresh(model, facts)
    if signals := _longer_signals(model, facts):
        facts.example_shapes = {**facts.example_shapes, **signals}
        refresh(model, facts)
    return facts


def _longer_signals(model: ir.Model, facts: Facts) -> dict[str, tuple[int, ...]]:
    """Better guesses for the inputs that hold waveforms, if the usual one is plainly too short."""
    outputs = (facts[node.outputs[0]].dims for node in model.graph if node.op_type.endswith("Conv") and node.outputs)
    lengths = (dims[-1] for dims in outputs if dims and len(dims) == 3 and not isinstance(dims[-1], int))
    if min(map(guess, lengths), default=_FEWEST_FRAMES) >= _FEWEST_FRAMES:
        return {}
    signals = {}
    for value in model.graph.inputs:
        fact = facts[value]
        is_real = fact.dtype is not None and fact.dtype.is_floating_point()
        if is_real and fact.dims and not isinstance(fact.dims[-1], int) and value.name not in facts.example_shapes:
            signals[str(value.name)] = (*(fact.guess or ())[:-1], _TYPICAL_SAMPLES)
    return signals


def refresh(model: ir.Model, facts: Facts) -> None:
    """Infers `facts` again, after the model was edited."""
    facts.reset(_unused_prefix(model))
    _Inference(model, facts).run()


def _unused_prefix(model: ir.Model) -> str:
    outputs = (value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs)
    inputs = (value for graph in model.graphs() for value in graph.inputs)
    shapes = (value.shape for value in itertools.chain(inputs, outputs) if value.shape is not None)
    names = " ".join({str(dim) for shape in shapes for dim in shape if not isinstance(dim, int)})
    return next(prefix for prefix in (f"size{'_' * n}" for n in itertools.count(1)) if prefix not in names)


def constant_fact(tensor: ir.TensorProtocol) -> Fact:
    dims = tuple(int(dim) for dim in tensor.shape.numpy())
    limit = _MAX_INTEGER_CONSTANT if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) else _MAX_OTHER_CONSTANT
    # Loading a file brings its small tensors in. One that is still external has no known folder.
    in_memory = not isinstance(tensor, ir.ExternalTensor)
    readable = in_memory and math.prod(dims) <= limit and tensor.dtype != ir.DataType.STRING
    return Fact(tensor.dtype, dims, np.array(tensor.numpy()) if readable else None, fixed=True)


def _constant_node_fact(node: ir.Node) -> Fact:
    for name, found in node.attributes.items():
        if name == "value":
            return constant_fact(found.value)
        if name in ("value_int", "value_ints", "value_float", "value_floats"):
            return constant_fact(ir.tensor(np.array(found.value, np.int64 if "int" in name else np.float32)))
    return Fact(tensor_dtype(node.outputs[0]), fixed=True)


def _with_contents(site: Site, outputs: list[Fact]) -> list[Fact]:
    with contextlib.suppress(*_NO_ANSWER):
        arrays = output_contents(site, outputs)
        return [Fact(fact.dtype, fact.dims, array) for fact, array in zip(outputs, arrays, strict=True)]
    if any(fact.host for fact in site.inputs):
        with contextlib.suppress(*_NO_ANSWER):
            arrays = guessed_contents(site, outputs)
            return [replace(fact, guessed_contents=array) for fact, array in zip(outputs, arrays, strict=True)]
    return outputs


class _Inference:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self.model = model
        self.facts = facts
        self.symbols = facts.symbols
        self.opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))
        # Typical sizes by the name that the model gives them. Equal names promise nothing: ORT does not check them.
        self.typical: dict[str, int] = {}

    def run(self) -> None:
        # A name that some input gives to a later axis is no batch size.
        inner = (dim for value in self.model.graph.inputs for dim in tuple(value.shape or ())[1:])
        self.typical = {dim.value: TYPICAL_SIZE for dim in inner if not isinstance(dim, int) and dim.value}
        for value in self.model.graph.inputs:
            example = self.facts.example_shapes.get(value.name or "", ())
            for dim, size in zip(value.shape or (), example, strict=False):
                if not isinstance(dim, int) and dim.value:
                    self.typical[dim.value] = size
        for value in self.model.graph.inputs:
            self.facts[value] = Fact(tensor_dtype(value), self._input_dims(value))
        self._keep_unique_names()
        self._graph(self.model.graph)

    def _keep_unique_names(self) -> None:
        """Some of ORT's fusions compare the names of sizes, so those that state no doubtful equality are kept."""
        axes: dict[str, list[Dim]] = {}
        for value in self.model.graph.inputs:
            for declared, dim in zip(value.shape or (), self.facts[value].dims or (), strict=False):
                if not isinstance(declared, int) and declared.value:
                    axes.setdefault(declared.value, []).append(dim)
        self.facts.given_names = {dims[0]: name for name, dims in axes.items() if len(dims) == 1}

    def _input_dims(self, value: ir.Value) -> Dims | None:
        if value.shape is None or tensor_dtype(value) is None:
            return None
        example = self.facts.example_shapes.get(value.name or "", ())
        dims: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim >= 0:
                dims.append(dim)
                continue
            name = None if isinstance(dim, int) else dim.value
            typical = TYPICAL_BATCH if axis == 0 and len(value.shape) > 1 else TYPICAL_SIZE
            typical = example[axis] if len(example) == len(value.shape) else self.typical.get(name or "", typical)
            if name:
                self.typical.setdefault(name, typical)
            dims.append(self.symbols.fresh(typical))
        return tuple(dims)

    def _graph(self, graph: ir.Graph) -> None:
        # Before IR version 4 every initializer had to be listed as an input, and ORT lets no feed replace it.
        overridable = set(graph.inputs) if self.model.ir_version >= 4 or graph is not self.model.graph else set()
        for value in graph.initializers.values():
            if value not in overridable and value.const_value is not None:
                self.facts[value] = constant_fact(value.const_value)
        for node in graph:
            site = Site(node, self.facts, self.opset)
            if site.op == "Constant":
                self.facts[node.outputs[0]] = _constant_node_fact(node)
                continue
            found = self._control_flow(site) if any(subgraphs(node)) else self._operator(site)
            for position, value in enumerate(node.outputs):
                self.facts[value] = self._completed(found[position] if position < len(found) else Fact(), value, site)

    def _operator(self, site: Site) -> list[Fact]:
        if users := definition.find(site.node.domain, site.node.op_type):
            with contextlib.suppress(OrtOpsError):
                return user_operators.output_facts(users, site.node, self.facts)
        shapes: list[Dims] = []
        if site.op in _RULES:
            with contextlib.suppress(*_NO_ANSWER):
                shapes = [tuple(map(self.symbols.bounded, dims)) for dims in _RULES[site.op](site)]
            if any(isinstance(dim, int) and dim >= 2**63 for dims in shapes for dim in dims):
                shapes = []  # The node will fail, and no file can hold such a size.
        outputs = []
        for position in range(len(site.node.outputs)):
            dtype = None
            with contextlib.suppress(*_NO_ANSWER):
                dtype = schemas.output_dtype(site, position)
            outputs.append(Fact(dtype, shapes[position] if position < len(shapes) else None))
        if len(shapes) >= len(outputs):
            outputs = _with_contents(site, outputs)
        else:
            for position, fact in enumerate(schemas.infer_with_onnx(site)):
                if outputs[position].dims is None:
                    outputs[position] = Fact(outputs[position].dtype or fact.dtype, fact.dims)
        # A chain of Gathers can double the rank at each step.
        outputs = [Fact(fact.dtype) if len(fact.dims or ()) > _MAX_RANK else fact for fact in outputs]
        fixed = self._is_fixed(site)
        host = not fixed and self._is_on_host(site)
        return [replace(fact, host=host, fixed=fixed) for fact in outputs] if host or fixed else outputs

    def _is_fixed(self, site: Site) -> bool:
        if site.op in ("Shape", "Size"):
            dims = site.inputs[0].dims
            return dims is not None and all(isinstance(dim, int) for dim in dims)
        given = [fact for position, fact in enumerate(site.inputs) if site.has(position)]
        return (
            bool(given)
            and not site.node.domain
            and all(f.fixed for f in given)
            and not site.op.startswith(_NEVER_FOLDED)
        )

    def _is_on_host(self, site: Site) -> bool:
        """ORT's rule for moving a node of a CUDA session to the CPU."""
        if site.op in ("Shape", "Size", "MemcpyToHost"):
            return True
        if site.op == "MemcpyFromHost" or "::" in site.op or not any(fact.host for fact in site.inputs):
            return False
        for position, (value, fact) in enumerate(zip(site.node.inputs, site.inputs, strict=True)):
            if value is None:
                continue
            if fact.dtype in _DEVICE_DTYPES:
                return False
            if (fact.fixed and self.facts.count(value) <= _MAX_HOST_CONSTANT) or value.is_graph_input():
                continue
            if not fact.host or position in entry(site.node).host_inputs:
                return False
        return True

    def _control_flow(self, site: Site) -> list[Fact]:
        for graph in subgraphs(site.node):
            # The inputs of a Loop or Scan body stand for the node's last inputs.
            given = [*[Fact()] * len(graph.inputs), *site.inputs][len(site.inputs) :]
            for value, outer in zip(graph.inputs, given, strict=True):
                dtype = outer.dtype if site.op in ("Loop", "Scan") else None
                like = outer.dims if dtype else None
                self.facts[value] = Fact(tensor_dtype(value) or dtype, self._declared_dims(value, like))
            self._graph(graph)
        if site.op == "If":
            branches = [site.attribute(name).outputs for name in ("then_branch", "else_branch")]
            condition = site.inputs[0].constant
            if condition is not None and condition.size == 1:
                branches = [branches[0 if condition.item() else 1]] * 2
            return [self._either(self.facts[a], self.facts[b]) for a, b in zip(*branches, strict=False)]
        if site.op in ("Loop", "Scan"):
            return [Fact(self.facts.dtype(value)) for value in site.attribute("body").outputs[site.op == "Loop" :]]
        return []

    def _either(self, a: Fact, b: Fact) -> Fact:
        if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
            return Fact(a.dtype or b.dtype)
        dims = (
            x if x == y else self.symbols.fresh(max(guess(x), guess(y))) for x, y in zip(a.dims, b.dims, strict=True)
        )
        return Fact(a.dtype or b.dtype, tuple(dims))

    def _completed(self, fact: Fact, value: ir.Value, site: Site) -> Fact:
        """`fact`, with its gaps filled from the model's `value_info`."""
        if fact.dtype is not None and fact.dims is not None:
            return fact
        dims = fact.dims
        # The branches of an If may differ in rank, whatever the model declares.
        if dims is None and site.op != "If":
            dims = self._declared_dims(value, site.inputs[0].dims if site.inputs else None)
        return replace(fact, dtype=fact.dtype or tensor_dtype(value), dims=dims)

    def _declared_dims(self, value: ir.Value, like: Dims | None) -> Dims | None:
        """The declared rank. Nothing enforces the declared sizes and they are often stale, so they are only guesses."""
        if value.shape is None or tensor_dtype(value) is None:
            return None
        dims = []
        for axis, dim in enumerate(value.shape):
            typical = guess(like[axis]) if like and len(like) == len(value.shape) else TYPICAL_SIZE
            dims.append(self.symbols.fresh(dim if isinstance(dim, int) else self.typical.get(dim.value or "", typical)))
        return tuple(dims)
