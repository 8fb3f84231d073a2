"""Sizes that are known only at run time, as polynomials over symbols.

Two sizes compare equal only if they are equal in every run. Whatever a polynomial cannot say becomes a new symbol.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

# Longer expressions become one symbol, so that each node costs constant time.
MAX_TERMS = 8
MAX_DEGREE = 8
MAX_BROADCAST_OPERANDS = 8
MAX_GUESS = 2**40
# Arithmetic on sizes is taken not to overflow int64 while its factors and powers stay below these.
_MAX_SAFE_FACTOR = 2**31
_MAX_SAFE_POWER = 3


@dataclass(frozen=True, eq=False)
class Symbol:
    """An integer that is fixed during one run of its graph.

    `function` and `operands` say how it follows from other sizes, if it does. One that `is_data` may be any integer of
    its type, so arithmetic on it may wrap.
    """

    number: int
    guess: int
    non_negative: bool
    is_data: bool
    function: str | None = None
    operands: tuple[Dim, ...] = ()


Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols with integer factors, in canonical order. Never a plain number."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect(
            (tuple(sorted(left + right, key=lambda symbol: symbol.number)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Polynomial
Dims = tuple[Dim, ...]


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), int(dim)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Polynomial(tuple(sorted(kept, key=lambda term: [symbol.number for symbol in term[0]])))


def dim_of(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), 1),))


def symbol_of(dim: Dim) -> Symbol | None:
    """The symbol, if `dim` is nothing more."""
    (monomial, factor), *others = terms_of(dim)
    return monomial[0] if len(monomial) == 1 and factor == 1 and not others else None


def symbols_in(dim: Dim) -> list[Symbol]:
    return [symbol for monomial, _ in terms_of(dim) for symbol in monomial]


def guess(dim: Dim) -> int:
    return sum(factor * math.prod(symbol.guess for symbol in monomial) for monomial, factor in terms_of(dim))


def non_negative(dim: Dim) -> bool:
    """Whether `dim` is provably zero or more."""
    return all(factor >= 0 and all(s.non_negative for s in monomial) for monomial, factor in terms_of(dim))


def _holds_data(dim: Dim) -> bool:
    return any(symbol.is_data for symbol in symbols_in(dim))


def never_zero(dim: Dim) -> bool:
    def is_positive(symbol: Symbol) -> bool:
        return symbol.function == "UnlessZero" and isinstance(symbol.operands[1], int) and symbol.operands[1] > 0

    return non_negative(dim) and any(factor and all(map(is_positive, each)) for each, factor in terms_of(dim))


def _vanishes_with(dim: Dim, symbol: Symbol, depth: int = 2) -> bool:
    """Whether `dim` is provably zero when `symbol` is."""

    def vanishes(factor: Symbol) -> bool:
        if factor is symbol:
            return True
        follows_operands = depth > 0 and factor.non_negative and factor.function in ("Broadcast", "Min")
        return follows_operands and any(_vanishes_with(operand, symbol, depth - 1) for operand in factor.operands)

    return all(any(map(vanishes, monomial)) for monomial, _ in terms_of(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def replaced(dims: Dims, axis: int, *new: Dim) -> Dims:
    return (*dims[:axis], *new, *dims[axis + 1 :])


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if one is found."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    (symbols, factor), *others = terms_of(divisor)
    if others:
        return None
    terms = []
    for monomial, multiple in terms_of(dividend):
        rest = list(monomial)
        for symbol in symbols:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if multiple % factor:
            return None
        terms.append((tuple(rest), multiple // factor))
    return _collect(terms)


def truncated_quotient(a: int, b: int) -> int:
    """Integer division as ONNX does it, toward zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


class Symbols:
    """Makes the symbols of one model. The same function of the same operands gives the same symbol."""

    def __init__(self) -> None:
        self.count = 0
        self._known: dict[Hashable, Polynomial] = {}
        self._axis_sizes: set[Dim] = set()

    def fresh(self, typical: int, *, key: Hashable = None, signed: bool = False) -> Polynomial:
        """A size about which nothing is known, or any integer if `signed`. Calls with one `key` share it."""
        if key is None:
            return self._make(typical, signed)
        if key not in self._known:
            self._known[key] = self._make(typical, signed)
        return self._known[key]

    def derived(self, function: str, operands: Dims, typical: int, *, signed: bool = False) -> Polynomial:
        key = (function, operands)
        if key not in self._known:
            self._known[key] = self._make(typical, signed, function, operands)
        return self._known[key]

    def _make(self, typical: int, signed: bool, function: str | None = None, operands: Dims = ()) -> Polynomial:
        self.count += 1
        typical = max(-MAX_GUESS if signed else 0, min(typical, MAX_GUESS))
        is_data = any(map(_holds_data, operands)) if function else signed
        return dim_of(Symbol(self.count, typical, not signed, is_data, function, operands))

    def bounded(self, dim: Dim) -> Dim:
        """`dim`, or one symbol for it if it has grown too long."""
        if not isinstance(dim, Polynomial):
            return int(dim)
        if len(dim.terms) <= MAX_TERMS and all(len(m) <= MAX_DEGREE and abs(f) < MAX_GUESS for m, f in dim.terms):
            return dim
        return self.fresh(guess(dim), key=dim, signed=_holds_data(dim) or not non_negative(dim))

    def axis_size(self, dim: Dim) -> Dim:
        """`dim`, as the size that a tensor has. Whatever it was computed from, it is then no longer data."""
        if isinstance(dim, Polynomial):
            dim = self.fresh(guess(dim), key=("size", dim)) if _holds_data(dim) else self.bounded(dim)
            self._axis_sizes.add(dim)
        return dim if isinstance(dim, Polynomial) else int(dim)

    def wrapped(self, dim: Dim, bits: int) -> Dim:
        """What an integer of `bits` bits holds when `dim` is the exact result. The size of an axis fits any."""
        half = 2 ** (bits - 1)
        if not isinstance(dim, Polynomial):
            return (dim + half) % (2 * half) - half
        is_modest = not _holds_data(dim) and all(
            abs(factor) < _MAX_SAFE_FACTOR and all(monomial.count(each) < _MAX_SAFE_POWER for each in monomial)
            for monomial, factor in dim.terms
        )
        if dim in self._axis_sizes or (bits == 64 and (is_modest or symbol_of(dim))):
            return dim
        return self.fresh(guess(dim), key=(bits, dim), signed=True)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if non_negative(a - b):
            return b
        if non_negative(b - a):
            return a
        signed = not (non_negative(a) and non_negative(b))
        return self.derived("Min", _ordered([a, b]), min(guess(a), guess(b)), signed=signed)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if non_negative(a - b):
            return a
        if non_negative(b - a):
            return b
        signed = not (non_negative(a) or non_negative(b))
        return self.derived("Max", _ordered([a, b]), max(guess(a), guess(b)), signed=signed)

    def divide(self, a: Dim, b: Dim) -> Dim:
        """`a / b`, rounded toward zero."""
        if isinstance(a, int) and isinstance(b, int):
            return truncated_quotient(a, b)
        exact = exact_quotient(a, b)
        if exact is not None:
            return exact
        signed = not (non_negative(a) and non_negative(b))
        return self.derived("Div", (a, b), truncated_quotient(guess(a), guess(b) or 1), signed=signed)

    def unless_zero(self, size: Dim, fallback: Dim) -> Dim:
        """`size`, or `fallback` if that is 0: what a Reshape makes of a size in its target."""
        if fallback in (size, 0) or never_zero(size):
            return size
        if any(all(_vanishes_with(fallback, symbol) for symbol in monomial) for monomial, _ in terms_of(size)):
            return size
        if _yields_to(fallback, size) and (symbol := symbol_of(fallback)) and symbol.function == "UnlessZero":
            return fallback
        return self.derived("UnlessZero", (size, fallback), guess(size))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """The size that `a` and `b` broadcast to, in every run where they do."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) and isinstance(b, int):
            raise ValueError(f"sizes {a} and {b} do not broadcast")
        if isinstance(a, int) or _yields_to(b, a):
            return a
        if isinstance(b, int) or _yields_to(a, b):
            return b
        operands = _ordered({*_broadcast_operands(a), *_broadcast_operands(b)})
        if len(operands) > MAX_BROADCAST_OPERANDS:
            operands = _ordered([a, b])
        return self.derived("Broadcast", operands, max(guess(a), guess(b)))


def _ordered(dims: Iterable[Dim]) -> Dims:
    return tuple(sorted(dims, key=lambda dim: [([s.number for s in m], factor) for m, factor in terms_of(dim)]))


def _broadcast_operands(dim: Dim) -> Dims:
    symbol = symbol_of(dim)
    return symbol.operands if symbol and symbol.function == "Broadcast" else (dim,)


def _yields_to(dim: Dim, size: Dim) -> bool:
    """Whether `dim` and `size` can broadcast only to `size`, as `dim` is `size` wherever that is 1."""
    symbol = symbol_of(dim)
    if symbol is not None and symbol.function == "UnlessZero":
        return symbol.operands[0] == size
    if symbol is None or symbol.function != "Min":
        return False
    cap, other = symbol.operands
    return other == size and isinstance(cap, int) and cap >= 1
