"""Chooses how a convolution runs: channel by channel, as an implicit product, or in cuDNN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import (
    Shape,
    Size,
    assume,
    ceiling_divide,
    indicator,
    is_literal,
    maximum,
    product,
    total,
    typically,
)
from ort_ops.ops.base import Ints
from ort_ops.ops.convolution import Convolution, Geometry
from ort_ops.ops.fused import Program
from ort_ops.schedule.card import VECTOR_BYTES, WARP, Card, aligned
from ort_ops.schedule.choices import Chooser

FIRST_WITH_MMA, WITH_GROUPS = 80, 90  # Architectures.
STEP_BYTES = 128  # As in implicit.cuh.

# These change speed, and never a result. They were fitted on an H100.
_ENOUGH_BLOCKS = 0.6  # A tile is taken if it gives blocks to this share of the multiprocessors.
_COST_OF_ROWS = 64  # Each tile reads its rows anew, which costs as much as so many more columns.
_SHARE_FOR_SMALL_TILES = 4  # They read four times as much, and win where large ones use a quarter of the card.
_FEWEST_STEPS = 8  # Of a block that shares its tile.
_MOST_SMALL_STEPS = 18  # So few take a small tile less time than a cluster needs to add up its parts.
_WIDEST_MARGIN = 72  # The rows that a tile holds for its later taps.
_WIDEST_POINTWISE = 512
_HEAVY_DEPTH, _HEAVY_WEIGHTS = 256, 1 << 16
_MOST_UNROLLED_TAPS = 64
_LEAST_WORKSPACE_BYTES = 4 << 20


class Depthwise(NamedTuple):
    """The parameters of depthwise.cuh."""

    unrolled: int
    lanes: int
    down: int
    across: int
    threads: int = 128


class Tile(NamedTuple):
    """The parameters of implicit.cuh. The warps that multiply lie `down` by `across`. A group may have `lag` steps
    under way. If there are `loaders`, those threads do all the copying. The rows of a `pointwise` layer are just
    its pixels.
    """

    rows: int
    columns: int
    down: int
    across: int
    stages: int
    resident: int
    unit: str = "BY_WARP"
    lag: int = 0
    loaders: int = 0
    splits: int = 1
    taps: int = 1
    dilation: int = 1
    pointwise: int = 0

    @property
    def threads(self) -> int:
        return self.down * self.across * WARP + self.loaders

    def shared_bytes(self, dtype: DType) -> int:
        held_rows, row_stages = (
            self.rows + -(-(self.taps - 1) * self.dilation // 8) * 8,
            (self.stages + self.taps - 2) // self.taps + 1,
        )
        rings = (self.stages * self.columns + row_stages * held_rows) * STEP_BYTES
        sums = self.rows * (self.columns + 8) * (dtype.itemsize if self.splits == 1 else 4)
        return max(rings, sums) + 1024 * (self.unit == "BY_GROUP")

    def line(self, geometry: Geometry) -> Size:
        """Its rows along the last axis. Where taps share them, one margin serves as the next line's too."""
        last = geometry.windows[-1]
        return last.count if self.taps == 1 else maximum(last.size + maximum(last.before, last.after), last.count)

    def all_rows(self, geometry: Geometry) -> Size:
        return product(geometry.shape[:-2]) * self.line(geometry)

    def blocks(self, geometry: Geometry) -> Size:
        return ceiling_divide(self.all_rows(geometry), self.rows) * (-(-geometry.filters // self.columns) * self.splits)


# Each with 1 if it is the one that runs, and else 0. cuDNN runs a convolution that has none.
Kernels = list[tuple[Depthwise | Tile, Size]]

# For a full card, by their columns. Several blocks share a multiprocessor, so that one's epilogue hides behind another.
_NARROWEST = Tile(128, 32, 4, 1, 3, 3)
_WARP_TILES = {128: Tile(128, 128, 4, 2, 3, 2), 64: Tile(128, 64, 4, 1, 3, 3), 32: _NARROWEST}
_GROUP_TILES = {128: Tile(128, 128, 8, 1, 3, 2, "BY_GROUP"), 64: Tile(128, 64, 8, 1, 3, 3, "BY_GROUP"), 32: _NARROWEST}
# For a card that those leave partly empty: a multiprocessor's one block, and then smaller tiles.
_ALONE = Tile(128, 128, 8, 1, 6, 1, "BY_GROUP", lag=1, loaders=128)
_MEDIUM_IN_GROUPS, _MEDIUM = Tile(64, 64, 4, 1, 4, 3, "BY_GROUP", lag=1), Tile(64, 64, 2, 2, 3, 4)
_SMALL = Tile(32, 32, 2, 2, 4, 4)


def lanes_of(geometry: Geometry, dtype: DType) -> int:
    return math.gcd(geometry.filters, VECTOR_BYTES // dtype.itemsize)


def _is_heavy(dtype: DType, filters: int, depth: int, architecture: int) -> bool:
    """Whether a layer is bound by arithmetic at which NVIDIA's libraries beat our kernel by half or more."""
    has_groups = architecture == WITH_GROUPS and dtype in dtypes.HALVES
    return not has_groups and depth >= _HEAVY_DEPTH and depth * filters >= _HEAVY_WEIGHTS


def is_product(dtype: DType, filters: int, channels: int, architecture: int) -> bool:
    """Whether a 1x1 layer is better off as a MatMul. Our kernel costs nothing at a new size, and takes any epilogue."""
    is_taken = architecture >= FIRST_WITH_MMA and channels * dtype.itemsize % VECTOR_BYTES == 0
    # A layer that widens a few channels is bound by its stores, and a kernel for its activation would double them.
    is_heavy = _is_heavy(dtype, filters, channels, architecture) and (channels > _HEAVY_DEPTH or filters <= channels)
    return not is_taken or min(filters, channels) > _WIDEST_POINTWISE or is_heavy


def is_generated(op: Convolution, dtype: DType, weight: Ints, architecture: int) -> bool:
    """Whether a kernel of ours runs it, for a weight of this shape. Such a kernel takes any epilogue."""
    is_dense = op.group == 1 and not op.transposed and weight[-1] * dtype.itemsize % VECTOR_BYTES == 0
    # Signals seldom have the same length twice. Without tensor cores, cuDNN turns the tensors channels-first and back.
    suits_cudnn = len(op.strides) > 1 and (op.tf32 or dtype in dtypes.HALVES)
    is_left = suits_cudnn and _is_heavy(dtype, weight[0], math.prod(weight[1:]), architecture)
    return op.depthwise or (is_dense and architecture >= FIRST_WITH_MMA and not is_left)


def choose(chooser: Chooser, op: Convolution, geometry: Geometry, dtype: DType) -> Kernels:
    if op.depthwise:
        return [(_depthwise(chooser, geometry, dtype), 1)]
    weight = (geometry.filters, *geometry.kernel, geometry.channels // op.group)
    if not is_generated(op, dtype, weight, chooser.card.architecture):
        return []
    filters, card = geometry.filters, chooser.card
    has_groups, is_half = card.architecture == WITH_GROUPS, dtype in dtypes.HALVES
    columns = min((128, 64, 32), key=lambda width: -(-filters // width) * (width + _COST_OF_ROWS))
    large = _GROUP_TILES[columns] if has_groups and is_half else _WARP_TILES[columns if is_half else min(columns, 64)]
    if chooser.rare:
        options: list[tuple[Tile, Size]] = [(_SMALL, 1)]
    elif chooser.general:
        # The sizes decide between two tiles as the plan runs.
        is_small = large.blocks(geometry) * _SHARE_FOR_SMALL_TILES < card.multiprocessors
        options = [(large, 1 - indicator(is_small)), (_SMALL, indicator(is_small))]
    else:
        tiles = _fitted(large, has_groups and (is_half or op.tf32) and columns, geometry, dtype, card)
        options = [(tiles[chooser.pick("convolution.tile", range(len(tiles)))], 1)]
        if geometry.kernel == op.strides == (1,) * len(op.strides) and not any(op.pads):
            options = [(options[0][0]._replace(pointwise=1), 1)]
    if not (is_half or op.tf32):
        options = [(tile._replace(unit="BY_THREAD"), is_taken) for tile, is_taken in options]
    return [(tile, is_taken) for tile, is_taken in options if not is_literal(is_taken, 0)]


def _fitted(large: Tile, group_columns: int, geometry: Geometry, dtype: DType, card: Card) -> list[Tile]:
    """The tile that is likely to be the fastest at these sizes, and its rivals."""
    last, enough = geometry.windows[-1], int(_ENOUGH_BLOCKS * card.multiprocessors)
    steps = geometry.channels * math.prod(geometry.kernel) * dtype.itemsize // STEP_BYTES

    def sharing(tile: Tile, stages: int) -> Tile | None:
        shared = tile._replace(stages=stages, taps=last.taps, dilation=last.dilation)
        fits = last.stride == 1 and last.taps > 2 and (last.taps - 1) * last.dilation <= _WIDEST_MARGIN
        fits = fits and (shared.shared_bytes(dtype) + 1024) * shared.resident <= card.shared_bytes + 1024
        is_deep = geometry.channels * math.prod(geometry.kernel[:-1]) * dtype.itemsize >= STEP_BYTES
        return shared if fits and is_deep and shared.line(geometry) * 5 <= last.count * 6 else None

    def split(tile: Tile, most: int, room: int) -> Tile:
        counts = (n for n in (8, 4, 2) if n <= most and card.architecture == WITH_GROUPS and steps >= n * _FEWEST_STEPS)
        return tile._replace(splits=next((n for n in counts if tile.blocks(geometry) * n <= room), 1))

    tiles = [large]
    if group_columns > 32:
        wide = _GROUP_TILES[group_columns]._replace(resident=2, rows=128 if group_columns == 128 else 256)
        tiles[:0] = filter(None, [sharing(wide, 4)])
    if (
        group_columns == 128
        and dtype in dtypes.HALVES
        and (alone := sharing(_ALONE, 7) or _ALONE).blocks(geometry) <= card.multiprocessors
    ):
        tiles = [split(alone, 2, card.multiprocessors)] if steps >= _FEWEST_STEPS else [large]
    if large.columns > 32:
        tiles.append(split(_MEDIUM_IN_GROUPS if large.unit == "BY_GROUP" else _MEDIUM, 8, card.multiprocessors))
    tiles.append(split(_SMALL, 4, card.multiprocessors))
    first = next((place for place, tile in enumerate(tiles) if tile.blocks(geometry) >= enough), len(tiles) - 1)
    if tiles[first].columns == 64 and tiles[first].splits > 1 and steps <= _MOST_SMALL_STEPS:
        first = len(tiles) - 1
    return [tiles[first], *tiles[max(first - 1, 0) : first], *tiles[first + 1 : first + 2]]


def _depthwise(chooser: Chooser, geometry: Geometry, dtype: DType) -> Depthwise:
    windows = geometry.windows[-2:]
    windows = windows[-1:] if math.prod(window.taps for window in windows) > _MOST_UNROLLED_TAPS else windows
    taps = math.prod(window.taps for window in windows)
    lanes = min(lanes_of(geometry, dtype), 4 if taps <= 16 else 2)
    side = 1 if chooser.rare else chooser.pick("depthwise.side", [4, 2])
    sides = [max(side // window.stride, 1) if window.dilation == 1 else 1 for window in windows]
    return Depthwise(len(windows), lanes, sides[0] if len(windows) > 1 else 1, sides[-1])


def workspace_bytes(op: Convolution, geometry: Geometry, tensors: Sequence[Buffer]) -> Size:
    """For cuDNN, which copies the tensors of all but its best cases into another layout."""
    dtype = tensors[0].dtype
    is_direct = dtype in dtypes.HALVES or (op.tf32 and len(op.strides) > 1 and op.group == 1)
    if is_direct and not op.transposed and aligned(8, geometry.channels, geometry.filters):
        return _LEAST_WORKSPACE_BYTES
    return _LEAST_WORKSPACE_BYTES + total(each.count for each in tensors) * dtype.itemsize * 5 // 4


class LibraryEpilogue(NamedTuple):
    """The first `steps` of an epilogue, as `relu(sums + bias + residual)`. The addends are places among its inputs."""

    steps: int = 0
    residual: int | None = None
    bias: int | None = None
    relu: bool = False


def library_epilogue(op: Convolution, shapes: Sequence[Shape], kernel: Ints) -> LibraryEpilogue:
    """What cuDNN has compiled kernels for, which all start with a bias. `shapes` are those of the epilogue's inputs."""
    program, found, value, sums = Program.decode(op.epilogue), LibraryEpilogue(), 0, shapes[0]
    for number, step in enumerate(() if op.transposed else program.steps, 1):
        others = [each for each in step.inputs if each != value]
        if (
            found.relu
            or len(others) != len(step.inputs) - 1
            or any(value in each.inputs for each in program.steps[number:])
        ):
            break
        # For a single tap, cuDNN may call cuBLASLt, some of whose ReLUs turn a NaN into 0.
        if step.op_type == "Relu" and found.bias is not None and max(kernel) > 1:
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
