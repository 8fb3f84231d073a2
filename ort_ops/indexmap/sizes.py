"""Integers that record the arithmetic done on them, so that planning runs once and is replayed on new shapes.

Planning code treats a `Size` as an int. A `Traced` one appends each operation to its `Trace`, and each comparison
appends a guard for the outcome that it had. The trace is therefore valid for exactly those inputs that pass its guards.
"""

import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias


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


class Trace:
    """A straight-line integer program, recorded while it runs on one input."""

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

    def live_instructions(self) -> list[Instruction]:
        """The guards, the effects and what they depend on, renumbered."""
        live = [instruction.code >= Code.EXPECT_EQUAL for instruction in self.instructions]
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

    def __eq__(self, other: Any) -> bool:
        if other is self or not isinstance(other, int | Traced):
            return other is self
        equal = self.value == value_of(other)
        self.trace.pure(Code.EXPECT_EQUAL if equal else Code.EXPECT_UNEQUAL, 0, self, other)
        return equal

    def __lt__(self, other: "Size") -> bool:
        return self._less(self, other)

    def __gt__(self, other: "Size") -> bool:
        return self._less(other, self)

    def __le__(self, other: "Size") -> bool:
        return not self._less(other, self)

    def __ge__(self, other: "Size") -> bool:
        return not self._less(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def _less(self, left: "Size", right: "Size") -> bool:
        less = value_of(left) < value_of(right)
        self.trace.pure(Code.EXPECT_LESS if less else Code.EXPECT_NOT_LESS, 0, left, right)
        return less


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


def prefer(condition: bool) -> bool:
    return condition


typically = assume = prefer


def is_free(size: Size) -> bool:
    return False


def as_extent(size: Size) -> Size:
    return maximum(size, 1)


def wish_for_multiple(size: Size, multiple: int) -> None:
    pass


def _compute(code: Code, *operands: Size) -> Size:
    value = ARITHMETIC[code](*map(value_of, operands))
    for operand in operands:
        if isinstance(operand, Traced):
            return operand.trace.pure(code, value, *operands)
    return value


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
