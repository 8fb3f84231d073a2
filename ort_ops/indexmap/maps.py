"""The primitives as index maps: each gives a rule that reads its operands at other indices."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.algebra import broadcast_shape, result_dtype, with_size
from ort_ops.indexmap.index import Bounded, Index, atom_index, bounded, constant_index, coordinates, weighted_sum
from ort_ops.indexmap.lazy import Axes, Band, ElementMap, Hot, Lazy, Reading, Reduction, Scan, Scatter, Strided
from ort_ops.indexmap.nodes import make
from ort_ops.indexmap.scalar import Argument, Buffer, Load, Position, Scalar, Word, below, both, call
from ort_ops.indexmap.sizes import Shape, Size, Traced, indicator, is_empty, is_free, prefer, product, total


@dataclass(frozen=True, eq=False)
class Compaction:
    """The result of `where_index`. Its size depends on the data, so it is an output and never an operand."""

    mask: Lazy
    transposed: bool
    size: Size | None
    fill: int


def stored(buffer: Buffer, shape: Shape) -> Lazy:
    """A contiguous tensor in memory."""
    return Lazy(buffer.dtype, shape, lambda index, when: make(Load, buffer.dtype, buffer, index, when), form=buffer)


def restrided(x: Lazy, shape: Shape, axes: Sequence[tuple[Size, Size]], offset: Size = 0) -> Lazy:
    """Reads `x` at `offset` plus each coordinate times its stride, along `(extent, stride)` axes."""
    if is_empty(shape):
        return _filled(x.dtype, shape, 0)
    if isinstance(x.form, int):
        return dataclasses.replace(x, shape=shape)
    merged = _merged(axes)

    def rule(index: Index, when: Scalar | None) -> Reading:
        if all(prefer(stride == 0) for _, stride in merged):
            return (yield x, constant_index(offset), None)
        positions = coordinates(index, [extent for extent, _ in merged])
        return (
            yield x, weighted_sum([(at, axis[1]) for at, axis in zip(positions, merged, strict=True)], offset), when
        )

    form = Strided(x.form, merged) if isinstance(x.form, Buffer) and prefer(offset == 0) else None
    return Lazy(x.dtype, shape, rule, x.reductions, form)


class IndexMaps:
    """Implements `Algebra`. An element of an empty tensor is asked for only under a false condition."""

    def __init__(self) -> None:
        self.range_checks: list[tuple[Lazy, Size]] = []
        self.written_whole: list[Scan | Scatter] = []  # By kernels of their own, in this order.

    def scalar(self, dtype: DType, word: Size) -> Lazy:
        return _argument(dtype, word) if isinstance(word, Traced) else _filled(dtype, (), word)

    def size(self, size: Size) -> Lazy:
        return _argument(dtypes.INT64, size)

    def known_number(self, x: Lazy) -> float | None:
        if not isinstance(x.form, int):
            return None
        return float(np.array(x.form).astype(dtypes.bits_of(x.dtype)).view(x.dtype).astype(np.float64))

    def iota(self, count: Size) -> Lazy:
        return Lazy(dtypes.INT64, (count,), lambda index, when: make(Position, index))

    def reshape(self, x: Lazy, shape: Shape) -> Lazy:
        return dataclasses.replace(x, shape=shape)

    def transpose(self, x: Lazy, order: Sequence[int]) -> Lazy:
        strides = _strides(x.shape)
        axes = [(x.shape[axis], strides[axis]) for axis in order]
        return restrided(x, tuple(extent for extent, _ in axes), axes)

    def broadcast(self, x: Lazy, shape: Shape) -> Lazy:
        given = (1,) * (len(shape) - len(x.shape)) + x.shape
        alike = [prefer(old == size) for old, size in zip(given, shape, strict=True)]
        if all(alike):
            return self.reshape(x, shape)
        given = tuple(
            size if same and is_free(old) else old for old, size, same in zip(given, shape, alike, strict=True)
        )
        axes = zip(shape, given, alike, _strides(given), strict=True)
        return restrided(
            x, shape, [(size, step if same else step * indicator(old != 1)) for size, old, same, step in axes]
        )

    def slice(self, x: Lazy, axis: int, start: Size, count: Size, step: Size = 1) -> Lazy:
        outer, size, inner = _around(x.shape, axis)
        shape = with_size(x.shape, axis, count)
        if isinstance(x.form, Buffer) and prefer(step == 1):
            # Its rule is built only if it is read: a Split with many outputs needs nothing but their forms.
            def rule(index: Index, when: Scalar | None) -> Reading:
                return (
                    yield restrided(x, shape, [(outer, size * inner), (count * inner, 1)], start * inner), index, when
                )

            return Lazy(x.dtype, shape, rule, form=Band(x.form, outer, size * inner, start * inner, count * inner))
        return restrided(x, shape, [(outer, size * inner), (count, step * inner), (inner, 1)], start * inner)

    def concat(self, parts: Sequence[Lazy], axis: int) -> Lazy:
        shape = with_size(parts[0].shape, axis, total(part.shape[axis] for part in parts))
        filled = [part for part in parts if not prefer(part.shape[axis] == 0)]
        if len(filled) <= 1:
            return (filled or parts)[0]
        extents = _around(shape, axis)

        def rule(index: Index, when: Scalar | None) -> Reading:
            outer, along, inner = _coordinates(index, extents)
            values: list[Scalar] = []
            ends: list[Scalar] = []
            start: Size = 0
            for part in filled:
                size = part.shape[axis]
                inside = both(when, call(dtypes.BOOL, "bit_not", ends[-1])) if ends else when
                if len(values) < len(filled) - 1:
                    ends.append(below(along, start + size))
                    inside = both(inside, ends[-1])
                values.append(
                    (yield part, _joined(outer, bounded(along + -start, size), inner, size, extents[2]), inside)
                )
                start = start + size
            result = values.pop()
            for end, value in zip(reversed(ends), reversed(values), strict=True):
                result = call(value.dtype, "select", end, value, result)
            return result

        return _derived(parts[0].dtype, shape, rule, filled)

    def take(self, x: Lazy, indices: Lazy, axis: int) -> Lazy:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return _gathered(x, indices, axis, shape, indices.count, per_element=False)

    def take_along(self, x: Lazy, indices: Lazy, axis: int) -> Lazy:
        return _gathered(x, indices, axis, indices.shape, indices.shape[axis], per_element=True)

    def pick(self, x: Lazy, shape: Shape, places: Mapping[int, Lazy]) -> Lazy:
        if is_empty(shape):
            return _filled(x.dtype, shape, 0)
        spread = {axis: self.broadcast(place, shape) for axis, place in places.items()}

        def rule(index: Index, when: Scalar | None) -> Reading:
            at = coordinates(index, shape)
            for axis, place in spread.items():
                at[axis] = atom_index(make(Bounded, (yield place, index, when), x.shape[axis]))
            return (yield x, weighted_sum(list(zip(at, _strides(x.shape), strict=True))), when)

        return _derived(x.dtype, shape, rule, [x, *places.values()])

    def scatter(self, x: Lazy, places: Lazy, updates: Lazy, function: str | None) -> Lazy:
        self.written_whole.append(Scatter(x, places, updates, function))
        return Lazy(x.dtype, x.shape, self.written_whole[-1])

    def map(self, function: str, *operands: Lazy) -> Lazy:
        dtype = result_dtype(function, operands)
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return _called(dtype, function, [self.broadcast(operand, shape) for operand in operands])

    def cast(self, x: Lazy, to: DType, saturate: bool = True) -> Lazy:
        return x if x.dtype == to else _called(to, "cast" if saturate else "cast_unsaturated", [x])

    def convert(self, x: Lazy, to: DType) -> Lazy:
        return x if x.dtype == to else _called(to, "convert", [x])

    def reduce(self, function: str, x: Lazy) -> Lazy:
        if prefer(x.shape[-1] == 1):
            return x
        reduction = Reduction(function, x)
        return Lazy(x.dtype, (*x.shape[:-1], 1), reduction, (*x.reductions, reduction))

    def scan(self, x: Lazy, axis: int, to: DType, exclusive: bool, reverse: bool) -> Lazy:
        self.written_whole.append(Scan(x, axis, to, exclusive, reverse))
        return Lazy(to, x.shape, self.written_whole[-1])

    def one_hot(self, indices: Lazy, depth: Size, axis: int, off: Lazy, on: Lazy) -> Lazy:
        outer, inner = product(indices.shape[:axis]), product(indices.shape[axis:])
        classes = self.reshape(self.iota(depth), (depth, 1))
        hot = self.map("select", self.map("equal", self.reshape(indices, (outer, 1, inner)), classes), on, off)
        shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
        return dataclasses.replace(hot, shape=shape, form=Hot(indices, depth, inner, off, on))

    def require_below(self, indices: Lazy, depth: Size) -> None:
        self.range_checks.append((indices, depth))

    def where_index(self, mask: Lazy, transposed: bool, size: Size | None, fill: int) -> list[Compaction]:
        return [Compaction(mask, transposed, size, fill)] * (1 if size is None else 2)


def _filled(dtype: DType, shape: Shape, word: int) -> Lazy:
    return Lazy(dtype, shape, lambda index, when: make(Word, dtype, word), form=word)


def _argument(dtype: DType, word: Size) -> Lazy:
    argument = Argument(word)
    return Lazy(dtype, (), lambda index, when: make(Word, dtype, argument))


def _derived(dtype: DType, shape: Shape, rule: ElementMap, operands: Sequence[Lazy]) -> Lazy:
    return Lazy(dtype, shape, rule, tuple(dict.fromkeys(each for operand in operands for each in operand.reductions)))


def _called(dtype: DType, function: str, operands: Sequence[Lazy]) -> Lazy:
    def rule(index: Index, when: Scalar | None) -> Reading:
        values = []
        for operand in operands:
            values.append((yield operand, index, when))
        return call(dtype, function, *values)

    return _derived(dtype, operands[0].shape, rule, operands)


def _gathered(x: Lazy, indices: Lazy, axis: int, shape: Shape, picks: Size, per_element: bool) -> Lazy:
    if is_empty(x.shape):
        return _filled(x.dtype, shape, 0)
    outer_count, size, inner_count = _around(x.shape, axis)
    limit = Argument(size)

    def rule(index: Index, when: Scalar | None) -> Reading:
        outer, pick, inner = _coordinates(index, (outer_count, picks, inner_count))
        given = yield indices, index if per_element else pick, when
        extent = make(Word, dtypes.INT64, limit)
        position = call(dtypes.INT64, "from_the_front", given, extent)
        inside = call(dtypes.BOOL, "inside", position, extent)
        along = atom_index(make(Bounded, position, size))
        value = yield x, _joined(outer, along, inner, size, inner_count), both(when, inside)
        return value if isinstance(x.form, Buffer) else call(x.dtype, "select", inside, value, make(Word, x.dtype, 0))

    return _derived(x.dtype, shape, rule, [x, indices])


def _strides(shape: Shape) -> list[Size]:
    strides: list[Size] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides


def _merged(axes: Sequence[tuple[Size, Size]]) -> Axes:
    """Without the axes of extent 1, and with neighbours that are contiguous joined."""
    merged: list[tuple[Size, Size]] = []
    for extent, stride in axes:
        if prefer(extent == 1):
            continue
        if merged and prefer(merged[-1][1] == stride * extent):
            extent = extent * merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)


def _around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def _coordinates(index: Index, extents: tuple[Size, Size, Size]) -> list[Index]:
    if prefer(extents[0] == 1):
        return [constant_index(0), *coordinates(index, extents[1:])]
    return coordinates(index, extents)


def _joined(outer: Index, along: Index, inner: Index, size: Size, inner_count: Size) -> Index:
    return weighted_sum([(outer, size * inner_count), (along, inner_count), (inner, 1)])
