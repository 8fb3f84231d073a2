"""Joins each stretch of our nodes into one Engine node. It comes last, once their plans are known to compile."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_ops import dtypes, ops, shapes
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import make_attributes
from ort_ops.indexmap.sizes import Code
from ort_ops.ops import names
from ort_ops.ops.engine import HOST_SLOTS, Computed, Program, Stage
from ort_ops.passes.engines.formulas import Formula, Formulas, Term, needed
from ort_ops.passes.engines.stretches import Member, stretches
from ort_ops.passes.report import Engine
from ort_ops.passes.state import State
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import operator


def form(state: State, *, apart: bool = False, with_bodies: bool = False) -> None:
    """The facts must be fresh, and are stale afterwards. With `apart` each stage stays a node, as a profile needs."""
    model, facts = state.model, state.facts
    if not any(node.domain == ops.DOMAIN for node in editing.all_nodes(model.graph)):
        for graph in reversed(editing.all_graphs(model.graph)):
            _report_stock_nodes(state, graph)
        return
    if facts.believes_scalars and any(facts.rank(value) == 0 for value in model.graph.inputs):
        facts.believes_scalars = False
        shapes.refresh(model, facts)
    _describe_outputs(model.graph, facts)
    formulas, first = Formulas(model, facts), len(state.report.engines)
    # Inner graphs first, since their engines may come to read the sizes of outer tensors.
    for graph in reversed(editing.all_graphs(model.graph)):
        found = stretches(graph, facts, formulas)
        if apart:
            found = [[member] for stretch in found for member in stretch]
        found = [each for each in found if len(each) > 1 or each[0].op.op_type not in ops.OPS]
        state.report.engines[first:first] = _replace(state, graph, found, formulas, with_bodies)
    # A view that is left, or a stage whose types are unknown.
    if any(_is_stray(node) for node in editing.all_nodes(model.graph)):
        inlining.inline_bodies(model, _is_stray)
    inlining.drop_unused_functions(model, [key for key in model.functions if key[0] == ops.DOMAIN])


def _describe_outputs(graph: ir.Graph, facts: Facts) -> None:
    """`get_outputs` gives the sizes that ONNX Runtime infers, and it infers none through our nodes."""
    for value in graph.outputs:
        dims, dtype = facts[value].dims, facts.dtype(value)
        if dims is None or dtype is None or value.producer() is None:
            continue
        shape = ir.Shape([None] * len(dims)) if value.shape is None else value.shape.copy()
        if len(shape) != len(dims):
            continue
        for axis, (declared, dim) in enumerate(zip(list(shape), dims, strict=True)):
            if not isinstance(declared, int):
                shape[axis] = dim if isinstance(dim, int) else declared.value or facts.given_names.get(dim)
        value.type, value.shape = value.type or ir.TensorType(dtype), shape


def _is_stray(node: ir.Node) -> bool:
    return node.domain == ops.DOMAIN and node.op_type in ops.STAGES


def _replace(
    state: State, graph: ir.Graph, found: Sequence[Sequence[Member]], formulas: Formulas, with_bodies: bool
) -> list[Engine]:
    home = {member.node: number for number, stretch in enumerate(found) for member in stretch}
    # The nodes that compute sizes for stages alone go, and only then is it plain what an engine must give out.
    absorbed = {(member.node, position) for each in found for member in each for position in member.computed}
    needless = set()
    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        is_spent = all(use.node in needless or (use.node, use.idx) in absorbed for use in uses)
        if is_spent and node in formulas.nodes and not any(v.is_graph_output() for v in node.outputs):
            needless.add(node)
    readers: dict[ir.Value, set[int]] = {}
    for number, stretch in enumerate(found):
        for value in (value for member in stretch for value in member.measured):
            readers.setdefault(value, set()).add(number)

    def leaves(value: ir.Value, number: int) -> bool:
        others = {home.get(node) for node in value.consumers() if node not in needless} | readers.get(value, set())
        return value.is_graph_output() or bool(others - {number})

    synchronises = any(_may_copy_early(state, inner) for node in graph for inner in editing.subgraphs(node))
    made: list[tuple[ir.Node, list[ir.Value]]] = []
    for number, stretch in enumerate(found):
        results = [value for member in stretch for value in member.node.outputs]
        outputs = [value for value in results if leaves(value, number)] or results[-1:]
        made.append((_engine_node(state, stretch, outputs, formulas, with_bodies, synchronises), outputs))
        graph.insert_after(stretch[-1].node, made[-1][0])
    for node, outputs in made:
        for old, new in zip(outputs, node.outputs, strict=True):
            new.type, shape = ir.TensorType(state.facts.dtype(old)), state.facts.declaration(old, named=False)  # type: ignore[arg-type]
            state.facts[new] = state.facts[old]
            formulas.rename(old, new)
            editing.take_over(old, new)
            new.shape = shape
    operands = [value for node in (*home, *needless) for value in node.inputs if value is not None]
    editing.remove(*home, *needless)
    editing.remove_if_unused(dict.fromkeys(operands))
    if made:
        graph.sort()
    _report_stock_nodes(state, graph)
    return [
        Engine(str(node.name), tuple((editing.label(member.node), member.op.op_type) for member in stretch))
        for (node, _), stretch in zip(made, found, strict=True)
    ]


def _may_copy_early(state: State, inner: ir.Graph) -> bool:
    """If a subgraph has no node on the GPU, ONNX Runtime copies its inputs to the host without waiting for the stream.

    Stock's launches are so slow that the GPU has mostly finished by then. An engine's are not.
    """
    outer = (value for node in inner for value in editing.values_read(node) if value.graph is not inner)
    reads_device = bool(inner.inputs) or not all(map(state.facts.on_host, outer))
    return reads_device and not any(node.domain == ops.DOMAIN for node in inner)


def _report_stock_nodes(state: State, graph: ir.Graph) -> None:
    """Those that depend on the inputs."""
    stock = [node for node in graph if node.domain != ops.DOMAIN and operator(node) != "Constant"]
    running = [node for node in stock if not all(state.facts[value].fixed for value in node.outputs)]
    state.report.stock_nodes += [(editing.label(node), node.op_type) for node in running]


def _engine_node(
    state: State,
    stretch: Sequence[Member],
    outputs: Sequence[ir.Value],
    formulas: Formulas,
    with_body: bool,
    synchronises: bool,
) -> ir.Node:
    results = [value for member in stretch for value in member.node.outputs]
    inner = set(results)
    on_host = list(dict.fromkeys(value for member in stretch for value in member.on_host.values()))
    read = (value for member in stretch for value in (*member.on_device.values(), *member.measured))
    on_device = list(dict.fromkeys(value for value in read if value not in inner))
    numbers = {value: number for number, value in enumerate([*on_device, *results], len(on_host))}
    registers: dict[Term, int] = {}
    stages = []
    for member in stretch:
        terms = [term for array in member.computed.values() for term in array.ravel().tolist()]
        arithmetic: list[Any] = []
        for term in needed(terms, registers):
            if not isinstance(term, Formula):
                arithmetic.append((Code.CONSTANT, term, 0))
            elif isinstance(term.left, ir.Value):
                arithmetic.append((term.code, numbers[term.left], term.right))
            else:
                arithmetic.append((term.code, registers[term.left], registers[term.right]))
            registers[term] = len(registers)
        operands: list[int | Computed | None] = [None] * len(member.node.inputs)
        for position, value in member.on_device.items():
            operands[position] = numbers[value]
        for position, value in member.on_host.items():
            operands[position] = on_host.index(value)
        for position, array in member.computed.items():
            words = tuple(registers[term] for term in array.ravel().tolist())
            operands[position] = Computed(_type_of(state, member.node.inputs[position]), array.shape, words)
        types = tuple(_type_of(state, value) for value in member.node.outputs)
        stages.append(Stage(editing.label(member.node), member.op, tuple(arithmetic), tuple(operands), types))

    program = Program(
        len(on_host), len(on_device), tuple(stages), tuple(numbers[value] for value in outputs), synchronises
    )
    inputs = [*on_host, *[None] * (HOST_SLOTS - len(on_host)), *on_device]
    name = stages[0].name if len(stages) == 1 else state.bodies.names.node(f"{stages[-1].name}/engine")
    attributes = make_attributes({"program": program.encode()})
    node = ir.Node(ops.DOMAIN, names.ENGINE, inputs, attributes, num_outputs=len(outputs), name=name)
    if with_body:
        state.bodies.attach(node, _body(stretch, formulas), inputs, outputs, constant=state.facts.constant)
    return node


def _body(stretch: Sequence[Member], formulas: Formulas) -> list[ir.Node]:
    """The stages, each behind the nodes that compute its sizes."""
    body: dict[ir.Node, None] = {}
    for member in stretch:
        body.update(dict.fromkeys(formulas.makers([member.node.inputs[position] for position in member.computed])))
        body[member.node] = None
    return list(body)


def _type_of(state: State, value: ir.Value | None) -> int:
    return dtypes.ONNX_CODE[dtypes.from_onnx(state.facts[value].dtype or 0)]
