"""Chooses how a convolution runs: channel by channel, as an implicit product, or in cuDNN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Shape, Size, assume, ceiling_divide, product, total, typically
from ort_ops.ops.base import Ints
from ort_ops.ops.convolution import Convolution, Geometry
from ort_ops.ops.fused import Program
from ort_ops.schedule.card import VECTOR_BYTES, WARP, aligned
from ort_ops.schedule.choices import Chooser

FIRST_WITH_MMA, WITH_GROUPS = 80, 90  # Architectures.
STEP_BYTES = 128  # As in implicit.cuh.
# A tile is taken if it gives blocks to this share of the multiprocessors, and wastes at most this share of its columns.
_ENOUGH_BLOCKS, _MOST_SPARE_COLUMNS = 0.7, 0.25
_LEAST_WORKSPACE_BYTES = 4 << 20


class Depthwise(NamedTuple):
    """A block has 2^`slice_bits` vectors of each pixel."""

    items: int
    lanes: int
    slice_bits: int


class Tile(NamedTuple):
    """The parameters of implicit.cuh. The warps lie `down` by `across`."""

    rows: int
    columns: int
    down: int
    across: int
    stages: int
    resident: int
    unit: str = "BY_WARP"
    lag: int = 0

    @property
    def threads(self) -> int:
        return self.down * self.across * WARP

    def shared_bytes(self, dtype: DType) -> int:
        ring = self.stages * (self.rows + self.columns) * STEP_BYTES
        return max(ring, self.rows * (self.columns + 8) * dtype.itemsize) + 1024 * (self.unit == "BY_GROUP")


# Each list goes from the fastest on a full card to the one that makes the most blocks.
_NARROW_TILES = [Tile(128, 32, 4, 1, 3, 3), Tile(32, 32, 2, 2, 4, 4)]
_SINGLE_TILES = [Tile(128, 64, 4, 1, 3, 3), Tile(64, 64, 2, 2, 3, 4), *_NARROW_TILES]
_HALF_TILES = [Tile(128, 128, 4, 2, 3, 2), *_SINGLE_TILES]
_GROUP_TILES = [
    Tile(128, 128, 8, 1, 3, 2, "BY_GROUP"),
    Tile(64, 128, 4, 1, 4, 2, "BY_GROUP", 1),
    Tile(128, 64, 8, 1, 3, 3, "BY_GROUP"),
    Tile(64, 64, 4, 1, 4, 3, "BY_GROUP", 1),
    *_NARROW_TILES,
]


def lanes_of(geometry: Geometry, dtype: DType) -> int:
    return math.gcd(geometry.filters, VECTOR_BYTES // dtype.itemsize)


def is_generated(op: Convolution, dtype: DType, weight: Ints, architecture: int) -> bool:
    """Whether a kernel of ours runs it, for a weight of this shape. Such a kernel takes any epilogue."""
    is_dense = op.group == 1 and not op.transposed and weight[-1] * dtype.itemsize % VECTOR_BYTES == 0
    return op.depthwise or (is_dense and architecture >= FIRST_WITH_MMA)


def choose(chooser: Chooser, op: Convolution, geometry: Geometry, dtype: DType) -> Depthwise | Tile | None:
    """None stands for cuDNN. A plan that seldom runs takes it, so as to compile nothing."""
    if op.depthwise:
        return _depthwise(chooser, geometry, dtype)
    weight = (geometry.filters, *(window.taps for window in geometry.windows), geometry.channels // op.group)
    if chooser.rare or not is_generated(op, dtype, weight, chooser.card.architecture):
        return None
    tiles = _GROUP_TILES if chooser.card.architecture == WITH_GROUPS else _HALF_TILES
    if dtype == dtypes.FLOAT32:
        tiles = [tile if op.tf32 else tile._replace(unit="BY_THREAD") for tile in _SINGLE_TILES]
    filters, windows = geometry.filters, product(geometry.shape[:-1])
    tiles = [
        each
        for each in tiles
        if -filters % each.columns <= _MOST_SPARE_COLUMNS * each.columns * -(-filters // each.columns)
    ] or tiles[-2:]
    enough = int(_ENOUGH_BLOCKS * chooser.card.multiprocessors)
    blocks = (ceiling_divide(windows, each.rows) * -(-filters // each.columns) for each in tiles)
    first = next((place for place, count in enumerate(blocks) if typically(count >= enough)), len(tiles) - 1)
    return tiles[chooser.pick("convolution.tile", [first, min(first + 1, len(tiles) - 1), max(first - 1, 0)])]


def _depthwise(chooser: Chooser, geometry: Geometry, dtype: DType) -> Depthwise:
    last, lanes = geometry.windows[-1], lanes_of(geometry, dtype)
    lanes = min(lanes, 4) if last.taps > 7 else lanes
    items = chooser.pick(
        "depthwise.items", [4, 2] if last.dilation == 1 and last.stride <= 2 and not chooser.rare else [1]
    )
    vectors = geometry.filters // lanes
    return Depthwise(items, lanes, next(bits for bits in (3, 2, 1, 0) if -vectors % (1 << bits) * 6 <= vectors))


def workspace_bytes(op: Convolution, geometry: Geometry, tensors: Sequence[Buffer]) -> Size:
    """For cuDNN, which copies the tensors of all but its best cases into another layout."""
    dtype = tensors[0].dtype
    is_direct = dtype in dtypes.HALVES and aligned(VECTOR_BYTES // dtype.itemsize, geometry.channels, geometry.filters)
    return _LEAST_WORKSPACE_BYTES + (
        0 if is_direct else total(each.count for each in tensors) * dtype.itemsize * 5 // 4
    )


class LibraryEpilogue(NamedTuple):
    """The first `steps` of an epilogue, as `relu(sums + bias + residual)`. The addends are places among its inputs."""

    steps: int = 0
    residual: int | None = None
    bias: int | None = None
    relu: bool = False


def library_epilogue(op: Convolution, program: Program, shapes: Sequence[Shape]) -> LibraryEpilogue:
    """What cuDNN has compiled kernels for, which all start with a bias. `shapes` are those of the program's inputs."""
    found, value, sums = LibraryEpilogue(), 0, shapes[0]
    for number, step in enumerate(() if op.transposed else program.steps, 1):
        others = [each for each in step.inputs if each != value]
        if (
            found.relu
            or len(others) != len(step.inputs) - 1
            or any(value in each.inputs for each in program.steps[number:])
        ):
            break
        if step.op_type == "Relu" and found.bias is not None:
            found = found._replace(steps=number, relu=True)
        elif step.op_type != "Add" or (place := others[0]) is None or not 0 < place < len(shapes):
            break
        elif found.bias is None and _is_like(shapes[place], sums[-1:]):
            found = found._replace(steps=number, bias=place)
        elif found.bias is not None and found.residual is None and _is_like(shapes[place], sums):
            found = found._replace(steps=number, residual=place)
        else:
            break
        value = len(shapes) + len(program.constants) + number - 1
    return found


def _is_like(shape: Shape, other: Shape) -> bool:
    return len(shape) == len(other) and all(
        typically(a == b) and assume(a == b) for a, b in zip(shape, other, strict=True)
    )
