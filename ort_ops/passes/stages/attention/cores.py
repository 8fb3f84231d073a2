"""Finds what makes a Softmax attention: a product, pointwise work, the softmax, and a second product."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ort_ops.ops.table import Kind
from ort_ops.passes.fusion.units import Unit
from ort_ops.passes.stages.attention.factors import Factor, Product, is_product, product_of
from ort_ops.passes.stages.attention.scope import Scope, Unfit, source

_MOST_SCORE_STEPS = 48
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPES = (ir.DataType.FLOAT, *_HALVES)


class Guard(enum.Enum):
    """The rows whose weights become 0."""

    NONE = enum.auto()
    SHUT_ROWS = enum.auto()  # All their scores are minus infinity.
    NAN_ROWS = enum.auto()  # Their softmax is NaN, for that reason or another.


@dataclass
class Core:
    first: Product
    scores: list[Unit]
    softmax: Unit
    weights: list[Unit]
    guard: Guard
    second: Product  # The weights are on its left.
    store: list[Unit]
    # The steps from the operands, as far as they lead to one in `skipped`.
    leading: list[Unit] = field(default_factory=list)
    # Scalings, which went into `scale`, and casts to and from float32, which the kernel does without.
    skipped: list[Unit] = field(default_factory=list)
    scale: float = 1.0
    dtype: ir.DataType | None = None  # Of the queries, the keys and the values, without those casts.

    @property
    def result(self) -> ir.Value:
        return self.store[-1].outputs[0] if self.store else self.second.result.value

    @property
    def operands(self) -> tuple[Factor, Factor, Factor]:
        return self.first.left, self.first.right, self.second.right

    @property
    def units(self) -> list[Unit]:
        return [*self.leading, *self.scores, self.softmax, *self.weights, *self.store]


def core_of(softmax: Unit, scope: Scope) -> Core | None:
    """None if the Softmax lies between no two products. Raises `Unfit` if it does, but cannot be fused."""
    products = _products_behind(softmax, scope)
    if not products or not _reaches_product(softmax.outputs[0], scope):
        return None
    if list(softmax.form.folded_axes) != [-1]:
        raise Unfit("its softmax is not over the last axis")
    shut = _shut_row_guard(softmax, scope)
    ends = [softmax, *shut[:1]]
    found = next(((node, path) for node in products if (path := _path(node, ends, scope)) is not None), None)
    if found is None:
        raise Unfit("its scores are also needed elsewhere")
    first = product_of(found[0], scope.facts)
    first = first.flipped() if first and not first.result.is_plain else first
    weights, guard, second = _weights(softmax, shut, scope)
    if first is None or not first.result.is_plain or first.spreads or second is None or second.scale != 1:
        raise Unfit("a product is not one of stacks of matrices, with the keys last in the scores")
    core = Core(first, found[1], softmax, weights, guard, second, _store(second.result.value, scope))
    if _enlarges(core, scope):
        raise Unfit("a mask or the values broadcast its scores to a larger shape")
    _peel(core, scope)
    return core


def shared_widenings(softmax: Unit, scope: Scope) -> list[tuple[ir.Node, int]]:
    """The inputs of its first product that are casts to float32, and that other products read too."""
    products = _products_behind(softmax, scope) if _reaches_product(softmax.outputs[0], scope) else []
    found = []
    for product in products[:1]:
        for position, value in enumerate(product.inputs):
            cast = scope.unit(value.producer()) if value and not scope.facts[value].fixed else None
            if value and cast and _widens(cast, scope) and not scope.bindings.awaiting(cast.nodes[0]):
                readers = scope.readers(value)
                found += [(product, position)] * (len(readers) > 1 and all(map(is_product, readers)))
    return found


def lacks_ranks(softmax: ir.Node, scope: Scope) -> bool:
    """Whether only tensors of unknown rank, of which no step is made, lie between the Softmax and two products."""

    def meets_product(neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> bool:
        nodes = [softmax]
        for node in nodes:
            for each in neighbours(node):
                if is_product(each):
                    return True
                if each not in nodes and len(nodes) < _MOST_SCORE_STEPS and None in map(scope.facts.rank, each.outputs):
                    nodes.append(each)
        return False

    if scope.facts.rank(softmax.outputs[0]) is not None:
        return False
    return meets_product(ir.Node.predecessors) and meets_product(ir.Node.successors)


def _is_pointwise(unit: Unit | None) -> bool:
    return unit is not None and unit.kind in (Kind.POINTWISE, Kind.RESHAPE)


def _products_behind(softmax: Unit, scope: Scope) -> list[ir.Node]:
    """The nearest first."""
    products, values = [], [source(softmax)]
    for value in values:
        node = value.producer()
        if node is not None and is_product(node) and scope.may_take(node):
            products.append(node)
        elif (unit := scope.unit(node)) and _is_pointwise(unit) and len(values) < _MOST_SCORE_STEPS:
            values += [each for _, each in unit.tensors if each not in values]
    return products


def _reaches_product(weights: ir.Value, scope: Scope) -> bool:
    values = [weights]
    for value in values:
        for node in scope.readers(value):
            if is_product(node):
                return True
            unit = scope.unit(node)
            if unit and (_is_pointwise(unit) or scope.is_view(unit)) and len(values) < _MOST_SCORE_STEPS:
                values += node.outputs
    return False


def _path(product: ir.Node, ends: list[Unit], scope: Scope) -> list[Unit] | None:
    """All that is computed from the product, if that is pointwise up to `ends`."""
    units: dict[Unit, None] = {}
    values = [product.outputs[0]]
    for value in values:
        if value.is_graph_output() or not scope.readers(value) or len(values) > _MOST_SCORE_STEPS:
            return None
        for unit in map(scope.unit, scope.readers(value)):
            if unit not in ends and unit not in units:
                if unit is None or not _is_pointwise(unit) or value in unit.sizes:
                    return None
                units[unit] = None
                values += unit.outputs
    return sorted(units, key=lambda unit: scope.order[unit.nodes[0]])


def _weights(softmax: Unit, shut: list[Unit], scope: Scope) -> tuple[list[Unit], Guard, Product | None]:
    """The steps to the second product, which start with `shut`, the rows that they zero, and that product."""
    units, guard = list(shut), Guard.SHUT_ROWS if shut else Guard.NONE
    (value,) = [softmax, *shut][-1].outputs
    while True:
        if steps := _nan_guard(value, scope):
            units, guard = [*units, *steps], Guard.NAN_ROWS
        elif (node := scope.only_reader(value)) is None:
            raise Unfit("its weights are also needed elsewhere")
        elif is_product(node) and scope.may_take(node):
            return units, guard, _weighing(node, Factor(value, tuple(range(scope.facts.rank(value) or 0))), scope)
        elif (unit := scope.unit(node)) and (unit.kind is Kind.RESHAPE or _cast_to(unit, scope) in _TYPES):
            units.append(unit)
        else:
            raise Unfit(f"its weights pass through {node.op_type}")
        value = units[-1].outputs[0]


def _weighing(node: ir.Node, weights: Factor, scope: Scope) -> Product | None:
    if any(value and scope.facts.rank(value) is None for value in node.inputs):
        raise Unfit("the rank of its values is not known")
    product = product_of(node, scope.facts)
    return next((each for each in (product, product.flipped()) if each.left == weights), None) if product else None


def _nan_guard(value: ir.Value, scope: Scope) -> list[Unit]:
    """The steps of `Where(IsNaN(value), 0, value)`, if nothing else reads the value."""
    by_type = {node.op_type: scope.unit(node) for node in scope.readers(value)}
    test, choice = by_type.get("IsNaN"), by_type.get("Where")
    if test is None or choice is None or len(scope.readers(value)) != 2 or value.is_graph_output():
        return []
    condition, zero, other = choice.form.operands
    is_guard = condition is test.outputs[0] and other is value and scope.only_reader(condition) is choice.nodes[0]
    return [test, choice] if _is_number(zero, 0) and is_guard else []


def _shut_row_guard(softmax: Unit, scope: Scope) -> list[Unit]:
    """The steps of `Where(ReduceMax(scores) == -inf, 0, weights)`, if nothing else reads what they make."""
    choice = scope.unit(scope.only_reader(softmax.outputs[0]))
    if choice is None or choice.form.op_type != "Where":
        return []
    units = [choice]
    for op_type in ("Equal", "ReduceMax"):
        value = units[0].form.operands[0]
        unit = scope.unit(value.producer()) if isinstance(value, ir.Value) and scope.only_reader(value) else None
        if unit is None or unit.form.op_type != op_type:
            return []
        units.insert(0, unit)
    peak, test = units[0].form, units[1].form
    last = (scope.facts.rank(source(softmax)) or 0) - 1
    is_peak = peak.operands[0] is source(softmax) and peak.keeps_axes and list(peak.folded_axes) in ([-1], [last])
    return (
        units if is_peak and _is_number(test.operands[1], -math.inf) and _is_number(choice.form.operands[1], 0) else []
    )


def _is_number(operand: object, number: float) -> bool:
    return isinstance(operand, np.ndarray) and operand.ndim <= 2 and operand.item() == number


def _store(value: ir.Value, scope: Scope) -> list[Unit]:
    """The reshapes and transposes behind the second product, up to the last transpose: a reshape alone is free."""
    units = _rearranged(value, scope)
    while units and units[-1].is_alias:
        units.pop()
    return units


def _rearranged(value: ir.Value, scope: Scope) -> list[Unit]:
    units = []
    while (unit := scope.unit(scope.only_reader(value))) and (unit.is_alias or unit.form.op_type == "Transpose"):
        units.append(unit)
        (value,) = unit.outputs
    return units


def _enlarges(core: Core, scope: Scope) -> bool:
    """Whether an axis that the scores lack, or have only one of, is typically longer further on."""
    facts = scope.facts
    chain = {core.first.result.value, *(unit.outputs[0] for unit in core.scores)}
    pairs = [
        (facts[value].likely_dims or (), facts.guess(unit.outputs[0]) or ())
        for unit in core.scores
        for _, value in unit.tensors
        if value in chain and unit.kind is Kind.POINTWISE
    ]
    values = core.second.right
    batch = [(facts.guess(values.value) or ())[axis] for axis in values.order[:-2]]
    pairs.append(((facts[core.second.left.value].dims or ())[:-2], tuple(batch)))
    return any(
        size > 1 and dim == 1
        for dims, sizes in pairs
        for dim, size in zip([*reversed(dims), *[1] * len(sizes)], reversed(sizes), strict=False)
    )


def _peel(core: Core, scope: Scope) -> None:
    """Finds the steps to skip, so that the kernel reads its operands as they lie in memory."""
    facts, raw = scope.facts, core.first.result.value
    after: list[Unit] = []
    while (unit := scope.unit(scope.only_reader(raw))) and _factor(unit) is not None:
        after.append(unit)
        (raw,) = unit.outputs
    queries, keys, values = (_leading(each.value, scope) for each in core.operands)
    scalings = [unit for unit in (*queries, *keys, *after) if _factor(unit) is not None]
    scale = core.first.scale * math.prod(_factor(unit) or 1 for unit in scalings)
    core.scale, core.skipped = (scale, scalings) if 1e-30 < scale < 1e30 else (core.first.scale, [])

    # Exporters widen for the sake of the sums, which a kernel has in float32 anyway.
    casts = [_widening(path, core.skipped, scope) for path in (queries, keys, values)]
    narrow = [cast and facts.dtype(source(cast)) for cast in casts]
    tail = _rearranged(core.second.result.value, scope)
    last = scope.unit(scope.only_reader(tail[-1].outputs[0] if tail else core.second.result.value))
    core.dtype = facts.dtype(core.second.right.value)
    given = narrow[0] if narrow[0] and narrow[0] == narrow[1] else facts.dtype(core.first.left.value)
    if casts[2] and last and narrow[2] == given == _cast_to(last, scope):
        core.dtype, core.store = given, [*tail, last]
        core.skipped += [casts[2], last]
    if casts[0] and casts[1] and narrow[0] == narrow[1] == core.dtype:
        core.skipped += [casts[0], casts[1]]
    elif facts.dtype(core.first.left.value) != core.dtype:
        raise Unfit("its two products have different types")
    for path in (queries, keys, values):
        core.leading += path[: max((n + 1 for n, unit in enumerate(path) if unit in core.skipped), default=0)]


def _leading(value: ir.Value, scope: Scope) -> list[Unit]:
    """The views, scalings and casts to float32 that only this operand is made by, the last first."""
    units = []
    while scope.only_reader(value) and (unit := scope.unit(value.producer())) and len(unit.outputs) == 1:
        if scope.facts[value].fixed or not (scope.is_view(unit) or _factor(unit) or _widens(unit, scope)):
            break
        units.append(unit)
        value = source(unit)
    return units


def _widening(path: list[Unit], skipped: list[Unit], scope: Scope) -> Unit | None:
    """The cast, if no arithmetic is left behind it."""
    unit = next((unit for unit in path if unit not in skipped and not scope.is_view(unit)), None)
    return unit if unit and _widens(unit, scope) else None


def _widens(unit: Unit, scope: Scope) -> bool:
    return _cast_to(unit, scope) == ir.DataType.FLOAT and scope.facts.dtype(source(unit)) in _HALVES


def _cast_to(unit: Unit, scope: Scope) -> ir.DataType | None:
    is_cast = unit.form.op_type == "Cast" and len(unit.tensors) == 1
    return scope.facts.dtype(unit.outputs[0]) if is_cast else None


def _factor(unit: Unit) -> float | None:
    """What the step multiplies a tensor by, if that is a positive constant."""
    if unit.form.op_type not in ("Mul", "Div") or len(unit.tensors) != 1:
        return None
    position, value = unit.tensors[0]
    constant = unit.form.operands[1 - position]
    if not isinstance(constant, np.ndarray) or constant.ndim > (unit.site.facts.rank(value) or 0):
        return None
    number = float(constant.astype(np.float64).item())
    if not 0 < number < math.inf:
        return None
    return number if unit.form.op_type == "Mul" else None if position else 1 / number
