"""Integers that record the arithmetic done on them, so that planning runs once and is replayed on new shapes.

Planning code treats a `Size` as an int. A `Traced` one appends each operation to its `Trace`. In a specialised trace
each comparison appends a guard for the outcome that it had, so the trace is valid for exactly the inputs that pass its
guards. A general trace proves what it can, and leaves any other comparison `Open` for the code that asked:

- `if`, `and`, `not` and `in` *require* an answer, and add a guard. That suits a check of the input.
- `prefer` and `typically` add none, where only speed depends on the answer.
- `assume` adds one only in the plans that another follows.
- `choose` and `indicator` compute with both outcomes.
"""

import operator
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from ort_ops.indexmap.general import GeneralTrace


class Code(IntEnum):
    """The instruction set of a trace. runtime/bridge/bridge.h has the same list."""

    CONSTANT = 0
    WORD = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    MODULO = 6
    MINIMUM = 7
    MAXIMUM = 8
    LOG2_CEILING = 9
    POWER_OF_TWO = 10
    RECIPROCAL = 11
    EXPECT_EQUAL = 12
    EXPECT_UNEQUAL = 13
    EXPECT_LESS = 14
    EXPECT_NOT_LESS = 15
    OUTPUT = 16
    SCRATCH = 17
    MAILBOX = 18
    LAUNCH = 19
    WAIT = 20
    MAIL = 21
    CALL = 22
    REFUSE = 23


class Routine(IntEnum):
    """What a CALL runs in one of NVIDIA's libraries. The C file of each says what its words mean."""

    PRODUCT = 0
    CONVOLUTION = 1
    COPY = 2


class Instruction(NamedTuple):
    """Sets the register whose number is the instruction's position."""

    code: Code
    literal: int
    registers: tuple[int, ...]


def _reciprocal(divisor: int, bits: int) -> int:
    multiplier = -(-(1 << (bits - 1 + (divisor - 1).bit_length())) // divisor)
    return multiplier - (1 << 64) if multiplier >> 63 else multiplier


ARITHMETIC: dict[Code, Callable[..., int]] = {
    Code.ADD: operator.add,
    Code.SUBTRACT: operator.sub,
    Code.MULTIPLY: operator.mul,
    Code.DIVIDE: operator.floordiv,
    Code.MODULO: operator.mod,
    Code.MINIMUM: min,
    Code.MAXIMUM: max,
    Code.LOG2_CEILING: lambda count: (count - 1).bit_length(),
    Code.POWER_OF_TWO: lambda bits: 1 << bits,
    Code.RECIPROCAL: _reciprocal,
}


_OPPOSITES = {Code.EXPECT_EQUAL: Code.EXPECT_UNEQUAL, Code.EXPECT_LESS: Code.EXPECT_NOT_LESS}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


class Trace:
    """A straight-line integer program, recorded while it runs on one input."""

    is_general = False

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._known: dict[Instruction, Traced] = {}

    def effect(self, code: Code, value: int, *operands: "Size", literal: int = 0) -> "Traced":
        """Records an instruction that is never merged with an equal one."""
        return self._append(Instruction(code, literal, tuple(map(self._register, operands))), value)

    def pure(self, code: Code, value: int, *operands: "Size", literal: int = 0) -> "Traced":
        instruction = Instruction(code, literal, tuple(map(self._register, operands)))
        known = self._known.get(instruction)
        if known is None:
            known = self._known[instruction] = self._append(instruction, value)
        return known

    def compute(self, code: Code, *operands: "Size") -> "Size":
        return self.pure(code, ARITHMETIC[code](*map(value_of, operands)), *operands)

    def compare(self, code: Code, left: "Size", right: "Size") -> "Condition":
        """`code` is EXPECT_EQUAL or EXPECT_LESS."""
        a, b = value_of(left), value_of(right)
        holds = a == b if code is Code.EXPECT_EQUAL else a < b
        self.pure(code if holds else _OPPOSITES[code], 0, left, right)
        return holds

    def multiple(self, size: "Traced", factor: int) -> "Size":
        """Takes in a word or the result of an effect. A general trace guards that it is a multiple of `factor`."""
        return size

    def wish(self, size: "Traced", multiple: int) -> None:
        pass

    def show(self, size: "Traced") -> str:
        """How a message gives a size."""
        return repr(size.value)

    def live_instructions(self, roots: Set[int] = frozenset()) -> list[Instruction]:
        """The guards, the effects and what they depend on, renumbered. Or else `roots` and what they depend on."""
        wanted = roots or {
            n for n, instruction in enumerate(self.instructions) if instruction.code >= Code.EXPECT_EQUAL
        }
        live = [position in wanted for position in range(len(self.instructions))]
        for position in reversed(range(len(live))):
            if live[position]:
                for register in self.instructions[position].registers:
                    live[register] = True
        renumbered: dict[int, int] = {}
        kept: list[Instruction] = []
        for position, (code, literal, registers) in enumerate(self.instructions):
            if live[position]:
                renumbered[position] = len(kept)
                kept.append(Instruction(code, literal, tuple(renumbered[register] for register in registers)))
        return kept

    def _append(self, instruction: Instruction, value: int) -> "Traced":
        self.instructions.append(instruction)
        return Traced(self, len(self.instructions) - 1, value)

    def _register(self, size: "Size") -> int:
        return (size if isinstance(size, Traced) else self.pure(Code.CONSTANT, size, literal=size)).register


class Traced:
    """An integer with a value in this run, and a register that holds it in a replay.

    It hashes as its value, so a dictionary that finds an equal key also records the guard that they are equal.
    """

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    def __add__(self, other: "Size") -> "Size":
        return self if is_literal(other, 0) else _compute(Code.ADD, self, other)

    def __mul__(self, other: "Size") -> "Size":
        if is_literal(other, 0):
            return 0
        return self if is_literal(other, 1) else _compute(Code.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Size") -> "Size":
        return self if is_literal(other, 0) else _compute(Code.SUBTRACT, self, other)

    def __rsub__(self, other: int) -> "Size":
        return _compute(Code.SUBTRACT, other, self)

    def __neg__(self) -> "Size":
        return 0 - self

    def __floordiv__(self, other: "Size") -> "Size":
        return self if is_literal(other, 1) else _compute(Code.DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _compute(Code.DIVIDE, other, self) if other else 0

    def __mod__(self, other: "Size") -> "Size":
        return 0 if other is self or is_literal(other, 1) else _compute(Code.MODULO, self, other)

    def __rmod__(self, other: int) -> "Size":
        return _compute(Code.MODULO, other, self) if other else 0

    def __eq__(self, other: Any) -> "Condition":  # type: ignore[override]  # An Open serves as a bool.
        if other is self or not isinstance(other, int | Traced):
            return other is self
        return self.trace.compare(Code.EXPECT_EQUAL, self, other)

    def __ne__(self, other: Any) -> "Condition":  # type: ignore[override]  # An Open serves as a bool.
        return _negated(self == other)

    def __lt__(self, other: "Size") -> "Condition":
        return self.trace.compare(Code.EXPECT_LESS, self, other)

    def __gt__(self, other: "Size") -> "Condition":
        return self.trace.compare(Code.EXPECT_LESS, other, self)

    def __le__(self, other: "Size") -> "Condition":
        return _negated(self > other)

    def __ge__(self, other: "Size") -> "Condition":
        return _negated(self < other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return self.trace.show(self)


@dataclass(frozen=True, eq=False)
class Open:
    """A comparison that holds for some sizes of a general trace. `code` is the guard that says that it does."""

    trace: "GeneralTrace"
    code: Code
    left: "Size"
    right: "Size"
    typical: bool

    def negated(self) -> "Open":
        return Open(self.trace, _OPPOSITES[self.code], self.left, self.right, not self.typical)

    def __bool__(self) -> bool:
        return self.trace.require(self)


Condition: TypeAlias = bool | Open
Size: TypeAlias = int | Traced
Shape: TypeAlias = tuple[Size, ...]


def value_of(size: Size) -> int:
    """The value in this run, with no guard: for messages and for effects that are recorded separately."""
    return size.value if isinstance(size, Traced) else size


def pinned(size: Size) -> int:
    """The value, with a guard that it stays the same."""
    if isinstance(size, Traced):
        size.trace.pure(Code.EXPECT_EQUAL, 0, size, size.value)
    return value_of(size)


def is_literal(size: Size, value: int) -> bool:
    """Whether `size` is `value` in every replay. Records nothing."""
    return not isinstance(size, Traced) and size == value


def is_free(size: Size) -> bool:
    """Whether `size` belongs to a general trace, and is no constant there."""
    return isinstance(size, Traced) and size.trace.is_general


def prefer(condition: Condition) -> bool:
    """Whether a condition that allows a shortcut is known to hold."""
    return not isinstance(condition, Open) and condition


def typically(condition: Condition) -> bool:
    """Whether it holds at the typical sizes. Either answer must give the right result at any."""
    return condition.typical if isinstance(condition, Open) else condition


def assume(condition: Condition) -> bool:
    """`prefer`, for a condition so likely that a plan may guard it and leave the other calls to the last one."""
    return condition.trace.assume(condition) if isinstance(condition, Open) else condition


def choose(condition: Condition, then: Size, otherwise: Size) -> Size:
    """One of two sizes. A plan that assumes takes the typical one, and the last plan computes which."""
    if isinstance(condition, Open):
        return condition.trace.choose(condition, then, otherwise)
    return then if condition else otherwise


def indicator(condition: Condition) -> Size:
    """1 if it holds, and else 0."""
    return condition.trace.indicator(condition) if isinstance(condition, Open) else int(condition)


def is_empty(shape: Iterable[Size]) -> bool:
    """Whether a tensor is known to be. Index maps also take one that turns out to be."""
    return any(prefer(size == 0) for size in shape)


def as_extent(size: Size) -> Size:
    """A count that is safe to divide by, and is `size` unless that is 0. Any size of a general trace is."""
    return size if is_free(size) else maximum(size, 1)


def clamped(size: Size, low: Size, high: Size | None = None) -> Size:
    """`high` wins if the bounds cross. A size that is typically within is assumed so, unless it is a fixed length."""
    for bound, is_within, function in ((low, operator.ge, maximum), (high, operator.le, minimum)):
        if bound is None:
            break
        assumable = is_free(size) or (is_free(bound) and isinstance(size, int) and size <= 1)
        if not (assumable and typically(is_within(size, bound)) and assume(is_within(size, bound))):
            size = function(size, bound)
    return size


def assume_kept(sizes: Shape, given: Shape) -> None:
    """Of two shapes of one tensor, pairs off the free sizes that are typically equal and no factor of the other."""

    def unmatched(these: Shape, those: Shape) -> list[Size]:
        return [size for size in these if is_free(size) and not prefer(product(those) % size == 0)]

    spare = unmatched(given, sizes)
    for size in unmatched(sizes, given):
        place = next((place for place, old in enumerate(spare) if typically(size == old)), None)
        if place is not None:
            assume(size == spare.pop(place))


def wish_for_multiple(size: Size, multiple: int) -> None:
    """Notes that a faster general plan could be had for the calls where `size` is one."""
    if isinstance(size, Traced):
        size.trace.wish(size, multiple)


def _negated(condition: Condition) -> Condition:
    return condition.negated() if isinstance(condition, Open) else not condition


def _compute(code: Code, *operands: Size) -> Size:
    for operand in operands:
        if isinstance(operand, Traced):
            return operand.trace.compute(code, *operands)
    return ARITHMETIC[code](*operands)


def minimum(left: Size, right: Size) -> Size:
    """`min` without a guard."""
    return _compute(Code.MINIMUM, left, right)


def maximum(left: Size, right: Size) -> Size:
    """`max` without a guard."""
    return _compute(Code.MAXIMUM, left, right)


def log2_ceiling(count: Size) -> Size:
    return _compute(Code.LOG2_CEILING, count)


def power_of_two(bits: Size) -> Size:
    return _compute(Code.POWER_OF_TWO, bits)


def reciprocal(divisor: Size, bits: int) -> Size:
    """The m for which `n // divisor == (2 * n * m >> bits) >> log2_ceiling(divisor)` for all n below 2^(bits - 1)."""
    return _compute(Code.RECIPROCAL, divisor, bits)


def ceiling_divide(size: Size, divisor: Size) -> Size:
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    return ceiling_divide(size, multiple) * multiple


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result
