"""Rewrites arithmetic on a vector of 16-bit floats to work on two of them an instruction, with the same results."""

import numpy as np

from ort_ops import dtypes
from ort_ops.codegen.body import is_one_access, start_of_run
from ort_ops.codegen.kernel import C_TYPES
from ort_ops.indexmap.index import affine, unrolled_axis
from ort_ops.indexmap.nodes import BY_LANE, make, reachable
from ort_ops.indexmap.scalar import Buffer, Call, Load, Scalar, Word, call

_PAIR = np.dtype(np.uint32)
# float32 has over twice the digits, so rounding these through it gives what rounding them at once does.
_EXACT = ("add", "subtract", "multiply", "negate")


def in_pairs(value: Scalar, lanes: int) -> Scalar | None:
    """The same bits as half as many lanes of uint32, but for those of a NaN. None if a step has no such form."""
    if value.dtype not in dtypes.HALVES:
        return None
    paired: dict[Scalar, Scalar] = {}
    for node in reachable([value]):
        if isinstance(node, Scalar) and node.dtype == value.dtype and (pair := _paired(node, lanes, paired)):
            paired[node] = pair
    return paired.get(value)


def _paired(node: Scalar, lanes: int, paired: dict[Scalar, Scalar]) -> Scalar | None:
    match node:
        case Word(bits=int(bits)):
            return make(Word, _PAIR, bits % 0x10000 * 0x10001)
        case Load() if (first := start_of_run(node, BY_LANE)) is not None and is_one_access(node.buffer, first, lanes):
            halved = affine([(atom, weight // 2) for atom, weight in first.terms], first.offset // 2)
            buffer = Buffer(_PAIR, node.buffer.address, node.buffer.count)
            return make(Load, _PAIR, buffer, halved + unrolled_axis("l", lanes // 2, BY_LANE), node.when)
        case Call(function="select", arguments=(condition, then, otherwise)):
            if not condition.varies and then in paired and otherwise in paired:
                return call(_PAIR, "select", condition, paired[then], paired[otherwise])
        case Call(function="convert", arguments=(Call() as step,)) if step.function in _EXACT:
            narrow = [x.arguments[0] for x in step.arguments if isinstance(x, Call) and x.function == "convert"]
            if len(narrow) == len(step.arguments) and all(each in paired for each in narrow):
                return call(_PAIR, f"{step.function}_pairs<{C_TYPES[node.dtype]}>", *(paired[each] for each in narrow))
    return None
