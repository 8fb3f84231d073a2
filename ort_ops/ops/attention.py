"""Attention: two matrix products with a softmax between them, and the steps around them, as one stage."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape, checked_shape, common_dtype
from ort_ops.indexmap.index import Index
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.scalar import Position
from ort_ops.indexmap.sizes import Shape, Size, assume, is_empty, product
from ort_ops.ops import table
from ort_ops.ops.base import HostValue, Op, zeros
from ort_ops.ops.fused import MAX_DEVICE_INPUTS, Program, as_data
from ort_ops.ops.standard.formula import Term, term
from ort_ops.ops.standard.reductions import folded
from ort_ops.ops.table import Kind, Step

HOST_SLOTS = 24

# The places of the program's outputs. The keys are `[..., size, keys]`, as the first product takes them.
QUERIES, KEYS, VALUES, SCORES, WEIGHTS, RESULT, FIRST_KEPT = range(7)

Inputs = Sequence[Tensor | HostValue | None]


@dataclass(frozen=True)
class Problem:
    """A call in which every query has one row of scores, so that a kernel need not store them.

    The operands are `[*batch, queries, size]`, `[*batch, keys, size]` and `[*batch, keys, value size]`, of one type,
    which is also the result's. Any length may turn out to be 0.
    """

    queries: Lazy
    keys: Lazy
    values: Lazy
    # From the unscaled float32 sums `[*batch, queries, keys]` to the softmax's operand, of that shape and a float type.
    # It reads the sums at its own index only, and has stock's roundings in it as conversions.
    scores: Callable[[Lazy], Lazy]
    # Whether a row whose softmax is NaN has weights of 0 instead.
    guarded: bool
    # Whether only a row whose scores are all minus infinity has.
    zeroes_shut_rows: bool
    # Of the first output.
    shape: Shape
    _offsets: Lazy

    def offset(self, index: Index) -> Index:
        """Where in the first output the element at a flat index of `[*batch, queries, value size]` belongs."""
        position = Reader().read(self._offsets, index, None)
        assert isinstance(position, Position)
        return position.index


@dataclass(frozen=True)
class Attention(Op):
    """The inputs are `HOST_SLOTS` optional host inputs, and then the device inputs.

    `program` has all the steps but the two products, whose results are its last two device inputs. The first product
    is multiplied by `scale`, and then rounded to the type of its factors, or to float32 if it is `wide`. Between
    `SCORES` and `WEIGHTS` lie only a Softmax of the last axis, casts, reshapes, and the zeroing of rows that
    `Problem` describes. Only reshapes and transposes lead to `RESULT`.

    The outputs from `FIRST_KEPT` on are what the keys and values are made of, such as a new cache or rotated keys. A
    plan may write them first, so that they are computed once. The first `written` of them are outputs of the stage.
    """

    program: str
    scale: float = 1.0
    guarded: bool = False
    written: int = 0
    wide: bool = False
    tf32: bool = False  # Whether float32 factors may be rounded to TensorFloat-32.
    zeroes_shut_rows: bool = False
    spreads: bool = False  # Whether the second product broadcasts along the keys, as an Einsum does.

    host_inputs = tuple(range(HOST_SLOTS))
    max_inputs = HOST_SLOTS + MAX_DEVICE_INPUTS

    def __post_init__(self) -> None:
        super().__post_init__()
        program = _decoded(self.program)
        if program.device_inputs < 2 or not 0 <= self.written <= len(program.outputs) - FIRST_KEPT:
            raise InvalidInput("the program lacks an input or an output of attention.")

    @property
    def output_count(self) -> int:
        return 1 + self.written

    def run(self, t: Algebra, inputs: Inputs) -> list[Tensor]:
        call = _Call(self, t, inputs)
        call.give(0, self._product(_sums(t, call[QUERIES], call[KEYS]), call[QUERIES].dtype))
        weights, values = call[WEIGHTS], call[VALUES]
        if self.spreads:
            (keys,) = broadcast_shape(weights.shape[-1:], values.shape[-2:-1])
            weights = t.broadcast(weights, (*weights.shape[:-1], keys))
            values = t.broadcast(values, (*values.shape[:-2], keys, values.shape[-1]))
        call.give(1, _sums(t, weights, values).to(values.dtype))
        return [call[place] for place in range(RESULT, FIRST_KEPT + self.written)]

    def kept(self, maps: IndexMaps, inputs: Inputs) -> list[Lazy]:
        call = _Call(self, maps, inputs)
        return [call[place] for place in range(FIRST_KEPT, len(call.program.outputs))]

    def problem(self, inputs: Inputs, kept: Sequence[Lazy] = ()) -> Problem | None:
        """None if the call is known to be empty, or is no such problem. `kept` are the stored forms of `self.kept`."""
        maps = _Transposes()
        call = _Call(self, maps, inputs, kept)
        queries, keys, values = call[QUERIES], call[KEYS], call[VALUES]

        def with_sums(sums: Lazy) -> _Call:
            scored = _Call(self, maps, inputs, kept)
            scored.give(0, self._product(Term(maps, sums), queries.dtype))
            return scored

        grid = _product_shape(queries, keys)
        trial = with_sums(zeros(maps, dtypes.FLOAT32, grid))
        scores, weights = trial[SCORES], trial[WEIGHTS]
        if self.spreads and not _equal(weights.shape[-1], values.shape[-2]):
            return None
        *outer, _, width = result = _product_shape(weights, values)
        steps = _between_products(call.program)
        if all(map(_keeps_axes, steps.values())):
            grid = finest = (*result[:-1], weights.shape[-1])  # What broadcasts the scores can broadcast their factors.
        else:
            pairs = [(scores.count, product(grid)), (scores.shape[-1], grid[-1]), (product(outer), product(grid[:-2]))]
            pairs += [(weights.count, product(grid)), *zip(weights.shape[-2:], grid[-2:], strict=True)]
            if not all(_equal(left, right) for left, right in pairs):
                return None
            # Where the products see batch and heads as one axis, a mask that is the same for all heads parts them.
            finest = max([grid, *(trial.shape_of(n) for n in steps if _keeps_axes(steps[n]))], key=len)
            if not (finest is grid or all(map(assume, map(operator.eq, finest[-2:], grid[-2:])))):
                finest = grid
        if values.dtype != queries.dtype or is_empty((*grid, *result)):
            return None
        (*batch, rows, columns), size, rank = grid, queries.shape[-1], len(grid)
        keys = maps.transpose(maps.broadcast(keys, (*batch, size, columns)), [*range(rank - 2), rank - 1, rank - 2])
        factors = maps.broadcast(queries, (*batch, rows, size)), keys, maps.broadcast(values, (*outer, columns, width))
        parted = finest[:-2]
        stacked_queries, keys, values = (maps.reshape(each, (*parted, *each.shape[-2:])) for each in factors)

        maps.made.clear()
        call.give(1, zeros(maps, values.dtype, result))
        shape = call[RESULT].shape
        return Problem(
            stacked_queries,
            keys,
            values,
            lambda sums: maps.reshape(with_sums(maps.reshape(sums, grid))[SCORES], (*parted, rows, columns)),
            self.guarded,
            self.zeroes_shut_rows,
            shape,
            maps.undone(product(shape)),
        )

    def _product(self, sums: Term, factors: DType) -> Tensor:
        return (sums if self.scale == 1 else sums * self.scale).to(dtypes.FLOAT32 if self.wide else factors)


def _equal(left: Size, right: Size) -> bool:
    """Even the last general plan guards it: the other calls are too odd to compile kernels for in advance."""
    return assume(left == right) or bool(left == right)


def _sums(t: Algebra, left: Tensor, right: Tensor) -> Term:
    """MatMul of operands that have two axes at least, in float32 at least."""
    shape = _product_shape(left, right)
    a, b = term(t, left), term(t, right)
    if isinstance(left, np.ndarray):  # The terms of the sums would not fit in memory.
        return Term(t, a.tensor @ b.tensor)
    rank = len(right.shape)
    columns = t.transpose(b.tensor, [*range(rank - 2), rank - 1, rank - 2])
    rows = Term(t, t.reshape(a.tensor, (*left.shape[:-1], 1, left.shape[-1])))
    terms = rows * Term(t, t.reshape(columns, (*right.shape[:-2], 1, right.shape[-1], left.shape[-1])))
    return Term(t, t.reshape(folded(terms, "add").tensor, shape))


def _product_shape(left: Tensor, right: Tensor) -> Shape:
    common_dtype([left, right])
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[-1] != right.shape[-2]:
        raise InvalidInput(f"matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied.")
    return checked_shape((*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))


@functools.lru_cache(maxsize=64)
def _decoded(text: str) -> Program:
    return Program.decode(text, HOST_SLOTS)


def _between_products(program: Program) -> dict[int, Step]:
    """The steps that lead from the first product to the second, by the numbers of their results."""
    first = program.host_inputs + program.device_inputs - 2
    found: dict[int, Step] = {}
    number = first + 2 + len(program.constants)
    for step in program.steps:
        if any(each == first or each in found for each in step.inputs):
            found[number] = step
        number += step.output_count
    return found


def _keeps_axes(step: Step) -> bool:
    return table.OPERATORS[step.op_type].kind in (Kind.POINTWISE, Kind.REDUCTION) or step.op_type == "Identity"


class _Call:
    """Gives the program's outputs by their places, and runs only the steps that they need."""

    def __init__(self, op: Attention, t: Algebra, inputs: Inputs, kept: Sequence[Tensor] = ()) -> None:
        self._t, self.program = t, _decoded(op.program)
        hosts, devices = self.program.host_inputs, self.program.device_inputs - 2
        given: list[Any] = [*inputs[:hosts], *inputs[HOST_SLOTS:]]
        if len(given) != hosts + devices or any(each is None for each in given):
            raise InvalidInput(f"it takes {hosts} host inputs and, from position {HOST_SLOTS}, {devices} others.")
        self._first_product = len(given)
        self._values = dict(enumerate(given))
        self._values.update(enumerate(map(HostValue.of, self.program.constants), len(given) + 2))
        self._values.update(zip(self.program.outputs[FIRST_KEPT:], kept, strict=False))

    def give(self, which: int, result: Tensor) -> None:
        """Supplies the first or the second product."""
        self._values[self._first_product + which] = result

    def shape_of(self, number: int) -> Shape:
        """Of a value that has been computed."""
        return self._values[number].shape

    def __getitem__(self, place: int) -> Tensor:
        program, values, t = self.program, self._values, self._t
        first = self._first_product + 2 + len(program.constants) + sum(step.output_count for step in program.steps)
        wanted, due = {program.outputs[place]}, []
        for step in reversed(program.steps):
            first -= step.output_count
            if any(number in wanted and number not in values for number in range(first, first + step.output_count)):
                wanted.update(number for number in step.inputs if number is not None)
                due.append((first, step))
        for first, step in reversed(due):
            meaning = table.meaning(step.op_type)
            operands = [None if number is None else values[number] for number in step.inputs]
            operands = [each if slot in meaning.host_inputs else as_data(t, each) for slot, each in enumerate(operands)]
            try:
                table.check_dtypes(step.op_type, [None if each is None else each.dtype for each in operands])
                results = meaning.bind(step)(t, operands)
            except InvalidInput as error:
                raise InvalidInput(f"in its {step.op_type} step, {error}") from None
            for number, result in enumerate(results, first):
                values.setdefault(number, result)
        return as_data(t, values[program.outputs[place]])


class _Transposes(IndexMaps):
    """Notes each transpose, so that a chain of them and of reshapes can be followed backwards."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Shape, Sequence[int]]] = []

    def transpose(self, x: Lazy, order: Sequence[int]) -> Lazy:
        result = super().transpose(x, order)
        self.made.append((result.shape, order))
        return result

    def undone(self, count: Size) -> Lazy:
        """For each element of the chain's operand, its offset in the chain's result."""
        offsets = self.iota(count)
        for shape, order in reversed(self.made):
            offsets = super().transpose(self.reshape(offsets, shape), np.argsort(order).tolist())
        return offsets
