"""Decides which of the five operators to replace one for one."""

import dataclasses
import enum
import math
from collections.abc import Mapping

import onnx_ir as ir

from ort_ops.passes import stock
from ort_ops.passes.lowering import Lowered
from ort_ops.shapes import Facts

# A kernel moves this much in well under a launch's 5 µs, even at a tenth of the memory's speed: none can gain.
_SMALL_BYTES = 256 << 10


class Goal(enum.Enum):
    ALL = enum.auto()
    """Every node that the domain can express."""
    SPEED = enum.auto()
    """What gets faster on CUDA, and what stock ONNX Runtime cannot run."""
    NEED = enum.auto()
    """Only what stock ONNX Runtime cannot run."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    take: bool
    reason: str


def judge(
    node: ir.Node, lowered: Lowered, facts: Facts, opset: int, goal: Goal, left_to_ort: Mapping[ir.Node, str]
) -> Verdict:
    if goal is Goal.ALL:
        return Verdict(True, "select is 'all'")
    if reason := stock.why_unable(node, lowered, facts, opset):
        return Verdict(True, reason)
    if goal is Goal.NEED:
        return Verdict(False, "stock ONNX Runtime runs it")
    if facts.on_host(node.outputs[0]):
        return Verdict(False, "it is shape arithmetic or a constant, which stays on the host")
    if node in left_to_ort:
        return Verdict(False, left_to_ort[node])
    if reason := stock.why_not_on_cuda(node, lowered, facts, opset):
        return Verdict(True, reason)
    if node.op_type == "Cast":
        return Verdict(False, "alone, stock's Cast is as fast")
    # NonZero gains at any size: stock's makes more passes, and reads its block counts back.
    if node.op_type != "NonZero" and _output_bytes(node, lowered, facts) < _SMALL_BYTES:
        return Verdict(False, "its tensors are too small for a kernel to gain")
    return Verdict(True, "it gets faster")


def _output_bytes(node: ir.Node, lowered: Lowered, facts: Facts) -> float:
    shapes = [facts.guess(value) for value in node.outputs]
    return sum(math.inf if shape is None else math.prod(shape) for shape in shapes) * lowered.output_dtype.itemsize
