"""The steps of a fused region: ONNX operators in their newest form, ORT's contrib ones, and the domain's own."""

from collections.abc import Sequence

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.ops.cast import Cast
from ort_ops.ops.one_hot import OneHot
from ort_ops.ops.split import Split
from ort_ops.ops.steps import activations, gathers, movement, pointwise, reductions  # noqa: F401  # They fill STEPS.
from ort_ops.ops.steps.table import STEPS, Kind, Runner, Step, StepType, operator_step
from ort_ops.ops.tile import Tile
from ort_ops.ops.where_index import WhereIndex

__all__ = ["STEPS", "Kind", "Runner", "Step", "StepType", "bind", "check", "check_dtypes"]

operator_step(Cast, Kind.POINTWISE, 2)
operator_step(OneHot, Kind.GATHER, 6)
operator_step(Split, Kind.MOVEMENT, 1)
operator_step(Tile, Kind.MOVEMENT, 2)
operator_step(WhereIndex, Kind.COMPACTION, 4)


def bind(step: Step) -> Runner:
    """The function that computes `step`. Raises `InvalidInput` if the step is malformed."""
    if step.op_type not in STEPS:
        raise InvalidInput(f"a region cannot hold {step.op_type!r:.80}.")
    return STEPS[step.op_type].bind(step)


def check_dtypes(step: Step, input_dtypes: Sequence[DType | None]) -> None:
    for position, dtype in enumerate(input_dtypes):
        if dtype is not None and dtype not in (dtypes.ALL if position else STEPS[step.op_type].dtypes):
            raise InvalidInput(f"{step.op_type} on {dtype} is not supported in a region.")


def check(step: Step, input_dtypes: Sequence[DType | None]) -> str | None:
    """Why a region cannot hold `step`, a valid ONNX node with these input dtypes; None if it can."""
    try:
        bind(step)
        check_dtypes(step, input_dtypes)
    except InvalidInput as error:
        return str(error)
    return None
