"""Plans with their compiled kernels, as JSON: for another process of the same release, and for no later one."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ort_ops import dtypes, ops
from ort_ops.indexmap.sizes import Code, Instruction
from ort_ops.plan.program import KernelSource, Plan

_CODES = tuple(Code)


class Bundle(NamedTuple):
    groups: Sequence[Sequence[Plan]]
    images: Mapping[KernelSource, bytes]
    notes: Any
    """JSON values that say what the groups are."""

    def encode(self) -> bytes:
        numbers = {kernel: number for number, kernel in enumerate(self.images)}

        def stored(plan: Plan) -> Any:
            types = [(position, dtypes.ONNX_CODE[dtype]) for position, dtype in plan.output_dtypes.items()]
            return plan.instructions, [numbers[kernel] for kernel in plan.kernels], types

        kernels = [(*kernel, base64.b64encode(image).decode()) for kernel, image in self.images.items()]
        return json.dumps([[list(map(stored, plans)) for plans in self.groups], kernels, self.notes]).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Bundle":
        groups, kernels, notes = json.loads(content)
        images = {KernelSource(name, source): base64.b64decode(image) for name, source, image in kernels}
        sources = list(images)

        def plan(instructions: Any, numbers: Any, types: Any) -> Plan:
            return Plan(
                [Instruction(_CODES[code], literal, tuple(registers)) for code, literal, registers in instructions],
                [sources[number] for number in numbers],
                {position: dtypes.from_onnx(code) for position, code in types},
            )

        return cls([[plan(*each) for each in plans] for plans in groups], images, notes)


def describe(op: ops.Op) -> tuple[str, dict[str, Any], int]:
    """What `ops.build` takes."""
    return op.op_type, op.attributes(), op.output_count
