"""Finds the matrix products that generated kernels can take: a few rows, times weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.index import Index, axis
from ort_ops.indexmap.lazy import Lazy, NotInRegisters, Reader, Row
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, make
from ort_ops.indexmap.scalar import Buffer, Flag, Given, Scalar
from ort_ops.indexmap.sizes import Size, is_empty, pinned
from ort_ops.indexmap.views import View, view_of
from ort_ops.ops.base import constant
from ort_ops.ops.product import LEAST_FOR_TF32, Factors, Product
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, aligned
from ort_ops.schedule.parts import lane_index

EPILOGUE_LANES = (4, 2, 1)
_LONGEST_AXIS = 1 << 24  # Positions along one have 32 bits.


class Weight(NamedTuple):
    """A right factor. `stride` is that of its outer axis in memory, and `width` elements can be loaded at once."""

    address: Size
    stride: int
    columns: int
    transposed: bool
    width: int


class Group(NamedTuple):
    """The places of some products, and of the outputs that read them."""

    members: tuple[int, ...]
    outputs: tuple[int, ...]


class Share(NamedTuple):
    """A thread's part of a group's outputs: the first index of each item, whether it has that item, and the values."""

    first: Index
    when: Scalar
    values: list[Scalar]


class _Elsewhere(Exception):
    """An output reads a product at another place than its own."""


class Epilogue:
    """A product's outputs, as expressions of the sums that a thread of few_rows.cuh has gathered."""

    def __init__(self, op: Product, maps: IndexMaps, factors: Factors) -> None:
        self._rows, self._scale = factors.left.shape[0], op.scale
        self._index: Index | None = None  # Of the elements that are being read.
        self._members: Sequence[int] = ()
        products = [self._product(maps, place, right) for place, right in enumerate(factors.rights)]
        self.outputs: list[Lazy] = op.finish(maps, factors, products)

    def read(self, number: int, group: Group, columns: int, lanes: int) -> Share:
        row, vector = axis("tile.row(i)", self._rows, BY_ITEM), axis("tile.vector(i)", columns // lanes, BY_ITEM)
        index, when = row * columns + vector * lanes, make(Flag, f"tile.live(i, {number})", BY_ITEM)
        self._index, self._members, reader = index + lane_index(lanes), group.members, Reader()
        return Share(index, when, [reader.read(self.outputs[place], self._index, when) for place in group.outputs])

    def _product(self, maps: IndexMaps, place: int, right: Lazy) -> Lazy:
        def rule(index: Index, when: Scalar | None) -> Scalar:
            if index is not self._index:
                raise _Elsewhere
            text = f"tile.sums[{self._members.index(place)}][i].at[l]"
            return make(Given, dtypes.FLOAT32, text, BY_ITEM | BY_LANE)

        sums = Lazy(dtypes.FLOAT32, (self._rows, right.shape[1]), rule)
        if self._scale != 1:
            sums = maps.map("multiply", sums, constant(maps, self._scale, dtypes.FLOAT32))
        return maps.convert(sums, right.dtype)


@dataclass(frozen=True, eq=False)
class FewRows:
    """`carried` are the places of the outputs that read no product, and have the left factor's count. No launch writes
    the `constants`.
    """

    left: Lazy
    rows: Size
    inner: int
    weights: tuple[Weight, ...]
    epilogue: Epilogue
    groups: tuple[Group, ...]
    carried: tuple[int, ...]
    constants: Collection[Buffer]
    tf32: bool

    @property
    def dtype(self) -> DType:
        return self.left.dtype

    @property
    def members(self) -> int:
        return len(self.groups[0].members)

    @property
    def columns(self) -> list[int]:
        """Of each group."""
        return [self.weights[group.members[0]].columns for group in self.groups]

    @property
    def transposed(self) -> bool:
        return self.weights[0].transposed

    @property
    def width(self) -> int:
        return min(weight.width for weight in self.weights)

    @property
    def prologue(self) -> list[Lazy]:
        return [self.left, *(self.epilogue.outputs[place] for place in self.carried)]

    def read_prologue(self, row: Index, column: Index) -> list[Scalar]:
        """Raises `NotInRegisters` if it has a reduction that is not along the left factor's rows."""
        reader = Reader(Row(self.inner, column))
        return [reader.read(tensor, row * self.inner + column, None) for tensor in self.prologue]


def few_rows(op: Product, maps: IndexMaps, factors: Factors) -> FewRows | None:
    """None unless the right factors are weights, and each output is pointwise in products or is like the left one."""
    left, constants = factors.left, {each.form for each in factors.weights if isinstance(each.form, Buffer)}
    if len(left.shape) > 2 or left.shape[0] > tuning.TENSOR_ROWS[-1]:
        return None
    found = [_weight(right, constants) for right in factors.rights]
    weights = tuple(filter(None, found))
    if len(weights) < len(found) or len({weight.transposed for weight in weights}) > 1:
        return None
    rows, inner, epilogue = left.shape[0], pinned(left.shape[1]), Epilogue(op, maps, factors)
    if any(is_empty(output.shape) for output in epilogue.outputs):
        return None
    reads = op.products_read
    carried = tuple(place for place, read in enumerate(reads) if not read)
    groups = _groups(reads)
    if {len(group.members) for group in groups} not in ({1}, {2}, {4}):
        return None
    if any(epilogue.outputs[place].count != rows * inner for place in carried):
        return None
    for number, group in enumerate(groups):
        columns, *others = {weights[member].columns for member in group.members}
        if others or any(epilogue.outputs[place].count != rows * columns for place in group.outputs):
            return None
        try:
            for lanes in EPILOGUE_LANES:
                if columns % lanes == 0:
                    epilogue.read(number, group, columns, lanes)
        except (_Elsewhere, NotInRegisters):
            return None
    tf32 = op.tf32 and any(inner * weight.columns >= LEAST_FOR_TF32 for weight in weights)
    return FewRows(left, rows, inner, weights, epilogue, groups, carried, constants, tf32)


def rows_in_memory(matrix: Lazy) -> View | None:
    """Its view, if each row starts on a vector and has no gaps."""
    view = view_of(matrix)
    if view is None or view.strides[1] != 1 or view.strides[0] < 0:
        return None
    return view if aligned(VECTOR_BYTES, view.address, view.strides[0] * matrix.dtype.itemsize) else None


def _weight(right: Lazy, constants: Collection[Buffer]) -> Weight | None:
    view = view_of(right)
    if view is None or view.buffer not in constants:
        return None
    (inner, columns), (down, across) = map(pinned, right.shape), map(pinned, view.strides)
    transposed = across != 1 and down == 1
    stride, length = (across, inner) if transposed else (down, columns)
    if not (transposed or across == 1) or not 0 <= stride < _LONGEST_AXIS or max(inner, columns) >= _LONGEST_AXIS:
        return None
    widths = (VECTOR_BYTES // right.dtype.itemsize >> halvings for halvings in range(4))
    width = next(
        w for w in widths if w == 1 or (aligned(w, stride, length) and aligned(w * right.dtype.itemsize, view.address))
    )
    return Weight(view.address, stride, columns, transposed, width)


def _groups(reads: Sequence[set[int]]) -> tuple[Group, ...]:
    joined: list[set[int]] = []
    for read in filter(None, reads):
        joined = [*(each for each in joined if not each & read), read.union(*(each for each in joined if each & read))]
    return tuple(
        Group(tuple(sorted(members)), tuple(place for place, read in enumerate(reads) if read & members))
        for members in joined
    )
