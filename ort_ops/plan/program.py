"""A plan as plain data, and its replay in Python. It holds no address and no handle, so it can be stored."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ort_ops.dtypes import DType
from ort_ops.indexmap.sizes import ARITHMETIC, Code, Instruction, Routine
from ort_ops.schedule.choices import Candidates

Mail = tuple[int, int]


class KernelSource(NamedTuple):
    name: str
    source: str


class Machine(Protocol):
    """What a replay asks for: `codegen.kernel.Device` in plain integers. It gives memory aligned to 16 bytes."""

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int: ...

    def scratch(self, size_bytes: int) -> int: ...

    def mailbox(self) -> int: ...

    def launch(self, function: Any, blocks: int, threads: int, shared_bytes: int, words: Sequence[int]) -> None: ...

    def call(self, routine: Routine, words: Sequence[int]) -> None: ...

    def wait(self) -> Mail: ...


_OPERATORS = {Code.ADD: "+", Code.SUBTRACT: "-", Code.MULTIPLY: "*", Code.DIVIDE: "//", Code.MODULO: "%"}
_FAILURES = {Code.EXPECT_EQUAL: "!=", Code.EXPECT_UNEQUAL: "==", Code.EXPECT_LESS: ">=", Code.EXPECT_NOT_LESS: "<"}


@dataclass(frozen=True, eq=False)
class Plan:
    """A guard that fails may come after outputs were allocated or kernels launched. Starting again is safe, because
    the guards on the outputs' shapes come before their allocation, and no kernel changes an input.

    An OUTPUT's literal is its position, a LAUNCH's is a place in `kernels`, and a CALL's is a `Routine`.
    """

    instructions: Sequence[Instruction]
    kernels: Sequence[KernelSource]
    output_dtypes: dict[int, DType]
    # By key, what each choice point of its schedules may take, the default first.
    candidates: Candidates = field(default_factory=dict)

    def is_like(self, other: "Plan") -> bool:
        """Whether both are made of the same steps, and so fit the same calls."""
        return self.instructions == other.instructions and self.kernels == other.kernels

    @property
    def never_waits(self) -> bool:
        return all(each.code is not Code.WAIT for each in self.instructions)

    def encode(self, handles: Sequence[int]) -> bytes:
        """The form that the bridge runs, in int64 words: two counts, of the words that follow and of the instructions,
        and then for each instruction its code, literal, register count and registers.
        """
        early, late = self._parts()
        renumbered = {number: place for place, number in enumerate([*early, *late])}
        words: list[int] = []
        for code, literal, registers in (*early.values(), *late.values()):
            words += [code, handles[literal] if code is Code.LAUNCH else literal, len(registers)]
            words += [renumbered[register] for register in registers]
        try:
            return struct.pack(f"{2 + len(words)}q", len(words), len(renumbered), *words)
        except struct.error:  # A constant is beyond int64, so only Python can replay it.
            return _NEVER_FITS.encode(())

    def _parts(self) -> tuple[dict[int, Instruction], dict[int, Instruction]]:
        """What follows from the signature alone, and the rest. A plan that does not fit mostly does nothing at all."""
        late: dict[int, Instruction] = {}
        early: dict[int, Instruction] = {}
        for number, each in enumerate(self.instructions):
            (late if each.code >= Code.OUTPUT or not late.keys().isdisjoint(each.registers) else early)[number] = each
        return early, late

    @functools.cached_property
    def replay(self) -> Callable[[Sequence[int], Machine, Sequence[Any]], bool]:
        """Runs the plan on a signature, with what the machine launches for each kernel. Says whether the guards held.

        It is compiled to Python, which is several times faster than a loop over the instructions, and what follows
        from the signature alone is remembered. Only integers that the trace recorded go into that source.
        """
        early, late = self._parts()
        shared = sorted({register for each in late.values() for register in each.registers} - late.keys())
        names = "".join(f"r{register:d}, " for register in shared)
        lines = [
            "def prepare(*words):",
            *(f"  {_statement(f'r{number}', each)}" for number, each in early.items()),
            f"  return ({names})",
            "def replay(words, machine, functions):",
            "  if (known := prepare(*words)) is False: return False",
            f"  ({names}) = known",
            *(f"  {_statement(f'r{number}', each)}" for number, each in late.items()),
            "  return True",
        ]
        scope: dict[str, Any] = {code.name: function for code, function in ARITHMETIC.items()}
        scope["dtypes"], scope["routines"] = self.output_dtypes, tuple(Routine)
        exec("\n".join(lines), scope)
        scope["prepare"] = functools.lru_cache(maxsize=8)(scope["prepare"])
        return scope.pop("replay")


_NEVER_FITS = Plan([Instruction(Code.CONSTANT, 0, ()), Instruction(Code.EXPECT_UNEQUAL, 0, (0, 0))], (), {})


def _statement(result: str, instruction: Instruction) -> str:
    code, literal = instruction.code, int(instruction.literal)
    names = [f"r{register:d}" for register in instruction.registers]
    if code in _FAILURES:
        return f"if {names[0]} {_FAILURES[code]} {names[1]}: return False"
    if code in _OPERATORS:
        return f"{result} = {names[0]} {_OPERATORS[code]} {names[1]}"
    if code in ARITHMETIC:
        return f"{result} = {code.name}({', '.join(names)})"
    if code is Code.LAUNCH:
        return f"machine.launch(functions[{literal}], {', '.join(names[:3])}, [{', '.join(names[3:])}])"
    if code is Code.CALL:
        return f"machine.call(routines[{literal}], [{', '.join(names)}])"
    expression = {
        Code.CONSTANT: f"{literal}",
        Code.WORD: f"words[{literal}]",
        Code.OUTPUT: f"machine.output({literal}, dtypes[{literal}], ({''.join(name + ', ' for name in names)}))",
        Code.SCRATCH: f"machine.scratch({', '.join(names)})",
        Code.MAILBOX: "machine.mailbox()",
        Code.WAIT: "mail = machine.wait()",
        Code.MAIL: f"mail[{literal}]",
    }[code]
    return f"{result} = {expression}"
