"""Index expressions, and the simplification that lets a chain of index maps collapse into one.

An index is a weighted sum of atoms, each of which lies in `[0, extent)`. Division takes the sum apart where it can,
and makes `Digit` atoms where it cannot; adding digits of one number joins them again.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ort_ops.indexmap.nodes import Node, make
from ort_ops.indexmap.sizes import Size, is_free, maximum, minimum, prefer


class Atom(Node):
    extent: Size


Terms = tuple[tuple[Atom, Size], ...]


@dataclass(eq=False)
class Index(Node):
    terms: Terms
    offset: Size

    def operands(self) -> Iterable[Node]:
        return (atom for atom, _ in self.terms)

    @functools.cached_property
    def low(self) -> Size:
        return sum((_signed(weight)[0] * (atom.extent - 1) for atom, weight in self.terms), self.offset)

    @functools.cached_property
    def high(self) -> Size:
        return sum((_signed(weight)[1] * (atom.extent - 1) for atom, weight in self.terms), self.offset)

    def __add__(self, other: "Index | Size") -> "Index":
        if isinstance(other, Index):
            return affine(self.terms + other.terms, self.offset + other.offset)
        return affine(self.terms, self.offset + other)

    def __mul__(self, factor: Size) -> "Index":
        return weighted_sum([(self, factor)])


@dataclass(eq=False)
class Axis(Atom):
    """A coordinate that a schedule provides, as C text. An unrolled one counts a thread's items or lanes."""

    text: str
    extent: Size
    variation: int
    unrolled: bool

    def own_variation(self) -> int:
        return self.variation


@dataclass(eq=False)
class Digit(Atom):
    """`number // divisor`, modulo `extent` if it `wraps`. The number is not negative."""

    number: Index
    divisor: Size
    extent: Size
    wraps: bool

    def operands(self) -> Iterable[Node]:
        return (self.number,)


@dataclass(eq=False)
class Bounded(Atom):
    """An index, or an int64 scalar, that lies in `[0, extent)` wherever it matters. Elsewhere its loads are masked."""

    value: Node
    extent: Size

    def operands(self) -> Iterable[Node]:
        return (self.value,)


def _signed(weight: Size) -> tuple[Size, Size]:
    """Its negative and its positive part."""
    if is_free(weight):
        return minimum(weight, 0), maximum(weight, 0)
    return (weight, 0) if weight < 0 else (0, weight)


def constant_index(offset: Size) -> Index:
    return make(Index, (), offset)


def atom_index(atom: Atom) -> Index:
    return make(Index, ((atom, 1),), 0)


def axis(text: str, extent: Size, variation: int = 0) -> Index:
    return atom_index(make(Axis, text, extent, variation, False))


def unrolled_axis(text: str, extent: int, variation: int) -> Index:
    return atom_index(make(Axis, text, extent, variation, True)) if extent > 1 else constant_index(0)


def weighted_sum(parts: Sequence[tuple[Index, Size]], offset: Size = 0) -> Index:
    terms = [(atom, weight * factor) for index, factor in parts for atom, weight in index.terms]
    return affine(terms, sum((index.offset * factor for index, factor in parts), offset))


def affine(terms: Iterable[tuple[Atom, Size]], offset: Size) -> Index:
    weights: dict[Atom, Size] = {}
    for atom, weight in terms:
        weights[atom] = weights.get(atom, 0) + weight
    ordered = sorted((term for term in weights.items() if not prefer(term[1] == 0)), key=lambda term: term[0].serial)
    digits = [(atom, weight) for atom, weight in ordered if isinstance(atom, Digit)]
    for low, weight in digits:
        for high, high_weight in digits if low.wraps else ():
            if high is low or high.number is not low.number:
                continue
            if prefer(high.divisor == low.divisor * low.extent) and prefer(high_weight == weight * low.extent):
                joined = _digit(low.number, low.divisor, low.extent * high.extent if high.wraps else None)
                rest = [term for term in ordered if term[0] is not low and term[0] is not high]
                rest += [(atom, inner * weight) for atom, inner in joined.terms]
                return affine(rest, offset + joined.offset * weight)
    return make(Index, tuple(ordered), offset)


def divide(index: Index, divisor: Size) -> tuple[Index, Index]:
    """The quotient, rounded down, and the remainder."""
    if prefer(divisor == 1):
        return index, constant_index(0)
    if vector := split_vector(index, divisor):
        vectors, width, lane = vector
        quotient, remainder = divide(vectors, divisor // width)
        return quotient, remainder * width + lane
    quotient, remainder = _separate(index, divisor, split_atoms=True)
    if prefer(remainder.high < divisor):
        return quotient, remainder
    quotient, remainder = _separate(index, divisor, split_atoms=False)
    return quotient + _digit(remainder, divisor, None), _digit(remainder, 1, divisor)


def coordinates(index: Index, extents: Sequence[Size]) -> list[Index]:
    """The row-major coordinates of a flat index that is in range."""
    result = []
    for extent in reversed(extents[1:]):
        index, coordinate = divide(index, extent)
        result.append(coordinate)
    return [index, *reversed(result)] if extents else []


def bounded(index: Index, extent: Size) -> Index:
    """`index`, with the promise that it is used only where it lies in `[0, extent)`."""
    if prefer(index.low >= 0) and prefer(index.high < extent):
        return index
    if vector := split_vector(index, extent):
        vectors, width, lane = vector
        return bounded(vectors, extent // width) * width + lane
    return atom_index(make(Bounded, index, extent))


def split_vector(index: Index, boundary: Size) -> tuple[Index, Size, Index] | None:
    """Writes `index` as `vectors * width + lane`, if no vector straddles a multiple of `boundary`."""
    for lane, step in index.terms:
        if isinstance(lane, Axis) and lane.unrolled and prefer(step == 1):
            width = lane.extent
            others = [term for term in index.terms if term[0] is not lane]
            if all(prefer(size % width == 0) for size in (boundary, index.offset, *(weight for _, weight in others))):
                vectors = affine(((atom, weight // width) for atom, weight in others), index.offset // width)
                return vectors, width, atom_index(lane)
    return None


def _separate(index: Index, divisor: Size, split_atoms: bool) -> tuple[Index, Index]:
    """Writes `index` as `whole * divisor + rest`, where `rest` is not negative."""
    whole: list[tuple[Index, Size]] = []
    rest: list[tuple[Index, Size]] = []
    for atom, weight in index.terms:
        alone = atom_index(atom)
        if prefer(weight % divisor == 0):
            whole.append((alone, weight // divisor))
        elif split_atoms and prefer(weight >= 0) and prefer(divisor % weight == 0):
            whole.append((_digit(alone, divisor // weight, None), 1))
            rest.append((_digit(alone, 1, divisor // weight), weight))
        else:
            rest.append((alone, weight))
    remainder = weighted_sum(rest, index.offset)
    carry = remainder.low // divisor
    if prefer(carry == 0):
        return weighted_sum(whole), remainder
    return weighted_sum(whole, carry), remainder + -(carry * divisor)


def _digit(number: Index, divisor: Size, extent: Size | None) -> Index:
    """`number // divisor`, modulo `extent` if there is one."""
    if len(number.terms) == 1 and isinstance(inner := number.terms[0][0], Digit) and number is atom_index(inner):
        if not inner.wraps:
            return _digit(inner.number, inner.divisor * divisor, extent)
        if prefer(inner.extent % (divisor if extent is None else divisor * extent) == 0):
            return _digit(inner.number, inner.divisor * divisor, inner.extent // divisor if extent is None else extent)
    reach = number.high // divisor + 1
    wraps = extent is not None and not prefer((reach - 1) // extent == 0 if is_free(extent) else reach <= extent)
    count = extent if wraps and extent is not None else reach
    if prefer(count == 1):
        return constant_index(0)
    if not wraps and prefer(divisor == 1):
        return number
    return atom_index(make(Digit, number, divisor, count, wraps))
