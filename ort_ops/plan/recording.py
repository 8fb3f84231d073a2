"""Plans: what one run of an operator did, recorded so that it can be done again for other sizes and addresses."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ort_ops.codegen import schedule
from ort_ops.codegen.kernel import Launch
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.sizes import ARITHMETIC, Code, Instruction, Shape, Size, Trace, product, value_of
from ort_ops.ops import Op
from ort_ops.plan import signature


class Function:
    """A kernel, which stays loaded for as long as this object lives."""

    def __init__(self, handle: int) -> None:
        self.handle = handle


class Machine(Protocol):
    """`codegen.kernel.Device` in plain integers."""

    memory_bytes: int

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int: ...

    def scratch(self, size_bytes: int) -> int: ...

    def mailbox(self) -> int: ...

    def function(self, name: str, source: str) -> Function: ...

    def launch(self, function: Function, blocks: int, shared_bytes: int, words: Sequence[int]) -> None: ...

    def wait(self) -> tuple[int, int]: ...


_OPERATORS = {Code.ADD: "+", Code.SUBTRACT: "-", Code.MULTIPLY: "*", Code.DIVIDE: "//", Code.MODULO: "%"}
_FAILURES = {Code.EXPECT_EQUAL: "!=", Code.EXPECT_UNEQUAL: "==", Code.EXPECT_LESS: ">=", Code.EXPECT_NOT_LESS: "<"}


@dataclass(frozen=True, eq=False)
class Plan:
    """A guard that fails may come after outputs were allocated or kernels launched. Starting again is safe, because
    the guards on the outputs' shapes come before their allocation, and no kernel changes an input.

    An OUTPUT's literal is its position, and a LAUNCH's is a place in `functions`.
    """

    instructions: Sequence[Instruction]
    functions: Sequence[Function]
    output_dtypes: dict[int, DType]

    def encode(self) -> list[int]:
        """The form that the bridge runs: for each instruction its code, literal, register count and registers."""
        words: list[int] = []
        for code, literal, registers in self.instructions:
            words += [code, self.functions[literal].handle if code is Code.LAUNCH else literal, len(registers)]
            words += registers
        return words

    @functools.cached_property
    def replay(self) -> Callable[[Sequence[int], Machine], bool]:
        """Runs the plan on a signature, and says whether its guards held.

        It is compiled to Python, which is several times faster than a loop over the instructions, and what follows
        from the signature alone is remembered. Only integers that the trace recorded go into that source.
        """
        late: dict[int, Instruction] = {}
        early: dict[int, Instruction] = {}
        for number, each in enumerate(self.instructions):
            (late if each.code >= Code.OUTPUT or not late.keys().isdisjoint(each.registers) else early)[number] = each
        shared = sorted({register for each in late.values() for register in each.registers} - late.keys())
        names = "".join(f"r{register:d}, " for register in shared)
        lines = [
            "def prepare(*words):",
            *(f"  {_statement(f'r{number}', each)}" for number, each in early.items()),
            f"  return ({names})",
            "def replay(words, machine):",
            "  if (known := prepare(*words)) is False: return False",
            f"  ({names}) = known",
            *(f"  {_statement(f'r{number}', each)}" for number, each in late.items()),
            "  return True",
        ]
        scope: dict[str, Any] = {code.name: function for code, function in ARITHMETIC.items()}
        scope.update(functions=self.functions, dtypes=self.output_dtypes)
        exec("\n".join(lines), scope)
        scope["prepare"] = functools.lru_cache(maxsize=8)(scope["prepare"])
        return scope.pop("replay")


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
        return f"machine.launch(functions[{literal}], {names[0]}, {names[1]}, [{', '.join(names[2:])}])"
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


def record(op: Op, words: Sequence[int], machine: Machine) -> Plan:
    """Runs `op` on the inputs of a signature."""
    recorder = _Recorder(machine)
    places = itertools.count()

    def take() -> Size:
        place = next(places)
        return recorder.trace.pure(Code.WORD, int(words[place]), literal=place)

    schedule.run(op, signature.operands(take), recorder)
    return Plan(recorder.trace.live_instructions(), recorder.functions, recorder.output_dtypes)


class _Recorder:
    """Implements `Device`: does each thing, and notes it."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.trace = Trace()
        self.functions: list[Function] = []
        self.output_dtypes: dict[int, DType] = {}

    def output(self, position: int, dtype: DType, shape: Shape) -> Size:
        # ONNX Runtime's arena would answer a hopeless request by taking all free memory the next time that it grows.
        if product(shape) > self._machine.memory_bytes // dtype.itemsize:
            raise InvalidInput(
                f"output {position} of shape {shape} is too large to allocate on this GPU. Check the sizes asked for."
            )
        self.output_dtypes[position] = dtype
        address = self._machine.output(position, dtype, tuple(map(value_of, shape)))
        return self.trace.effect(Code.OUTPUT, address, *shape, literal=position)

    def scratch(self, size_bytes: Size) -> Size:
        return self.trace.effect(Code.SCRATCH, self._machine.scratch(value_of(size_bytes)), size_bytes)

    def mailbox(self) -> Size:
        return self.trace.effect(Code.MAILBOX, self._machine.mailbox())

    def launch(self, launch: Launch) -> None:
        function = self._machine.function(launch.name, launch.source)
        operands = (launch.blocks, launch.shared_bytes, *launch.words)
        blocks, shared_bytes, *words = map(value_of, operands)
        self._machine.launch(function, blocks, shared_bytes, words)
        self.trace.effect(Code.LAUNCH, 0, *operands, literal=len(self.functions))
        self.functions.append(function)

    def wait(self) -> tuple[Size, Size]:
        first, second = self._machine.wait()
        self.trace.effect(Code.WAIT, 0)
        return self.trace.effect(Code.MAIL, first, literal=0), self.trace.effect(Code.MAIL, second, literal=1)
