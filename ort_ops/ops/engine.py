"""Engine: a stretch of a model as one node. Its stages are operators, with arithmetic on sizes between them."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Tensor
from ort_ops.indexmap.sizes import ARITHMETIC, Code
from ort_ops.ops.base import INT64_RANGE, HostValue, Ints, Op
from ort_ops.ops.fused import Fused

HOST_SLOTS = 16  # As in bridge.h.

_ABSENT, _TENSOR, _COMPUTED = range(3)  # The layouts of a signature.


@dataclass(frozen=True)
class View(Fused):
    """A region that only reshapes its one device input. Inside an engine, it launches nothing."""

    specialises = False


class Computed(NamedTuple):
    """An operand on the host whose elements are registers."""

    dtype: int
    shape: Ints
    registers: Ints


class Stage(NamedTuple):
    name: str
    op: Op
    arithmetic: tuple[tuple[int, int, int], ...]
    """Each sets the next register. CONSTANT has a number, WORD a tensor and an axis, and the rest two registers."""
    operands: tuple[int | Computed | None, ...]
    output_types: Ints


@dataclass(frozen=True)
class Program:
    """Tensors are numbered: host inputs, device inputs, and then the outputs of each stage in turn.

    The node has `HOST_SLOTS` optional host inputs, and then the device inputs.
    """

    host_inputs: int
    device_inputs: int
    stages: tuple[Stage, ...]
    outputs: Ints
    synchronises: bool = False
    """Whether the host waits for the GPU at the end."""

    def encode(self) -> str:
        """JSON, in which the stages of like layers share their operators."""
        numbers = {op: number for number, op in enumerate(dict.fromkeys(stage.op for stage in self.stages))}
        operators = [(op.op_type, op.attributes(), op.output_count) for op in numbers]
        stages = [(stage.name, numbers[stage.op], *stage[2:]) for stage in self.stages]
        return json.dumps(
            [self.host_inputs, self.device_inputs, operators, stages, self.outputs, self.synchronises],
            separators=(",", ":"),
        )

    @classmethod
    def decode(cls, text: str, build: Callable[[str, Mapping[str, Any], int], Op]) -> "Program":
        """The bridge checks the numbers."""

        def stage(name: str, number: int, arithmetic: Any, operands: Any, types: Any) -> Stage:
            given = (Computed(x[0], tuple(x[1]), tuple(x[2])) if isinstance(x, list) else x for x in operands)
            return Stage(str(name), ops[number], tuple(map(tuple, arithmetic)), tuple(given), tuple(types))

        try:
            host_inputs, device_inputs, operators, stages, outputs, synchronises = json.loads(text)
            ops = [build(*each) for each in operators]
            return cls(host_inputs, device_inputs, tuple(stage(*each) for each in stages), tuple(outputs), synchronises)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise InvalidInput(f"the program is malformed: {error}") from None

    def table(self) -> list[int]:
        """The form that the bridge runs. A list is preceded by its length.

        It has `synchronises`, the numbers of inputs, and the stages. A stage says whether it is a view, and lists
        its arithmetic, its operands, and its outputs: each a type, and a position among the engine's outputs or -1.
        """
        positions = {tensor: position for position, tensor in enumerate(self.outputs)}
        words = [self.synchronises, self.host_inputs, self.device_inputs, len(self.stages)]
        tensor = self.host_inputs + self.device_inputs
        for stage in self.stages:
            words += [isinstance(stage.op, View), len(stage.arithmetic)]
            words += [*(word for instruction in stage.arithmetic for word in instruction), len(stage.operands)]
            for each in stage.operands:
                if isinstance(each, Computed):
                    words += [_COMPUTED, each.dtype, len(each.shape), *each.shape, *each.registers]
                else:
                    words += [_ABSENT] if each is None else [_TENSOR, each]
            words.append(len(stage.output_types))
            for code in stage.output_types:
                words += [code, positions.get(tensor, -1)]
                tensor += 1
        return words

    def run(self, inputs: Sequence[Tensor], compute: Callable[[Stage, list[Tensor]], list[Tensor]]) -> list[Tensor]:
        """The twin, on NumPy arrays."""
        tensors = [*inputs[: self.host_inputs], *inputs[HOST_SLOTS:]]
        registers: list[int] = []
        for stage, spent in zip(self.stages, self._spent, strict=True):
            for code, a, b in stage.arithmetic:
                if code in (Code.CONSTANT, Code.WORD):
                    registers.append(a if code == Code.CONSTANT else tensors[a].shape[b])
                    continue
                divides_by_zero = code in (Code.DIVIDE, Code.MODULO) and not registers[b]
                if divides_by_zero or (size := ARITHMETIC[Code(code)](registers[a], registers[b])) not in INT64_RANGE:
                    raise InvalidInput("the model's arithmetic on sizes divides by zero or overflows.")
                registers.append(size)
            operands = [
                HostValue(dtypes.from_onnx(x.dtype), x.shape, tuple(registers[n] for n in x.registers)).array()
                if isinstance(x, Computed)
                else (None if x is None else tensors[x])
                for x in stage.operands
            ]
            try:
                tensors += compute(stage, operands)
            except InvalidInput as error:
                raise InvalidInput(f"{stage.op.op_type} node {stage.name!r}: {error}") from None
            for tensor in spent:
                tensors[tensor] = None
        return [tensors[tensor] for tensor in self.outputs]

    @functools.cached_property
    def _spent(self) -> list[list[int]]:
        """For each stage, the tensors that it is the last to need."""
        last: dict[int, int] = {}
        for number, stage in enumerate(self.stages):
            measured = (tensor for code, tensor, _ in stage.arithmetic if code == Code.WORD)
            last.update((each, number) for each in (*measured, *stage.operands) if isinstance(each, int))
        spent: list[list[int]] = [[] for _ in self.stages]
        for tensor in last.keys() - set(self.outputs):
            spent[last[tensor]].append(tensor)
        return spent
