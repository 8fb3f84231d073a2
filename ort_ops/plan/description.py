"""What is known of a node's inputs before any call, and what follows from equations among their sizes."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ort_ops.dtypes import DType
from ort_ops.symbolic.dims import (
    Dim,
    Dims,
    Polynomial,
    Symbol,
    dim_of,
    guess,
    non_negative,
    product,
    symbols_in,
    terms_of,
)


@dataclass(frozen=True)
class Description:
    """One input. A size or a word is a constant, or a polynomial over symbols whose guesses are typical values.

    An input on the host has constant sizes, and `words` as a `HostValue` has. A plan guards all of this.
    """

    dtype: DType
    shape: Dims
    words: Dims | None = None


Descriptions = tuple[Description | None, ...]


@dataclass(frozen=True)
class Solution:
    """`dim` is `factor * symbol + rest`, so an input tells what `symbol` is once the symbols of `rest` are known."""

    dim: Dim
    symbol: Symbol
    factor: int
    rest: Dim


@functools.lru_cache(maxsize=4096)
def variable(number: int, typical: int, signed: bool = False) -> Polynomial:
    """A free size, or any word if `signed`. Equal arguments give the same one."""
    return dim_of(Symbol(number, typical, not signed, signed))


def normalised(inputs: Sequence[Description | None]) -> Descriptions:
    """The same inputs over symbols that they determine, numbered in order, so that like nodes compare equal."""
    result = tuple(inputs)
    while True:
        known = {solution.symbol for solution in solutions(result)}
        open_dim = next((dim for dim in dims_of(result) if not known.issuperset(symbols_in(dim))), None)
        if open_dim is None:
            break
        # Only its common factor can be kept. It takes a symbol of its own, which every input of that size shares.
        factor = math.gcd(*(factor for _, factor in terms_of(open_dim)))
        own = dim_of(Symbol(-1 - len(known), guess(open_dim) // factor, non_negative(open_dim), False)) * factor
        result = _mapped(result, lambda dim: own if dim == open_dim else dim)  # noqa: B023  # It is called at once.
    symbols = dict.fromkeys(symbol for dim in dims_of(result) for symbol in symbols_in(dim))
    renamed = {each: variable(number, each.guess, not each.non_negative) for number, each in enumerate(symbols)}
    return _mapped(result, lambda dim: substituted(dim, renamed))


def dims_of(inputs: Descriptions) -> Iterator[Dim]:
    return (dim for each in inputs if each is not None for dim in (*each.shape, *(each.words or ())))


def solutions(inputs: Descriptions) -> list[Solution]:
    """How to find each symbol that can be found, in order. The simplest sizes are asked first."""
    dims = sorted(dict.fromkeys(dims_of(inputs)), key=lambda dim: len(symbols_in(dim)))
    found: dict[Symbol, Solution] = {}
    count = -1
    while count < len(found):
        count = len(found)
        for dim in dims:
            for each in _solved(dim):
                if each.symbol not in found and all(symbol in found for symbol in symbols_in(each.rest)):
                    found[each.symbol] = each
    return list(found.values())


def with_zeros(inputs: Descriptions, zeros: Iterable[Dim]) -> Descriptions:
    """The inputs, given that these polynomials are zero: each may remove a symbol."""
    given = {symbol for dim in dims_of(inputs) for symbol in symbols_in(dim)}
    steps: list[dict[Symbol, Dim]] = []
    for zero in zeros:
        dim = functools.reduce(substituted, steps, zero)
        if not given.issuperset(symbols_in(dim)):
            continue
        for each in sorted(_solved(dim), key=lambda each: (each.symbol.non_negative, -each.symbol.number)):
            if all(factor % each.factor == 0 for _, factor in terms_of(each.rest)):
                value = sum(product(map(dim_of, m)) * (factor // -each.factor) for m, factor in terms_of(each.rest))
                if non_negative(value) or not each.symbol.non_negative:
                    steps.append({each.symbol: value})
                    break
    return normalised(_mapped(inputs, lambda dim: functools.reduce(substituted, steps, dim))) if steps else inputs


def with_multiples(inputs: Descriptions, wishes: Iterable[tuple[Polynomial, int]]) -> Descriptions:
    """Those of the inputs in which each polynomial is a multiple of its number, as far as its terms can be."""
    given = {symbol for dim in dims_of(inputs) for symbol in symbols_in(dim)}
    factors: dict[Symbol, int] = {}
    for dim, multiple in wishes:
        lacking = [(symbols, factor) for symbols, factor in dim.terms if factor % multiple]
        if all(symbols and symbols[-1] in given for symbols, _ in lacking):
            for (*_, last), factor in lacking:
                factors[last] = math.lcm(factors.get(last, 1), multiple // math.gcd(factor, multiple))
    scaled = {
        each: dim_of(Symbol(each.number, -(-each.guess // factor), each.non_negative, False)) * factor
        for each, factor in factors.items()
    }
    return normalised(_mapped(inputs, lambda dim: substituted(dim, scaled)))


def _solved(dim: Dim) -> Iterator[Solution]:
    for symbols, factor in terms_of(dim):
        if len(symbols) == 1 and symbols_in(dim).count(symbols[0]) == 1:
            yield Solution(dim, symbols[0], factor, dim - dim_of(symbols[0]) * factor)


def substituted(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    return sum(product(values.get(each, dim_of(each)) for each in symbols) * n for symbols, n in terms_of(dim))


def _mapped(inputs: Descriptions, change: Callable[[Dim], Dim]) -> Descriptions:
    def changed(each: Description) -> Description:
        return Description(each.dtype, tuple(map(change, each.shape)), each.words and tuple(map(change, each.words)))

    return tuple(each and changed(each) for each in inputs)
