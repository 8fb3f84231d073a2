"""Writes the standard nodes that move tensors between layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.base import Ints
from ort_ops.passes.fusion.units import WRAPPED
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import attribute

# A size: a number, or a vector of one that is computed on the host.
Extent = int | ir.Value

AXES_ARE_INPUTS = 13  # The first opset, for Unsqueeze and ReduceSum. The other reductions follow at 18.
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "Add": int.__add__,
    "Sub": int.__sub__,
    "Mul": int.__mul__,
    "Div": int.__floordiv__,
    "Max": max,
}


def to_last(rank: int) -> Ints:
    """The permutation that moves the channels to the end."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> Ints:
    return (0, rank - 1, *range(1, rank - 1))


class Writer(editing.NodeWriter):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def transposed(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def open_transpose(self, order: Sequence[int]) -> ir.Value:
        """One whose input is set later, once it has taken over that value's readers."""
        self.nodes.append(ir.node("Transpose", [None], {"perm": list(order)}))
        return self.nodes[-1].outputs[0]

    def wrapped(self, op_type: str, x: ir.Value, others: Sequence[Any], rank: int, **attributes: Any) -> ir.Value:
        """An operator of channels-first meaning, on a channels-last `x`. No pass takes the three nodes apart."""
        result = self(op_type, self.opening(x, rank), *others, **attributes)
        return self("Transpose", result, perm=to_last(rank))

    def opening(self, x: ir.Value, rank: int) -> ir.Value:
        """The first of the three."""
        first = self("Transpose", x, perm=to_first(rank))
        self.nodes[-1].meta[WRAPPED] = True
        return first

    def cast(self, x: ir.Value, old: int | None, new: int | None) -> ir.Value:
        return x if old == new else self("Cast", x, to=int(new or 0))

    def deviation(self, variance: ir.Value, norm: ir.Node) -> ir.Value:
        return self("Sqrt", self("Add", variance, self.constant(attribute(norm, "epsilon", 1e-5), np.float32)))

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Unsqueeze or ReduceMean."""
        is_input = self.opset >= (AXES_ARE_INPUTS if op_type == "Unsqueeze" else 18)
        return self(op_type, x, list(axes)) if is_input else self(op_type, x, axes=list(axes))

    def extents(self, x: ir.Value, dims: Dims, first_axis: int) -> list[Extent]:
        """The sizes of consecutive axes of `x`, of which `dims` is what is known."""
        shape = functools.cache(lambda: self("Shape", x))
        places = enumerate(dims, first_axis)
        return [dim if isinstance(dim, int) else self("Gather", shape(), [axis]) for axis, dim in places]

    def computed(self, op_type: str, a: Extent, b: Extent) -> Extent:
        """Of sizes that are not negative where they are divided."""
        if isinstance(a, int) and isinstance(b, int):
            return _ON_NUMBERS[op_type](a, b)
        if isinstance(b, int) and op_type != "Max" and b == (op_type in ("Mul", "Div")):
            return a
        return self(op_type, *([each] if isinstance(each, int) else each for each in (a, b)))

    def vector(self, *sizes: Extent) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def reshaped(self, x: ir.Value, *sizes: Extent) -> ir.Value:
        target = self.vector(*sizes)
        # ONNX Runtime would write -1 for the one free size of a Concat, and then fail on an empty batch.
        if sum(not isinstance(size, int) for size in sizes) == 1:
            target = self("Gather", target, range(len(sizes)))
        return self("Reshape", x, target)
