"""Convolution: a channels-last Conv or ConvTranspose, with the pointwise steps after it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape, common_dtype
from ort_ops.indexmap.sizes import Shape, Size, ceiling_divide, maximum, pinned
from ort_ops.ops.base import HostValue, Ints, Op
from ort_ops.ops.fused import HOST_SLOTS, MAX_DEVICE_INPUTS, Fused

IMAGE_TYPES = dtypes.HALVES | {dtypes.FLOAT32}
MAX_AXES = 3
AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """One spatial axis. Tap `t` of window `n` lies at `n * stride + t * dilation - before`.

    A convolution has `size` elements under `count` windows. A transposed one has a window for each of its `size`
    elements, and adds them up into `count`.
    """

    size: Size
    count: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size


class Geometry(NamedTuple):
    batch: Size
    channels: int
    filters: int
    windows: tuple[Window, ...]

    @property
    def kernel(self) -> Ints:
        return tuple(window.taps for window in self.windows)

    @property
    def shape(self) -> Shape:
        """Of the sums."""
        return (self.batch, *(window.count for window in self.windows), self.filters)


@dataclass(frozen=True)
class Convolution(Op):
    """The inputs are an image `[batch, *sizes, channels]`, a weight, and the further inputs of the `epilogue`.

    The weight is ONNX's with its second axis moved to the end, or with its first if it is `depthwise`: one channel and
    one filter a group. Products are summed in float32 and rounded to the type of the image. The epilogue is a program
    of `Fused` with one output, whose first input is those sums.

    `tf32` and `timed` are as in `Product`. `backwards` asks that the work start at the end of the batch. The other
    attributes are ONNX's, but that a transposed convolution has its output padding taken off its last `pads`.
    """

    epilogue: str
    strides: Ints
    dilations: Ints
    pads: Ints
    auto_pad: str = "NOTSET"
    group: int = 1
    transposed: bool = False
    depthwise: bool = False
    tf32: bool = False
    timed: bool = False
    backwards: bool = False

    max_inputs = MAX_DEVICE_INPUTS

    def __post_init__(self) -> None:
        super().__post_init__()
        axes = len(self.strides)
        if not 1 <= axes <= MAX_AXES or len(self.dilations) != axes or len(self.pads) != 2 * axes:
            raise InvalidInput(f"strides, dilations and pads must describe the same 1 to {MAX_AXES} axes.")
        least = [0] * axes + [1 - stride if self.transposed else 0 for stride in self.strides]
        if min(*self.strides, *self.dilations, self.group) < 1 or any(map(int.__lt__, self.pads, least)):
            raise InvalidInput("strides, dilations and group must be positive, and pads must not be negative.")
        if self.auto_pad not in AUTO_PADS[: 1 if self.transposed else None]:
            raise InvalidInput(f"auto_pad {self.auto_pad!r:.80} is not supported in an engine.")
        if Fused(self.epilogue).output_count != 1:
            raise InvalidInput("the epilogue of a convolution must have one output.")

    def geometry(self, inputs: Sequence[Tensor | HostValue | None]) -> Geometry:
        """Checks the image and the weight."""
        if len(inputs) < 2 or any(each is None for each in inputs):
            raise InvalidInput("it takes an image and a weight, and no input may be left out.")
        image: Tensor = inputs[0]
        weight: Tensor = inputs[1]
        if common_dtype([image, weight]) not in IMAGE_TYPES:
            raise InvalidInput(f"a convolution of {image.dtype} is not supported in an engine.")
        axes = len(self.strides)
        if not len(image.shape) == len(weight.shape) == axes + 2:
            raise InvalidInput(f"a convolution over {axes} axes needs an image and a weight of rank {axes + 2}.")
        outer, *kernel, inner = map(pinned, weight.shape)
        if self.depthwise:
            outer, inner = inner, outer
            if self.transposed or (outer, inner) != (self.group, 1):
                raise InvalidInput(f"a weight of shape {(outer, inner, *kernel)} is not a depthwise one.")
        channels, filters = (outer, inner * self.group) if self.transposed else (inner * self.group, outer)
        if min(outer, inner, *kernel) < 1 or outer % self.group:
            raise InvalidInput(f"a weight of shape {(outer, inner, *kernel)} does not make {self.group} groups.")
        if image.shape[-1] != channels:
            raise InvalidInput(f"the input has {image.shape[-1]} channels, but the weight is for {channels}.")
        windows = tuple(self._window(axis, image.shape[1 + axis], kernel[axis]) for axis in range(axes))
        geometry = Geometry(image.shape[0], channels, filters, windows)
        checked_shape(geometry.shape)
        return geometry

    def _window(self, axis: int, size: Size, taps: int) -> Window:
        stride, dilation = self.strides[axis], self.dilations[axis]
        reach = (taps - 1) * dilation + 1
        before: Size = self.pads[axis]
        after: Size = self.pads[axis + len(self.strides)]
        if self.transposed:
            count = (size - 1) * stride + reach - before - after
        elif self.auto_pad == "NOTSET":
            count = (size + before + after - reach) // stride + 1
        else:
            count = ceiling_divide(size, stride)
            margin = maximum((count - 1) * stride + reach - size, 0)
            before = (margin + (self.auto_pad == "SAME_LOWER")) // 2
            after = margin - before
        if size < 1 or count < 1:
            raise InvalidInput(f"spatial axis {axis} has size {size}, too little for a kernel that spans {reach}.")
        return Window(size, count, taps, stride, dilation, before, after)

    def finish(self, t: Algebra, sums: Tensor, inputs: Sequence[Tensor | HostValue | None]) -> Tensor:
        """Runs the epilogue."""
        return Fused(self.epilogue).run(t, [*[None] * HOST_SLOTS, sums, *inputs[2:]])[0]

    def run(self, t: Algebra, inputs: Sequence[Tensor | HostValue | None]) -> list[Tensor]:
        """The twin, on NumPy's algebra only."""
        geometry = self.geometry(inputs)
        image: Tensor = inputs[0]
        weight: Tensor = inputs[1]
        weight = weight.swapaxes(0, -1) if self.depthwise else weight
        sums = np.zeros(tuple(map(pinned, geometry.shape)), np.float32)
        (self._spread if self.transposed else self._gather)(geometry, image.astype(np.float32), weight, sums)
        return [self.finish(t, t.convert(sums, image.dtype), inputs)]

    def _gather(self, geometry: Geometry, image: np.ndarray, weight: Tensor, sums: np.ndarray) -> None:
        margins = [(pinned(window.before), pinned(window.after)) for window in geometry.windows]
        padded = np.pad(image, [(0, 0), *margins, (0, 0)])
        for tap in itertools.product(*map(range, weight.shape[1:-1])):
            matrices = weight[:, *tap].astype(np.float32).reshape(self.group, -1, weight.shape[-1])
            sums += self._product(padded[:, *_under(geometry, tap, sums.shape)], matrices.swapaxes(1, 2))

    def _spread(self, geometry: Geometry, image: np.ndarray, weight: Tensor, sums: np.ndarray) -> None:
        margins = [(pinned(window.before), max(pinned(window.after), 0)) for window in geometry.windows]
        padded = np.pad(sums, [(0, 0), *margins, (0, 0)])
        for tap in itertools.product(*map(range, weight.shape[1:-1])):
            matrices = weight[:, *tap].astype(np.float32).reshape(self.group, -1, weight.shape[-1])
            padded[:, *_under(geometry, tap, image.shape)] += self._product(image, matrices)
        kept = (slice(before, before + size) for (before, _), size in zip(margins, sums.shape[1:], strict=False))
        sums += padded[:, *kept]

    def _product(self, pixels: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """Multiplies each group of channels by its matrix."""
        groups = pixels.reshape(-1, self.group, matrices.shape[1]).swapaxes(0, 1)
        return (groups @ matrices).swapaxes(0, 1).reshape(*pixels.shape[:-1], self.group * matrices.shape[2])


def _under(geometry: Geometry, tap: Ints, shape: Ints) -> list[slice]:
    """Where a tap of each window lies in the padded tensor. `shape` has a pixel for each window."""
    return [
        slice(at * window.dilation, at * window.dilation + (count - 1) * window.stride + 1, window.stride)
        for window, at, count in zip(geometry.windows, tap, shape[1:], strict=False)
    ]
