"""Fused: a region of steps that runs as one kernel."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.ops import table
from ort_ops.ops.base import HostValue, Ints, Op, build_op, checked_attribute
from ort_ops.ops.one_hot import OneHot
from ort_ops.ops.table import Kind, Step, Trait
from ort_ops.ops.where_index import WhereIndex

__all__ = ["HOST_SLOTS", "MAX_DEVICE_INPUTS", "MAX_STEPS", "Fused", "Program", "Step", "Widened"]

HOST_SLOTS = 8
MAX_DEVICE_INPUTS = 128
MAX_REGION_OUTPUTS = 128
MAX_STEPS = 512
MAX_STEP_OPERANDS = 8192  # The inputs and outputs of all steps together.
MAX_PROGRAM_CHARACTERS = 1 << 20
# The most elements of a host input or constant that a step can use as data: each becomes a kernel argument.
MAX_INLINE_ELEMENTS = 16


@dataclass(frozen=True, eq=False)
class Program:
    """Values are numbered: host inputs, device inputs, constants, and then the outputs of each step in turn."""

    host_inputs: int
    device_inputs: int
    constants: tuple[np.ndarray, ...]
    steps: tuple[Step, ...]
    outputs: Ints

    def encode(self) -> str:
        """The stored form: JSON, with each constant as its ONNX type, its shape and the words of a `HostValue`."""
        constants = [HostValue.of(np.asarray(constant)) for constant in self.constants]
        stored = {
            "host_inputs": self.host_inputs,
            "device_inputs": self.device_inputs,
            "constants": [[dtypes.ONNX_CODE[each.dtype], each.shape, each.words] for each in constants],
            "steps": [[each.op_type, each.inputs, dict(each.attributes), each.output_count] for each in self.steps],
            "outputs": self.outputs,
        }
        return json.dumps(stored, separators=(",", ":"), sort_keys=True)

    @classmethod
    def decode(cls, text: str, host_slots: int = HOST_SLOTS) -> "Program":
        """Reads a stored program, and refuses one that is malformed."""
        if len(text) > MAX_PROGRAM_CHARACTERS:
            raise InvalidInput(f"the program is longer than the limit of {MAX_PROGRAM_CHARACTERS} characters.")
        try:
            stored = json.loads(text)
            program = cls(
                checked_attribute("host_inputs", stored["host_inputs"], int),
                checked_attribute("device_inputs", stored["device_inputs"], int),
                tuple(_decode_constant(*constant) for constant in stored["constants"]),
                tuple(_decode_step(*step) for step in stored["steps"]),
                checked_attribute("outputs", stored["outputs"], Ints),
            )
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InvalidInput(f"the program is malformed: {error}") from None
        program.validate(host_slots)
        return program

    def inputs_read(self) -> list[set[int]]:
        """For each output, the device inputs that it depends on, counted from the first."""
        read = [set[int]()] * self.host_inputs + [{number} for number in range(self.device_inputs)]
        read += [set[int]()] * len(self.constants)
        for step in self.steps:
            read += [set[int]().union(*(read[value] for value in step.inputs if value is not None))] * step.output_count
        return [read[value] for value in self.outputs]

    def validate(self, host_slots: int = HOST_SLOTS) -> None:
        for name, count, low, high in [
            ("host inputs", self.host_inputs, 0, host_slots),
            ("device inputs", self.device_inputs, 0, MAX_DEVICE_INPUTS),
            ("steps", len(self.steps), 0, MAX_STEPS),
            ("operands", sum(len(step.inputs) + step.output_count for step in self.steps), 0, MAX_STEP_OPERANDS),
            ("outputs", len(self.outputs), 1, MAX_REGION_OUTPUTS),
        ]:
            if not low <= count <= high:
                raise InvalidInput(f"the program has {count} {name}. A region takes {low} to {high}.")
        inputs = self.host_inputs + self.device_inputs
        defined = leaves = inputs + len(self.constants)
        for position, step in enumerate(self.steps):
            meaning = table.meaning(step.op_type)
            meaning.bind(step)
            for slot, value in enumerate(step.inputs):
                if value is None:
                    continue
                if not 0 <= value < defined:
                    raise InvalidInput(f"step {position} ({step.op_type}) reads value {value} before it is defined.")
                if slot in meaning.host_inputs and not (value < self.host_inputs or inputs <= value < leaves):
                    raise InvalidInput(f"input {slot} of step {position} must be a host input or a constant.")
            results = tuple(range(defined, defined + step.output_count))
            compacts = table.OPERATORS[step.op_type].kind is Kind.COMPACTION
            if compacts and (position != len(self.steps) - 1 or self.outputs != results):
                raise InvalidInput("WhereIndex must be the last step of a region, and give its only outputs.")
            defined += step.output_count
        if not all(0 <= value < defined for value in self.outputs):
            raise InvalidInput(f"the outputs {self.outputs} name a value that the program does not define.")


def _decode_constant(code: Any, shape: Any, words: Any) -> np.ndarray:
    dtype = dtypes.from_onnx(checked_attribute("a constant's type", code, int))
    sizes = checked_attribute("a constant's shape", shape, Ints)
    checked_shape(sizes)
    HostValue.check_size(sizes)
    return HostValue(dtype, sizes, checked_attribute("a constant's words", words, Ints)).array()


def _decode_step(op_type: Any, inputs: Any, attributes: Any, output_count: Any) -> Step:
    return Step(
        checked_attribute("a step's type", op_type, str),
        tuple(checked_attribute("a step's input", value, int | None) for value in inputs),
        {checked_attribute("an attribute's name", name, str): value for name, value in dict(attributes).items()},
        checked_attribute("a step's output count", output_count, int),
    )


@functools.lru_cache(maxsize=512)
def _prepared(text: str) -> tuple[Program, list[HostValue], list[table.Runner], list[list[int]]]:
    program = Program.decode(text)
    runners = [table.meaning(step.op_type).bind(step) for step in program.steps]
    return program, list(map(HostValue.of, program.constants)), runners, _spent(program)


def _spent(program: Program) -> list[list[int]]:
    """For each step, the values that it is the last to need."""
    last_reader = {value: position for position, step in enumerate(program.steps) for value in step.inputs}
    spent: list[list[int]] = [[] for _ in program.steps]
    for value, position in last_reader.items():
        if value is not None and value not in program.outputs:
            spent[position].append(value)
    return spent


@dataclass(frozen=True)
class Fused(Op):
    """The inputs are `HOST_SLOTS` optional host inputs, and then the device inputs."""

    program: str

    host_inputs = tuple(range(HOST_SLOTS))
    max_inputs = HOST_SLOTS + MAX_DEVICE_INPUTS

    def __post_init__(self) -> None:
        super().__post_init__()
        _prepared(self.program)

    @property
    def output_count(self) -> int:
        return len(_prepared(self.program)[0].outputs)

    @property
    def waits(self) -> bool:
        kinds = {kind.__name__: kind for kind in (OneHot, WhereIndex)}
        steps = [step for step in _prepared(self.program)[0].steps if step.op_type in kinds]
        return any(build_op(kinds[each.op_type], each.attributes, each.output_count).waits for each in steps)

    def run(self, t: Algebra, inputs: Sequence[Tensor | HostValue | None]) -> list[Tensor]:
        program, constants, runners, spent = _prepared(self.program)
        values: list[Any] = [*inputs[: program.host_inputs], *inputs[HOST_SLOTS:]]
        if len(values) != program.host_inputs + program.device_inputs or any(value is None for value in values):
            raise InvalidInput(
                f"the program takes {program.host_inputs} host inputs and, from position {HOST_SLOTS}, "
                f"{program.device_inputs} device inputs."
            )
        for value in values:
            checked_shape(value.shape)
        values += constants
        for step, runner, done in zip(program.steps, runners, spent, strict=True):
            on_host = table.meaning(step.op_type).host_inputs
            operands = [None if value is None else values[value] for value in step.inputs]
            operands = [each if slot in on_host else as_data(t, each) for slot, each in enumerate(operands)]
            try:
                table.check_dtypes(step.op_type, [None if each is None else each.dtype for each in operands])
                values += runner(t, self._step_operands(t, step, operands))
            except InvalidInput as error:
                raise InvalidInput(f"in its {step.op_type} step, {error}") from None
            for value in done:
                values[value] = None  # As NumPy arrays, all of a long region's values would not fit in memory.
        return [as_data(t, values[value]) for value in program.outputs]

    def _step_operands(self, t: Algebra, step: Step, operands: list[Any]) -> list[Any]:
        return operands


_HALF, _SINGLE = dtypes.ONNX_CODE[dtypes.FLOAT16], dtypes.ONNX_CODE[dtypes.FLOAT32]


@dataclass(frozen=True)
class Widened(Fused):
    """A region as ORT's CPU provider runs stock nodes: float16 arithmetic is in float32, and is not rounded between.

    A float16 output may come out as float32. ORT may also have turned float16 inputs into float32.
    """

    rounds: bool = False

    @staticmethod
    @functools.lru_cache(maxsize=512)
    def of(op: Fused) -> "Widened":
        program = _prepared(op.program)[0]
        rounds = any(Trait.SEES_OVERFLOW in table.OPERATORS[step.op_type].traits for step in program.steps)
        operands = {value for step in program.steps if _computes(step) and not rounds for value in step.inputs}
        steps, number = [], program.host_inputs + program.device_inputs + len(program.constants)
        for step in program.steps:
            names = ("dtype", "to") if number in operands else ("dtype",)
            types = {name: _SINGLE for name in names if step.attributes.get(name) == _HALF}
            steps.append(replace(step, attributes={**step.attributes, **types}))
            number += step.output_count
        return Widened(replace(program, steps=tuple(steps)).encode(), rounds)

    def as_declared(self, results: Sequence[np.ndarray], declared: Sequence[int]) -> list[np.ndarray]:
        """The outputs in the ONNX types that the node has, as far as float16 and float32 go."""
        with np.errstate(over="ignore"):
            return [
                x.astype(dtypes.from_onnx(code)) if {dtypes.ONNX_CODE[x.dtype], code} == {_HALF, _SINGLE} else x
                for x, code in zip(results, declared, strict=True)
            ]

    def _step_operands(self, t: Algebra, step: Step, operands: list[Any]) -> list[Any]:
        codes = [0 if x is None or isinstance(x, HostValue) else dtypes.ONNX_CODE[x.dtype] for x in operands]
        if (_computes(step) and not self.rounds) or _SINGLE in (*codes, step.attributes.get("dtype")):
            return [t.convert(x, dtypes.FLOAT32) if codes[n] == _HALF else x for n, x in enumerate(operands)]
        return operands


def _computes(step: Step) -> bool:
    entry = table.OPERATORS[step.op_type]
    is_arithmetic = entry.kind in (Kind.POINTWISE, Kind.REDUCTION, Kind.SCAN) and Trait.BROADCAST not in entry.traits
    return is_arithmetic and "to" not in step.attributes


def as_data(t: Algebra, value: Tensor | HostValue | None) -> Tensor:
    if not isinstance(value, HostValue):
        return value
    if len(value.words) > MAX_INLINE_ELEMENTS:
        raise InvalidInput(f"a host value of shape {value.shape} is used as data. Pass it as a device input.")
    if len(value.words) <= 1:
        return t.broadcast(t.scalar(value.dtype, value.words[0] if value.words else 0), value.shape)
    return t.reshape(t.concat([t.reshape(t.scalar(value.dtype, word), (1,)) for word in value.words], 0), value.shape)
