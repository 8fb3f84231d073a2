"""Takes the masks out of the expression of an attention score, so that a kernel can look at them apart."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.nodes import Node, make, reachable
from ort_ops.indexmap.scalar import Call, Scalar, Word, call

# A score that is lowered by this much has no weight beside one of the usual size. It is about the lowest float16.
_SHUT = -60000.0
_SINGLE, _BOOL = dtypes.FLOAT32, dtypes.BOOL
_FLOATS = dtypes.HALVES | {_SINGLE}


@dataclass(frozen=True)
class Gate:
    """Where it is `open` it leaves a score as it is. Where it is `shut` it takes the key away. It may be neither."""

    open: Scalar
    shut: Scalar


@dataclass(frozen=True)
class Parts:
    """Where `gate` is open the score is `factor * rest`, but for rounding. `final`: a shut score is minus infinity."""

    gate: Gate | None
    rest: Scalar
    factor: float
    final: bool


def take_apart(score: Scalar, product: Scalar, heads: Collection[Node]) -> Parts:
    """`score` is computed from `product`. Only what is the same for all `heads` becomes a gate."""
    walk = _Walk(score, product, heads)
    rest, factor = walk.opened(score, 1.0)
    final = walk.final and rest is product  # A finite bias may be so low that a kernel's scaling overflows.
    if not walk.gates:
        return Parts(None, rest, factor, final)
    is_open = _all([gate.open for gate in walk.gates])
    plain = _all([call(_BOOL, "bit_or", gate.open, gate.shut) for gate in walk.gates])
    return Parts(Gate(is_open, _all([plain, _not(is_open)])), rest, factor, final)


def single(value: Scalar) -> Scalar:
    return value if value.dtype == _SINGLE else call(_SINGLE, "convert", value)


class _Walk:
    """Goes from the score towards the product, through the steps after which a very low score is still very low."""

    def __init__(self, score: Scalar, product: Scalar, heads: Collection[Node]) -> None:
        self.gates: list[Gate] = []
        self.final = True
        self._scored, self._by_head = dependants(score, [product]), dependants(score, heads)

    def opened(self, node: Scalar, weight: float) -> tuple[Scalar, float]:
        """The node where all gates are open, as a value and a factor. The score is `weight` times the node."""
        node = _unrounded(node)
        if not isinstance(node, Call) or node.dtype not in _FLOATS:
            return single(node), 1.0
        scored = [each for each in node.arguments if each in self._scored]
        others = [each for each in node.arguments if each not in self._scored]
        if len(scored) != 1 or not others or scored[0].dtype != node.dtype:
            return single(node), 1.0
        (inner,), number = scored, _constant(others[-1])
        is_low = number is not None and number * weight <= _SHUT
        match node.function:
            case "multiply" | "divide" if number is not None and 1e-9 < number < 1e9:
                if node.function == "multiply" or inner is node.arguments[0]:
                    by = number if node.function == "multiply" else 1 / number
                    rest, factor = self.opened(inner, weight * by)
                    return rest, factor * by
            case "maximum" if is_low:
                self.final = False
                return self.opened(inner, weight)
            case "select" if is_low and others[0] not in self._by_head:
                self._add_switch(others[0], inner is node.arguments[1], number)
                return self.opened(inner, weight)
            case "add":
                biases = self._biases(others[0], weight)
                rest, factor = self.opened(inner, weight)
                for bias in biases:
                    rest = call(_SINGLE, "add", _times(rest, factor), single(bias))
                    factor = 1.0
                return rest, factor
        return single(node), 1.0

    def _biases(self, term: Scalar, weight: float) -> list[Scalar]:
        """Makes gates of what it can of an added term, and returns the rest."""
        inner = _unrounded(term)
        if _constant(term) == 0:
            return []
        if isinstance(inner, Call) and inner.function == "select" and inner.arguments[0] not in self._by_head:
            condition, *branches = inner.arguments
            for kept, other in (branches, branches[::-1]):
                if (number := _constant(other)) is not None and number * weight <= _SHUT:
                    self._add_switch(condition, kept is branches[0], number)
                    return self._biases(kept, weight)
        if term not in self._by_head:
            self.final = False
            value = single(term)
            shut = call(_BOOL, "less_equal", value, _number(_SHUT / weight))
            self.gates.append(Gate(call(_BOOL, "equal", value, _number(0)), shut))
            return []
        if isinstance(inner, Call) and inner.function == "add":
            return [bias for each in inner.arguments for bias in self._biases(each, weight)]
        return [term]

    def _add_switch(self, condition: Scalar, opens: bool, low: float | None) -> None:
        self.final &= low == -math.inf
        self.gates.append(Gate(condition, _not(condition)) if opens else Gate(_not(condition), condition))


def dependants(root: Node, sources: Collection[Node]) -> set[Node]:
    found = set(sources)
    for node in reachable([root]):
        if not found.isdisjoint(node.operands()):
            found.add(node)
    return found


def _unrounded(node: Scalar) -> Scalar:
    while isinstance(node, Call) and node.function in ("cast", "convert"):
        if not {node.dtype, node.arguments[0].dtype} <= _FLOATS:
            break
        node = node.arguments[0]
    return node


def _constant(node: Scalar) -> float | None:
    if isinstance(node, Word) and isinstance(node.bits, int):
        return _rounded(np.array(node.bits).astype(dtypes.bits_of(node.dtype)).view(node.dtype), dtypes.FLOAT64)
    if isinstance(node, Call) and node.function in ("cast", "convert") and node.dtype in _FLOATS:
        number = _constant(node.arguments[0])
        return None if number is None else _rounded(np.array(number), node.dtype)
    return None


def _rounded(number: np.ndarray, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        return float(number.astype(dtype))


def _number(value: float) -> Scalar:
    return make(Word, _SINGLE, int(np.float32(value).view(np.uint32)))


def _times(value: Scalar, factor: float) -> Scalar:
    return value if factor == 1 else call(_SINGLE, "multiply", value, _number(factor))


def _not(condition: Scalar) -> Scalar:
    return call(_BOOL, "bit_not", condition)


def _all(conditions: list[Scalar]) -> Scalar:
    return functools.reduce(lambda first, second: call(_BOOL, "bit_and", first, second), conditions)
