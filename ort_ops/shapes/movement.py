"""Output shapes of the operators that move or select elements."""

from __future__ import annotations

from collections.abc import Callable

from ort_ops.ops.standard.movement import permutation
from ort_ops.symbolic.dims import Dim, Dims, Symbols, exact_quotient, guess, non_negative, product
from ort_ops.symbolic.site import TYPICAL_SIZE, Site, Unknown, normal_axis, operator

Rule = Callable[[Site], list[Dims]]

# No tensor has an axis this long, so a bound of this size means "to the end".
_ENDLESS = 2**48
_INT32_MAX = 2**31 - 1
# The share of a mask that is guessed to be set.
_TYPICAL_SPARSITY = 4


def broadcast(symbols: Symbols, *shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            result[axis] = symbols.broadcast(result[axis], dim)
    return tuple(result)


def replaced(dims: Dims, axis: int, *new: Dim) -> Dims:
    return (*dims[:axis], *new, *dims[axis + 1 :])


def as_size(site: Site, dim: Dim) -> Dim:
    """`dim`, for an operator that fails if it is negative."""
    if isinstance(dim, int) and dim < 0:
        raise Unknown
    return site.symbols.maximum(dim, 0)


def _reshape(site: Site) -> list[Dims]:
    source, target = site.inputs[0].dims, site.required(1, "shape")
    copies_zeros = not site.attribute("allowzero", 0)
    dims: list[Dim] = []
    for axis, size in enumerate(target):
        kept = source[axis] if source is not None and axis < len(source) else None
        if isinstance(size, int):
            if size < -1:
                raise Unknown
            if size == 0 and copies_zeros:
                size = site.symbols.fresh(TYPICAL_SIZE) if kept is None else kept
        elif not non_negative(size):
            size = site.symbols.fresh(abs(guess(size)))
        elif copies_zeros and source is None:
            size = site.symbols.fresh(guess(size))
        elif copies_zeros and kept is not None:
            size = site.symbols.unless_zero(size, kept)
        dims.append(size)
    if dims.count(-1) > 1:
        raise Unknown
    if -1 in dims:
        rest = [dim for dim in dims if dim != -1]
        dims[dims.index(-1)] = site.symbols.fresh(TYPICAL_SIZE) if source is None else _inferred(site, source, rest)
    if source is not None and all(isinstance(d, int) for d in (*source, *dims)) and product(source) != product(dims):
        raise Unknown
    return [tuple(dims)]


def _inferred(site: Site, source: Dims, others: list[Dim]) -> Dim:
    """The size that a -1 stands for."""
    if 0 in others:
        return site.symbols.fresh(1)
    above, below = list(source), []
    for dim in others:
        if dim in above:
            above.remove(dim)
        else:
            below.append(dim)
    total, known = product(above), product(below)
    exact = exact_quotient(total, known)
    if exact is not None:
        return exact
    return site.symbols.derived("Inferred", (*source, -1, *others), guess(total) // max(guess(known), 1))


def _flatten(site: Site) -> list[Dims]:
    dims, axis = site.dims(), site.attribute("axis", 1)
    if abs(axis) > len(dims):
        raise Unknown
    return [(product(dims[:axis]), product(dims[axis:]))]


def _squeeze(site: Site) -> list[Dims]:
    dims, axes = site.dims(), site.numbers(1, "axes")
    if not axes:
        if axes is not None or not all(isinstance(dim, int) for dim in dims):
            raise Unknown
        return [tuple(dim for dim in dims if dim != 1)]
    dropped = {normal_axis(axis, len(dims)) for axis in axes}
    if any(isinstance(dims[axis], int) and dims[axis] != 1 for axis in dropped):
        raise Unknown
    return [tuple(dim for axis, dim in enumerate(dims) if axis not in dropped)]


def _unsqueeze(site: Site) -> list[Dims]:
    dims, axes = list(site.dims()), site.numbers(1, "axes") or []
    added = {normal_axis(axis, len(dims) + len(axes)) for axis in axes}
    if len(added) != len(axes):
        raise Unknown
    for axis in sorted(added):
        dims.insert(axis, 1)
    return [tuple(dims)]


def _expand(site: Site) -> list[Dims]:
    return [broadcast(site.symbols, site.dims(), tuple(as_size(site, size) for size in site.required(1)))]


def _tile(site: Site) -> list[Dims]:
    return [tuple(dim * as_size(site, count) for dim, count in zip(site.dims(), site.required(1), strict=True))]


def slice_bounds(site: Site) -> dict[int, tuple[Dim, Dim, int]]:
    """The start, end and step of each sliced axis."""
    starts, ends = site.required(1, "starts"), site.required(2, "ends")
    axes = site.numbers(3, "axes") or range(len(starts))
    steps = site.numbers(4) or [1] * len(starts)
    rank = len(site.dims())
    bounds = {normal_axis(a, rank): (b, c, d) for a, b, c, d in zip(axes, starts, ends, steps, strict=True)}
    if len(bounds) != len(starts) or 0 in steps:
        raise Unknown
    return bounds


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The positions that ORT's Slice reads."""
    start += size if start < 0 else 0
    if step > 0:
        return range(min(max(start, 0), size), min(max(end + size if end < 0 else end, 0), size), step)
    # Unlike the specification, ORT takes the largest integers to mean "to the end" in this direction too.
    end = -1 if end in (_INT32_MAX, 2**63 - 1) else min(max(end + size if end < 0 else end, -1), size - 1)
    return range(min(max(start, 0), size - 1), end, step)


def _sliced(symbols: Symbols, size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(slice_range(size, start, end, step))

    def position(bound: Dim) -> Dim | None:
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return size if bound > 0 else 0
        if non_negative(bound):
            return symbols.minimum(bound, size)
        return symbols.maximum(size + bound, 0) if non_negative(-1 - bound) else None

    first, last = (position(start), position(end)) if step > 0 else (None, None)
    if first is None or last is None:
        typical = len(slice_range(max(guess(size), 0), guess(start), guess(end), step))
        return symbols.derived("Slice", (size, start, end, step), typical)
    return symbols.divide(symbols.maximum(last - first, 0) + (step - 1), step)


def _slice(site: Site) -> list[Dims]:
    dims = list(site.dims())
    for axis, bounds in slice_bounds(site).items():
        dims[axis] = _sliced(site.symbols, dims[axis], *bounds)
    return [tuple(dims)]


def _split(site: Site) -> list[Dims]:
    dims, axis, count = site.dims(), site.axis(), len(site.node.outputs)
    size, sections = dims[axis], site.sizes(1, "split")
    if not sections:
        if site.attribute("num_outputs", count) != count:
            raise Unknown
        part = exact_quotient(size, count)
        if part is None and "num_outputs" in site.node.attributes:
            part = site.symbols.divide(size + (count - 1), count)
            sections = [*[part] * (count - 1), size - part * (count - 1)]
        else:
            sections = [site.symbols.divide(size, count)] * count
    excess = sum(sections) - size
    if len(sections) != count or (isinstance(excess, int) and excess):
        raise Unknown
    return [replaced(dims, axis, as_size(site, section)) for section in sections]


def sequence_split(site: Site) -> Site:
    """The SplitToSequence node whose parts a SequenceAt picks from."""
    maker = site.node.inputs[0].producer() if site.node.inputs[0] else None
    if maker is None or operator(maker) != "SplitToSequence":
        raise Unknown
    return Site(maker, site.facts, site.opset)


def _sequence_at(site: Site) -> list[Dims]:
    split = sequence_split(site)
    dims, axis = split.dims(), split.axis()
    if not split.has(1):
        return [replaced(dims, axis, *[1] * bool(split.attribute("keepdims", 1)))]
    if not split.attribute("keepdims", 1):  # The specification ignores it beside lengths, and ORT may not.
        raise Unknown
    lengths, position = split.inputs[1].typical_contents, site.inputs[1].typical_contents
    typical = guess(dims[axis])
    if lengths is not None and position is not None:
        typical = min(typical, int(lengths[position.item()] if lengths.ndim else lengths))
    return [replaced(dims, axis, site.symbols.fresh(typical))]


def _concat(site: Site) -> list[Dims]:
    axis = site.axis()
    shapes = [site.dims(position) for position in range(len(site.inputs))]
    # ORT ignores the other sizes of an empty input.
    shapes = [dims for dims in shapes if dims[axis] != 0] or shapes[:1]
    columns = list(zip(*shapes, strict=True))
    if any(len({dim for dim in column if isinstance(dim, int)}) > 1 for column in columns[:axis] + columns[axis + 1 :]):
        raise Unknown
    dims = tuple(next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns)
    return [replaced(dims, axis, sum(columns[axis]))]


def _pad(site: Site) -> list[Dims]:
    dims, pads = list(site.dims()), site.required(1, "pads")
    axes = site.numbers(3) or range(len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = as_size(site, dims[axis] + before + after)
    return [tuple(dims)]


def _depth_to_space(site: Site) -> list[Dims]:
    (batch, channels, height, width), block = site.dims(), as_size(site, site.attribute("blocksize"))
    return [(batch, site.symbols.divide(channels, block * block), height * block, width * block)]


def _space_to_depth(site: Site) -> list[Dims]:
    (batch, channels, height, width), block = site.dims(), as_size(site, site.attribute("blocksize"))
    return [(batch, channels * block * block, site.symbols.divide(height, block), site.symbols.divide(width, block))]


def _gather_nd(site: Site) -> list[Dims]:
    *outer, depth = site.dims(1)
    if not isinstance(depth, int):
        raise Unknown
    return [(*outer, *site.dims()[site.attribute("batch_dims", 0) + depth :])]


def _one_hot(site: Site) -> list[Dims]:
    dims = site.dims()
    axis = normal_axis(site.attribute("axis", -1), len(dims) + 1)
    constant = site.inputs[1].constant
    (depth,) = site.required(1) if constant is None else [int(constant.item())]
    return [(*dims[:axis], as_size(site, depth), *dims[axis:])]


def _non_zero(site: Site) -> list[Dims]:
    dims = site.dims()
    # For a scalar, ORT and the specification disagree on the first size.
    rank = len(dims) or site.symbols.fresh(1)
    return [(rank, site.symbols.fresh(guess(product(dims)) // _TYPICAL_SPARSITY))]


def _range(site: Site) -> list[Dims]:
    (start,), (limit,), (delta,) = (site.required(position) for position in range(3))
    if not isinstance(delta, int):
        raise Unknown
    distance = site.symbols.maximum(limit - start if delta > 0 else start - limit, 0)
    return [(site.symbols.divide(distance + (abs(delta) - 1), abs(delta)),)]


def _top_k(site: Site) -> list[Dims]:
    (k,) = site.required(1) if site.has(1) else [site.attribute("k")]
    return [replaced(site.dims(), site.axis(-1), as_size(site, k))] * 2


def shape_part(site: Site) -> Dims:
    """The sizes that a Shape node gives."""
    return site.dims()[site.attribute("start", 0) : site.attribute("end")]


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": lambda site: [tuple(as_size(site, size) for size in site.required(0))],
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda site: [replaced(site.dims(), site.axis(), *site.dims(1))],
    "GatherElements": lambda site: [site.dims(1)],
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": _sequence_at,
    "Shape": lambda site: [(len(shape_part(site)),)],
    "Size": lambda site: [()],
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": lambda site: [tuple(site.dims()[axis] for axis in permutation(site))],
    "Unsqueeze": _unsqueeze,
}
