"""Finds patterns of nodes. A pattern is written like the graph that it finds, and stands for that graph's result.

    x = ANY.named("x")
    swish = op("Mul", x, maybe("Mul", x, SCALAR) >> op("Sigmoid"))
    match = swish.find(node, facts)

The operands of Add, Mul and the like match in either order, and `a | b` matches either pattern. `a >> op(...)` makes
`a` the first operand, which nothing else may read. A value that is given as an operand may have other readers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.symbolic.facts import Facts

_COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Xor", "Equal"])


class Match(NamedTuple):
    facts: Facts
    is_private: Callable[[ir.Value], bool]
    values: Mapping[Hashable, ir.Value]
    """By the names in the pattern."""
    nodes: tuple[ir.Node, ...]
    """Each once, and after those that it reads."""


def has_one_use(value: ir.Value) -> bool:
    return editing.use_count(value) == 1 and not value.is_graph_output()


@dataclass(frozen=True)
class Pattern:
    """Any value. The subclasses narrow that down."""

    name: Hashable = None
    tests: tuple[Callable[[ir.Value, Match], Any], ...] = ()

    def named(self, name: Hashable) -> Pattern:
        """Puts the value into `Match.values`. All parts with one name must match the same value."""
        return replace(self, name=name)

    def where(self, test: Callable[[ir.Value, Match], Any]) -> Pattern:
        """Adds a condition. It is given the value, and the match up to there."""
        return replace(self, tests=(*self.tests, test))

    def private(self) -> Pattern:
        """Nothing else may read the value."""
        return self.where(lambda value, match: match.is_private(value))

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(options=(self, other))

    def __rshift__(self, reader: _Op) -> Pattern:
        return replace(reader, operands=(self, *reader.operands), piped=True)

    def matches(self, node: ir.Node, facts: Facts, is_private: Callable[..., bool] = has_one_use) -> Iterator[Match]:
        """Each way in which the pattern ends in `node`. Optional nodes and earlier alternatives are preferred."""
        return self._match(node.outputs[0], Match(facts, is_private, {}, ())) if node.outputs else iter(())

    def find(self, node: ir.Node, facts: Facts, is_private: Callable[..., bool] = has_one_use) -> Match | None:
        return next(self.matches(node, facts, is_private), None)

    @functools.cached_property
    def ends(self) -> frozenset[str] | None:
        """The types that its last node may have. None if it needs no node."""
        return None

    def _match(self, value: Any, match: Match) -> Iterator[Match]:
        if self.name in match.values:
            ways: Any = [match] * (match.values[self.name] is value)
        elif self.ends is None or (value and (node := value.producer()) and node.op_type in self.ends):
            ways = self._ways(value, match)
        else:
            return
        for found in ways:
            if all(test(value, found) for test in self.tests):
                yield found if self.name is None else found._replace(values={**found.values, self.name: value})

    def _ways(self, value: ir.Value | None, match: Match) -> Iterator[Match]:
        if (value is None) == (self is ABSENT):
            yield match


@dataclass(frozen=True)
class _Either(Pattern):
    options: tuple[Pattern, ...] = ()

    @functools.cached_property
    def ends(self) -> frozenset[str] | None:
        first, second = (option.ends for option in self.options)
        return first and second and first | second

    def _ways(self, value: ir.Value | None, match: Match) -> Iterator[Match]:
        for option in self.options:
            yield from option._match(value, match)


@dataclass(frozen=True)
class _Op(Pattern):
    types: frozenset[ir.OperatorIdentifier] = frozenset()
    operands: tuple[Pattern, ...] = ()
    piped: bool = False
    # How many such nodes in a row an optional one stands for, at most. 0 for one that must be there.
    times: int = 0

    @functools.cached_property
    def ends(self) -> frozenset[str] | None:
        own = frozenset(op_type for _, op_type, _ in self.types)
        earlier = (*self.operands, ANY)[0].ends if self.times else own
        return earlier and own | earlier

    @functools.cached_property
    def _present(self) -> tuple[Pattern, ...]:
        """The operands, for where the node is there."""
        first, *others = self.operands or (ANY | ABSENT,)
        first = replace(self, name=None, tests=(), times=self.times - 1) if self.times > 1 else first
        return first.private() if self.piped else first, *others

    def _ways(self, value: ir.Value | None, match: Match) -> Iterator[Match]:
        node = None if value is None else value.producer()
        if node is not None and node.op_identifier() in self.types:
            for inputs in (node.inputs, node.inputs[::-1]) if node.op_type in _COMMUTATIVE else (node.inputs,):
                for found in _match_all(self._present, inputs, match):
                    yield found if node in found.nodes else found._replace(nodes=(*found.nodes, node))
        if self.times:
            yield from (*self.operands, ANY)[0]._match(value, match)


def _match_all(patterns: Sequence[Pattern], values: Sequence[ir.Value | None], match: Match) -> Iterator[Match]:
    first, *others = patterns
    for found in first._match(values[0] if values else None, match):
        yield from _match_all(others, values[1 : len(patterns)], found) if others else [found]


def op(types: str, *operands: Pattern) -> _Op:
    """An output of a node of one of the `types`, such as "Gelu|com.microsoft::Gelu". Further inputs may be anything."""
    names = (name.rpartition("::") for name in types.split("|"))
    return _Op(types=frozenset((domain, op_type, "") for domain, _, op_type in names), operands=operands)


def maybe(types: str, *operands: Pattern, times: int = 1) -> _Op:
    """The first operand, after up to `times` such nodes in a row."""
    return replace(op(types, *operands), times=times)


ANY = Pattern()
ABSENT = Pattern()
"""An optional input that is not given."""
FIXED = ANY.where(lambda value, match: match.facts[value].fixed)
"""Computed from constants alone."""
SCALAR = FIXED.where(lambda value, match: match.facts.count(value) == 1)
