"""Spells attention and rotary embeddings out in standard operators, in the forms that fuse best."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph.editing import NodeWriter
from ort_ops.passes.stages.attention.scope import Unfit, check_covered
from ort_ops.passes.state import State
from ort_ops.symbolic.dims import Dim
from ort_ops.symbolic.site import Site

_END = np.iinfo(np.int64).max


class Speller(NodeWriter):
    """Writes the nodes that stand for one. Heads are `[batch, heads, length, size]`, and scores are float32."""

    def __init__(self, site: Site, state: State) -> None:
        super().__init__()
        self.site, self._state = site, state
        self.dtype = site.inputs[0].dtype or ir.DataType.UNDEFINED

    def given(self, position: int) -> ir.Value | None:
        return self.site.node.inputs[position] if self.site.has(position) else None

    def input(self, position: int) -> ir.Value:
        if (value := self.given(position)) is None:
            raise Unfit(f"it lacks input {position}")
        return value

    def rank(self, position: int) -> int:
        return len(self.site.dims(position))

    def refuse_others(self, inputs: int, attributes: str, **defaults: Any) -> None:
        """Newer releases add inputs and attributes. Those in `defaults` must have that value, if any."""
        node = self.site.node
        if any(map(self.site.has, range(inputs, len(node.inputs)))):
            raise Unfit(f"it has more than the {inputs} inputs that are spelled out")
        for name, attribute in node.attributes.items():
            if name not in attributes.split() and (name not in defaults or attribute.value != defaults[name]):
                raise Unfit(f"its attribute {name!r:.40} is not spelled out")

    def head_size(self, width: Dim, heads: int = 1) -> int:
        if not isinstance(width, int) or heads < 1 or width % heads or not width:
            raise Unfit("the size of its heads is not fixed")
        return width // heads

    def require_kernel(self, size: int, value_size: int) -> None:
        """Spelled out, an attention that does not fuse would be slower than it was."""
        check_covered(self._state, self.dtype, size, value_size)

    def number(self, value: float, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return self.constant(value, dtypes.from_onnx(dtype))

    def cast(self, x: ir.Value, to: ir.DataType) -> ir.Value:
        return self("Cast", x, to=to)

    def widened(self, x: ir.Value) -> ir.Value:
        return x if self.dtype == ir.DataType.FLOAT else self.cast(x, ir.DataType.FLOAT)

    def unsqueezed(self, x: ir.Value, *axes: int) -> ir.Value:
        return self("Unsqueeze", x, axes) if self.site.opset >= 13 else self("Unsqueeze", x, axes=list(axes))

    def part(self, x: ir.Value, axis: int, start: int, end: int = _END) -> ir.Value:
        return self("Slice", x, [start], [end], [axis])

    def size(self, x: ir.Value, axis: Any) -> ir.Value:
        """A scalar for one axis, and a vector for a list of them."""
        return self("Gather", self("Shape", x), axis)

    def positions(self, count: ir.Value) -> ir.Value:
        return self("Range", 0, count, 1)

    def split_heads(self, x: ir.Value, heads: int, size: int) -> ir.Value:
        return self.swapped(self("Reshape", x, [0, 0, heads, size]))

    def merged_heads(self, x: ir.Value, width: int) -> ir.Value:
        return self("Reshape", self.swapped(x), [0, 0, width])

    def swapped(self, x: ir.Value) -> ir.Value:
        return self("Transpose", x, perm=[0, 2, 1, 3])

    def repeated(self, x: ir.Value, times: Any, heads: Any) -> ir.Value:
        """Each head `times` over, which makes `heads`. Both are vectors of one number."""
        spread = self("Expand", self.unsqueezed(x, 2), self("Concat", [1, 1], times, [1, 1], axis=0))
        return self("Reshape", spread, self("Concat", [0], heads, self.size(x, [2, 3]), axis=0))

    def scores(self, queries: ir.Value, keys: ir.Value, size: int) -> ir.Value:
        """With the node's `scale` and `softcap`."""
        product = self("MatMul", self.widened(queries), self.widened(self("Transpose", keys, perm=[0, 1, 3, 2])))
        scale, cap = self.site.attribute("scale") or 1 / math.sqrt(size), self.site.attribute("softcap", 0.0)
        if cap < 0:
            raise Unfit("its soft cap is negative")
        scores = self("Mul", product, self.number(scale / (cap or 1)))
        return self("Mul", self("Tanh", scores), self.number(cap)) if cap else scores

    def lowered(self, scores: ir.Value, keeps: ir.Value, by: float = -math.inf) -> ir.Value:
        """Adds to the scores that are not kept, so that a NaN stays one."""
        return self("Add", scores, self("Where", keeps, self.number(0), self.number(by)))

    def only(self, scores: ir.Value, keeps: ir.Value) -> ir.Value:
        return self("Where", keeps, scores, self.number(-math.inf))

    def causal(self, queries: ir.Value, keys: ir.Value, offset: ir.Value) -> ir.Value:
        """Of so many queries and keys, the keys that are at most `offset` places behind their query's."""
        ends = self("Add", self.unsqueezed(self.positions(queries), 1), self("Add", offset, 1))
        return self("Less", self.positions(keys), ends)

    def weighed(self, scores: ir.Value, values: ir.Value, zeroes_shut_rows: bool = False) -> ir.Value:
        weights = self("Softmax", scores, axis=3)
        if zeroes_shut_rows:
            peak = self("ReduceMax", scores, [3]) if self.site.opset >= 18 else self("ReduceMax", scores, axes=[3])
            weights = self("Where", self("Equal", peak, self.number(-math.inf)), self.number(0), weights)
        return self("MatMul", weights if self.dtype == ir.DataType.FLOAT else self.cast(weights, self.dtype), values)

    def looked_up(self, tables: Sequence[ir.Value], positions: ir.Value) -> list[ir.Value]:
        """The cosines and the sines at these positions. Stock's CUDA kernels do not turn at one outside the tables."""
        inside = self("And", self("Greater", positions, -1), self("Less", positions, self.size(tables[0], 0)))
        rows, inside = self("Where", inside, positions, 0), self.unsqueezed(inside, 2)
        return [
            self("Where", inside, self("Gather", table, rows), self.number(unturned, self.dtype))
            for table, unturned in zip(tables, (1, 0), strict=True)
        ]

    def rotated(self, x: ir.Value, size: int, angles: Sequence[ir.Value], half: int, interleaved: bool) -> ir.Value:
        """Turns the first `half` pairs of each head. `angles` are cosines and sines, as `[batch, length, half]`."""
        if not 0 < 2 * half <= size:
            raise Unfit("its tables do not fit its heads")
        turning = x if 2 * half == size else self.part(x, 3, 0, 2 * half)
        if interleaved:
            cos, sin = (self.unsqueezed(each, 1, 4) for each in angles)
            pairs = self("Reshape", turning, [0, 0, 0, half, 2])
            first, second = self.part(pairs, 4, 0, 1), self.part(pairs, 4, 1)
        else:
            cos, sin = (self.unsqueezed(each, 1) for each in angles)
            first, second = self.part(turning, 3, 0, half), self.part(turning, 3, half)
        halves = (
            self("Sub", self("Mul", first, cos), self("Mul", second, sin)),
            self("Add", self("Mul", second, cos), self("Mul", first, sin)),
        )
        turned = self("Concat", *halves, axis=4 if interleaved else 3)
        turned = self("Reshape", turned, [0, 0, 0, 2 * half]) if interleaved else turned
        return turned if 2 * half == size else self("Concat", turned, self.part(x, 3, 2 * half), axis=3)
