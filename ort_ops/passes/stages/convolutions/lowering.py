"""Writes a layer in channels-last nodes, as the product or the convolution that runs it fastest."""

import math

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.ops.base import Ints
from ort_ops.passes.stages.convolutions.layers import Layer, Sliding
from ort_ops.passes.stages.convolutions.writing import Extent, Writer, to_first, to_last
from ort_ops.schedule import convolutions as schedule
from ort_ops.schedule.card import VECTOR_BYTES
from ort_ops.shapes import Facts
from ort_ops.symbolic.dims import Dims

SLIDING = "ort_ops.sliding"
"""In the `meta` of each convolution that is ready to become a stage."""

_FLOAT = ir.DataType.FLOAT
_OLDEST_TO_REARRANGE = 12  # The opset from which Pad and Slice take inputs, and Max takes integers.
_FEW_CHANNELS = 4
_END = 2**63 - 1


class Lowering:
    core: ir.Node  # The product or the convolution, once it is written.

    def __init__(self, layer: Layer, write: Writer, facts: Facts, architecture: int) -> None:
        self.layer, self.write, self.facts, self.architecture = layer, write, facts, architecture
        self.code = dtypes.ONNX_CODE[layer.dtype]
        self.axes = len(layer.kernel)
        self.rank = self.axes + 2
        self.weight, self.bias = self._scaled_and_shifted()

    @property
    def reads_channels_first(self) -> bool:
        """An image of a few channels fills no vector. Under a stride, it is cut into blocks that do."""
        layer, sliding = self.layer, self.layer.sliding
        is_covered = set(sliding.dilations) == {1} and all(map(int.__ge__, layer.kernel, sliding.strides))
        has_blocks = is_covered and max(sliding.strides) > 1 and sliding.auto_pad == "NOTSET"
        return self._is_dense and has_blocks and layer.weight_shape[1] <= _FEW_CHANNELS

    @property
    def _is_dense(self) -> bool:
        sliding = self.layer.sliding
        return sliding.group == 1 and not sliding.transposed and self.write.opset >= _OLDEST_TO_REARRANGE

    def result(self, image: ir.Value) -> ir.Value:
        """Channels-last, as is `image` unless the layer `reads_channels_first`."""
        layer, sliding = self.layer, self.layer.sliding
        if self.reads_channels_first:
            return self._on_blocks(image)
        if sliding.transposed and self._has_phases():
            return self._by_phases(image)
        if self._is_dense and math.prod(layer.kernel) > 1 and self._spare_channels(1):
            return self._on_more_channels(image)
        return self._slid(image, self.weight, layer.weight_shape, sliding, self.bias)

    def _scaled_and_shifted(self) -> tuple[ir.Value, ir.Value | None]:
        """The weight and the bias, with the affine nodes folded in. That is done in float32, and rounded once."""
        layer, write = self.layer, self.write

        def wide(value: ir.Value | None) -> ir.Value:
            assert value is not None
            return write.cast(value, self.facts.dtype(value), _FLOAT)

        def combined(op_type: str, old: ir.Value | None, new: ir.Value) -> ir.Value:
            return new if old is None else write(op_type, old, new)

        if not layer.affine:
            return layer.weight, layer.bias
        scale, shift, source = None, layer.bias and wide(layer.bias), layer.node.outputs[0]
        for node in layer.affine:
            given = [write.reshaped(wide(value), -1) for value in node.inputs if value is not source]
            factor, addend = (given[0], None) if node.op_type == "Mul" else (None, given[0])
            if node.op_type == "BatchNormalization":
                factor, addend = write("Div", given[0], write.deviation(given[3], node)), given[1]
                shift = write("Neg", given[2]) if shift is None else write("Sub", shift, given[2])
            if factor is not None:
                scale, shift = combined("Mul", scale, factor), shift and write("Mul", shift, factor)
            if addend is not None:
                shift = combined("Add", shift, addend)
            source = node.outputs[0]
        weight = layer.weight
        if scale is not None:
            scaled = write("Mul", wide(weight), write.reshaped(scale, -1, *[1] * (self.rank - 1)))
            weight = write.cast(scaled, _FLOAT, self.code)
        return weight, shift and write.cast(write("Expand", shift, [layer.filters]), _FLOAT, self.code)

    def _slid(self, x: ir.Value, weight: ir.Value, shape: Ints, sliding: Sliding, bias: ir.Value | None) -> ir.Value:
        """`weight` is as ONNX has it, and has that `shape`."""
        write = self.write
        is_pointwise = {*shape[2:], *sliding.strides, sliding.group} == {1} and not any(sliding.pads)
        if is_pointwise and (
            sliding.transposed
            or set(self.layer.sizes) == {1}
            or schedule.is_product(self.layer.dtype, shape[0], shape[1], self.architecture)
        ):
            matrix = write.reshaped(weight, *shape[:2])
            sums = write("MatMul", x, matrix if sliding.transposed else write.transposed(matrix, (1, 0)))
            self.core = write.nodes[-1]
        else:
            order = (*range(1, self.rank), 0) if sliding.depthwise else to_last(self.rank)
            stored = write.transposed(weight, order)
            op_type, others = (
                "Conv" + "Transpose" * sliding.transposed,
                [write.transposed(stored, np.argsort(order).tolist())],
            )
            sums = write.wrapped(op_type, x, others, self.rank, **sliding.in_onnx())
            self.core = write.nodes[-2]
            self.core.meta[SLIDING] = sliding
        return sums if bias is None else write("Add", sums, bias)

    def _padded_weight(self, after: Ints) -> ir.Value:
        """With so many zeros behind its channels and its taps. ONNX Runtime folds no Pad of 16-bit floats."""
        write = self.write
        if not any(after):
            return self.weight
        padded = write("Pad", write.cast(self.weight, self.code, _FLOAT), [*[0] * (self.rank + 1), *after])
        return write.cast(padded, _FLOAT, self.code)

    def _spare_channels(self, pixels: int) -> int:
        """How many more make so many pixels fill whole vectors."""
        return -self.layer.weight_shape[1] % (
            VECTOR_BYTES // math.gcd(VECTOR_BYTES, pixels * self.layer.dtype.itemsize)
        )

    def _on_more_channels(self, image: ir.Value) -> ir.Value:
        (filters, channels, *kernel), write = self.layer.weight_shape, self.write
        after = (self._spare_channels(1), *[0] * self.axes)
        x = write("Pad", image, [*[0] * (2 * self.rank - 1), after[0]])
        shape = (filters, channels + after[0], *kernel)
        return self._slid(x, self._padded_weight(after), shape, self.layer.sliding, self.bias)

    def _on_blocks(self, image: ir.Value) -> ir.Value:
        """Makes each block of one stride's pixels into the channels of one pixel, which leaves a stride of 1.

        Windows that lie side by side, as a vision transformer's patches do, then make a product.
        """
        layer, write, strides = self.layer, self.write, self.layer.sliding.strides
        heads, tails = layer.sliding.pads[: self.axes], layer.sliding.pads[self.axes :]
        taps = [-(-size // stride) for size, stride in zip(layer.kernel, strides, strict=True)]
        spare_taps = [count * stride - size for count, stride, size in zip(taps, strides, layer.kernel, strict=True)]
        spare = self._spare_channels(math.prod(strides))
        depth = (layer.weight_shape[1] + spare) * math.prod(strides)
        blocks: list[Extent] = []
        ends: list[Extent] = []
        for axis, size in enumerate(write.extents(image, layer.sizes, 2)):
            stride, head = strides[axis], heads[axis]
            blocks.append(
                write.computed("Div", write.computed("Add", size, head + tails[axis] + spare_taps[axis]), stride)
            )
            ends.append(
                write.computed("Sub", write.computed("Mul", blocks[-1], stride), write.computed("Add", size, head))
            )
        padded = write("Pad", image, write.vector(0, 0, *heads, 0, spare, *ends))

        def folded(x: ir.Value, counts: list[Extent] | list[int]) -> ir.Value:
            split = write.reshaped(x, 0, 0, *(size for pair in zip(counts, strides, strict=True) for size in pair))
            order = [0, *range(2, 2 * self.rank - 2, 2), *range(1, 2 * self.rank - 2, 2)]
            return write.reshaped(write.transposed(split, order), *[0] * (self.axes + 1), depth)

        weight = write.transposed(folded(self._padded_weight((spare, *spare_taps)), taps), to_first(self.rank))
        shape = (layer.filters, depth, *taps)
        # An image that is smaller than a block must fail, as in a stock Conv. With one block, its Reshape does.
        image = folded(padded, [write.computed("Max", count, 1) for count in blocks])
        return self._slid(image, weight, shape, Sliding.plain((0,) * 2 * self.axes), self.bias)

    def _has_phases(self) -> bool:
        sliding = self.layer.sliding
        divides = not any(map(int.__mod__, self.layer.kernel, sliding.strides))
        is_plain = {*sliding.dilations, sliding.group} == {1} and min(sliding.pads) >= 0
        return divides and is_plain and self.write.opset >= _OLDEST_TO_REARRANGE

    def _by_phases(self, image: ir.Value) -> ir.Value:
        """A transposed convolution as a plain one, which has filters for each place within a stride."""
        layer, write, strides = self.layer, self.write, self.layer.sliding.strides
        (channels, filters, *kernel), phases = layer.weight_shape, math.prod(strides)
        taps = list(map(int.__floordiv__, kernel, strides))
        weight = write.reshaped(self.weight, 0, 0, *(size for pair in zip(taps, strides, strict=True) for size in pair))
        for axis, count in enumerate(taps):
            weight = write("Gather", weight, np.arange(count)[::-1], axis=2 + 2 * axis) if count > 1 else weight
        order = [*range(3, 2 * self.rank - 2, 2), 1, *range(0, 2 * self.rank - 2, 2)]
        shape = (phases * filters, channels, *taps)
        weight = write.reshaped(write.transposed(weight, order), *shape)
        bias = self.bias and write("Gather", self.bias, np.arange(phases * filters) % filters)
        # The whole strides that the pads cut off are not computed.
        sides = list(zip(layer.sliding.pads, taps * 2, strides * 2, strict=True))
        pads = tuple(max(count - 1 - pad // stride, 0) for pad, count, stride in sides)
        crops = [pad - (count - 1 - own) * stride for (pad, count, stride), own in zip(sides, pads, strict=True)]
        sums = self._slid(image, weight, shape, Sliding.plain(pads), bias)

        counts: Dims = tuple(size + pads[n] + pads[n + self.axes] - taps[n] + 1 for n, size in enumerate(layer.sizes))
        sizes = [write.computed("Mul", *pair) for pair in zip(write.extents(sums, counts, 1), strides, strict=True)]
        split = write.reshaped(sums, *[0] * (self.axes + 1), *strides, filters)
        order = [
            0,
            *(axis + offset for axis in range(1, self.axes + 1) for offset in (0, self.axes)),
            2 * self.axes + 1,
        ]
        whole = write.reshaped(write.transposed(split, order), 0, *sizes, filters)
        if not any(crops):
            return whole
        ends = [-crop or _END for crop in crops[self.axes :]]
        return write("Slice", whole, crops[: self.axes], ends, range(1, self.axes + 1))
