"""Chooses among the schedules that suit any expression: vectors in order, and transposed tiles."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ort_ops.indexmap.index import Axis, Digit, Index, axis
from ort_ops.indexmap.lazy import Lazy, Strided
from ort_ops.indexmap.nodes import BY_LANE, Node, reachable
from ort_ops.indexmap.scalar import Buffer, Load, Scalar
from ort_ops.indexmap.sizes import (
    Size,
    as_extent,
    assume,
    ceiling_divide,
    log2_ceiling,
    maximum,
    minimum,
    prefer,
    product,
    typically,
    wish_for_multiple,
)
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import FarRepeat, Part, Target, Tiles, Vectors, lane_index, read

_Plane = tuple[Size, Size]
_Item = TypeVar("_Item")


def pointwise(chooser: Chooser, targets: Sequence[Target]) -> list[Part]:
    """Writes any tensors. Those with as many elements share a part, and the work that they have in common."""
    parts = []
    for group in _grouped(targets, lambda target: (target.buffer.count,)):
        planes = [_transposed_plane(target) for target in group]
        # A target that is not transposed is as fast in any part.
        usual = next(filter(None, planes), ())
        for pairs in _grouped(list(zip(group, planes, strict=True)), lambda pair: pair[1] or usual):  # noqa: B023  # It is called at once.
            parts.append(_part(chooser, tuple(target for target, _ in pairs), pairs[0][1] or usual))
    return parts


def _grouped(items: Sequence[_Item], sizes: Callable[[_Item], Sequence[Size]]) -> list[list[_Item]]:
    groups: list[list[_Item]] = []
    for item in items:
        for group in groups:
            if all(prefer(a == b) for a, b in zip(sizes(group[0]), sizes(item), strict=True)):
                group.append(item)
                break
        else:
            groups.append([item])
    return groups


def _part(chooser: Chooser, targets: tuple[Target, ...], plane: _Plane | tuple[()]) -> Part:
    count = targets[0].buffer.count
    probe = read(targets, axis("position", count), None)
    lanes, nodes = widest_lanes(targets, large_loads(probe, count)), reachable(probe)
    if plane and assume(count != 0) and chooser.pick("transpose", ["tiles", "vectors"]) == "tiles":
        return _tiles(chooser, targets, *plane, lanes, nodes)
    while lanes > 1 and len(nodes) * lanes > tuning.MOST_UNROLLED_NODES < _unrolled_nodes(targets, lanes):
        lanes //= 2
    vectorised = _can_vectorise(targets, lanes)
    if not vectorised:
        wish_for_multiple(targets[0].tensor.shape[-1], lanes)
    if not vectorised and (chooser.general or count >= tuning.WORTH_NARROWER_VECTORS):
        narrower = next((width for width in (8, 4) if width < lanes and _can_vectorise(targets, width)), None)
        vectorised, lanes = narrower is not None, narrower or lanes
    if chooser.rare:
        lanes = lanes if vectorised and aligned(lanes, count) else 1
        return Vectors(targets, 1 if lanes > 1 else tuning.VECTOR_ITEMS[0], lanes, False, None)
    fitting = [items for items in tuning.VECTOR_ITEMS if items * len(nodes) * lanes <= tuning.MOST_UNROLLED_NODES]
    # Unless the inner axis rules a tail out, there is a part for it, so that a new length needs no new kernel.
    may_come = not chooser.general and (not vectorised or not any(isinstance(node, Digit) for node in nodes))
    tail = lanes > 1 and (may_come or not aligned(lanes, count))
    return Vectors(targets, chooser.pick("vectors.items", [*fitting, 1]), lanes, tail, far_repeat(targets[0].tensor))


def _tiles(
    chooser: Chooser, targets: tuple[Target, ...], rows: Size, columns: Size, widest: int, nodes: Sequence[Node]
) -> Tiles:
    """A square tile, or one column of it if the rows are ragged."""
    few_loads = sum(isinstance(node, Load) for node in nodes) <= tuning.LOADS_OF_A_LARGE_TILE
    side = min(widest, 8 if few_loads else 4 if len(nodes) <= tuning.NODES_OF_A_MEDIUM_TILE else 2)
    side = chooser.pick("tiles.side", [side, min(side, max(side // 2, 2))])
    items = max(side, 2)
    wish_for_multiple(rows, items)
    wish_for_multiple(columns, side)
    lanes = side if aligned(side, columns) else 1
    row_bits = minimum(log2_ceiling(ceiling_divide(rows, items)), 3)
    column_bits = minimum(log2_ceiling(columns // lanes), maximum(3 if lanes > 1 else 4, 5 - row_bits))
    return Tiles(targets, rows, columns, items, lanes, row_bits, column_bits)


def _vector_of(targets: Sequence[Target], lanes: int) -> list[Scalar]:
    vectors = as_extent(targets[0].buffer.count // lanes)
    return read(targets, axis("vector", vectors) * lanes + lane_index(lanes), None)


def _can_vectorise(targets: Sequence[Target], lanes: int) -> bool:
    return is_vectorised(_vector_of(targets, lanes))


def _unrolled_nodes(targets: Sequence[Target], lanes: int) -> int:
    """What the lanes share, such as the place of a window over channels, is computed once."""
    nodes = reachable(_vector_of(targets, lanes))
    return sum(lanes if node.varies & BY_LANE and not isinstance(node, Index) else 1 for node in nodes)


def is_vectorised(values: Sequence[Scalar]) -> bool:
    """Whether no lane needs a division of its own."""
    return not any(isinstance(node, Digit) and _divides_lanes(node.number) for node in reachable(values))


def _divides_lanes(number: Index) -> bool:
    """Whether it holds the lane beside other terms. A digit of the lane alone is known when compiling."""
    return len(number.terms) > 1 and any(isinstance(atom, Axis) and atom.varies & BY_LANE for atom, _ in number.terms)


def large_loads(values: Sequence[Scalar], count: Size) -> list[Load]:
    """The loads that are a real share of the traffic of `count` output elements."""
    return [node for node in reachable(values) if isinstance(node, Load) and typically(node.buffer.count * 2 >= count)]


def widest_lanes(targets: Sequence[Target], loads: Sequence[Load]) -> int:
    """As many elements as fill a vector of the widest type that is streamed."""
    streamed: list[Buffer] = [target.buffer for target in targets] + [load.buffer for load in loads]
    return VECTOR_BYTES // max((buffer.dtype.itemsize for buffer in streamed), default=4)


def far_repeat(tensor: Lazy) -> FarRepeat | None:
    best = None
    axes = tensor.form.axes if isinstance(tensor.form, Strided) else ()
    for position, (repeats, stride) in enumerate(axes):
        if prefer(stride == 0):
            inner = axes[position + 1 :]
            input_bytes = product(extent for extent, step in inner if not prefer(step == 0)) * tensor.dtype.itemsize
            if prefer(input_bytes >= tuning.FAR_REPEAT_BYTES) and (best is None or prefer(repeats > best.repeats)):
                best = FarRepeat(repeats, product(extent for extent, _ in inner))
    return best


def largest(items: Sequence[_Item], size: Callable[[_Item], Size]) -> _Item:
    best = items[0]
    for item in items[1:]:
        if typically(size(item) > size(best)):
            best = item
    return best


def _transposed_plane(target: Target) -> _Plane | None:
    """The rows and columns of an output that runs across an input, which is contiguous down those rows."""
    count = target.buffer.count
    position = axis("position", count)
    loads = [node for node in reachable(read([target], position, None)) if isinstance(node, Load)]
    planes = [(load.buffer.count, plane) for load in loads if (plane := _plane_of(load, position, count))]
    return largest(planes, lambda pair: pair[0])[1] if planes else None


def _plane_of(load: Load, position: Index, count: Size) -> _Plane | None:
    def is_near(step: Size) -> bool:
        return typically(step >= -2) and typically(step <= 2)

    digits = [(atom, step) for atom, step in load.index.terms if isinstance(atom, Digit) and atom.number is position]
    inner = next((atom for atom, step in digits if prefer(atom.divisor == 1) and not is_near(step)), None)
    if inner is None:
        return None
    down = next((atom for atom, step in digits if prefer(step == 1)), None)
    rows, columns = (count // inner.extent, inner.extent) if down is None else (down.extent, down.divisor)
    return (rows, columns) if prefer(count % (rows * columns) == 0) else None
