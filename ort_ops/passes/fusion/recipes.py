"""Spells out, in steps, the operators that have no step of their own. The stored format then needs no new step.

A step cannot read a shape, so the axes that a Reshape splits or joins are moved last, where 0 and -1 describe them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ort_ops.ops.steps import STEPS, Kind
from ort_ops.shapes.compute import resize_scales
from ort_ops.symbolic.site import Site, Unknown, normal_axis

# An int is the position of an input of the node.
Source: TypeAlias = "Part | np.ndarray | int"

_REALS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_MAX_FACTOR = 1024
# The coordinate and rounding modes under which a nearest Resize by a whole factor repeats each element.
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    *((mode, f"round_prefer_{way}") for mode in ("half_pixel", "pytorch_half_pixel") for way in ("floor", "ceil")),
}


@dataclass(frozen=True, eq=False)
class Part:
    """One step of a recipe."""

    op_type: str
    inputs: tuple[Source, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    result: Part
    kind: Kind
    instructions: int
    # How many of the node's inputs it reads. The others are constants, which it has taken into account.
    input_count: int = 1
    # The axes that make one row of a reduction.
    folded_axes: Sequence[int] = (-1,)

    def parts(self) -> list[Part]:
        """Each part once, after those that it reads."""
        return list(dict.fromkeys(_walk(self.result)))


def _walk(part: Part) -> Iterator[Part]:
    for source in part.inputs:
        if isinstance(source, Part):
            yield from _walk(source)
    yield part


def find(site: Site) -> Recipe | None:
    """The recipe for a standard node, if it has one that is right for every size."""
    if site.op not in _RECIPES or len(site.node.outputs) != 1:
        return None
    try:
        recipe = _RECIPES[site.op](site)
    except (Unknown, IndexError, TypeError, ValueError):
        return None
    rest = range(recipe.input_count, len(site.inputs))
    return None if any(site.has(each) and site.inputs[each].constant is None for each in rest) else recipe


def _step(op_type: str, *inputs: Source, **attributes: Any) -> Part:
    return Part(op_type, inputs, attributes)


def _ints(numbers: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64)


def _unsqueezed(x: Source, count: int) -> Source:
    """With `count` more axes at the end."""
    return _step("Unsqueeze", x, _ints(range(-count, 0))) if count else x


def _rows(x: Source, rank: int, folded: int) -> Source:
    """With its last `folded` axes joined."""
    return _step("Reshape", x, _ints([0] * (rank - folded) + [-1])) if folded > 1 else x


def _order(rank: int, last: Sequence[int]) -> tuple[int, ...]:
    return (*(axis for axis in range(rank) if axis not in last), *last)


def _moved_last(x: Source, rank: int, axes: Sequence[int]) -> Part:
    return _step("Transpose", x, perm=_order(rank, axes))


def _moved_back(x: Source, rank: int, axes: Sequence[int]) -> Part:
    """With its last axes in the places `axes`."""
    return _step("Transpose", x, perm=tuple(map(_order(rank, axes).index, range(rank))))


def _reduced(op_type: str, rows: Source, keepdims: int = 1) -> Part:
    """Any Reduce operator of `_RECIPES`, over the last axis."""
    if op_type in STEPS:
        return _step(op_type, rows, _ints([-1]), keepdims=keepdims)
    total = _reduced("ReduceSum", _step("Abs", rows) if op_type == "ReduceL1" else _step("Mul", rows, rows), keepdims)
    return _step("Sqrt", total) if op_type == "ReduceL2" else total


class _Precision:
    """Arithmetic within one node is in float32 at least, and is rounded once."""

    def __init__(self, site: Site) -> None:
        dtype = site.inputs[0].dtype
        if dtype is None or dtype not in _REALS:
            raise Unknown
        self._site, self._dtype = site, dtype
        self._wide = ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT

    def input(self, position: int) -> Source:
        is_wide = self._site.inputs[position].dtype == self._wide
        return position if is_wide else _step("Cast", position, to=int(self._wide))

    def number(self, value: float) -> np.ndarray:
        return np.array(value, self._wide.numpy())

    def rounded(self, x: Source) -> Part:
        return x if isinstance(x, Part) and self._dtype == self._wide else _step("Cast", x, to=int(self._dtype))


def _reduce(site: Site) -> Recipe:
    rank, precision = len(site.dims()), _Precision(site)
    given = site.numbers(1, "axes") or (() if site.attribute("noop_with_empty_axes", 0) else range(rank))
    axes, keepdims = sorted(normal_axis(axis, rank) for axis in given), site.attribute("keepdims", 1)
    if not axes or len(set(axes)) < len(axes) or (axes == [rank - 1] and site.op in STEPS):
        raise Unknown
    rows = _rows(_moved_last(precision.input(0), rank, axes), rank, len(axes))
    result = _reduced(site.op, rows, keepdims=0)
    result = _step("Unsqueeze", result, _ints(axes)) if keepdims else result
    return Recipe(precision.rounded(result), Kind.REDUCTION, 4, folded_axes=axes)


def _spatial_axes(site: Site) -> int:
    if len(site.dims()) < 3:
        raise Unknown
    return len(site.dims()) - 2


def _global_average(site: Site) -> Recipe:
    spatial, precision = _spatial_axes(site), _Precision(site)
    mean = _reduced("ReduceMean", _rows(precision.input(0), spatial + 2, spatial))
    return Recipe(precision.rounded(_unsqueezed(mean, spatial - 1)), Kind.REDUCTION, 3, folded_axes=range(-spatial, 0))


def _softmax(site: Site) -> Recipe:
    rank, axis = len(site.dims()), site.axis(-1)
    # Before opset 13 the axis meant something else. Over the last axis it is a step.
    if site.opset < 13 or site.inputs[0].dtype not in _REALS or axis == rank - 1:
        raise Unknown
    result = _moved_back(_step(site.op, _moved_last(0, rank, [axis])), rank, [axis])
    return Recipe(result, Kind.REDUCTION, STEPS[site.op].cost, folded_axes=[axis])


def _lp_norm(site: Site) -> Recipe:
    order, precision, rank, axis = site.attribute("p", 2), _Precision(site), len(site.dims()), site.axis(-1)
    if order not in (1, 2):
        raise Unknown
    x, zero = _moved_last(precision.input(0), rank, [axis]), precision.number(0)
    norm = _reduced("ReduceL1" if order == 1 else "ReduceL2", x)
    result = _step("Where", _step("Equal", norm, zero), zero, _step("Div", x, norm))
    return Recipe(precision.rounded(_moved_back(result, rank, [axis])), Kind.REDUCTION, 14, folded_axes=[axis])


def _per_channel(site: Site, precision: _Precision, count: int) -> list[Source]:
    """The `count` inputs after the first, each with one number a channel, shaped to broadcast."""
    positions, dims = range(1, count + 1), site.dims()
    # Stock refuses other sizes, which steps might broadcast.
    if any(site.dims(each) != (dims[1],) or site.inputs[each].dtype not in _REALS for each in positions):
        raise Unknown
    return [_unsqueezed(precision.input(each), len(dims) - 2) for each in positions]


def _normalised(site: Site, precision: _Precision, x: Source, moments: Sequence[Source], *affine: Source) -> Part:
    (mean, variance), (scale, bias) = moments, affine
    epsilon = precision.number(np.float32(site.attribute("epsilon", 1e-5)).item())
    factor = _step("Mul", _step("Reciprocal", _step("Sqrt", _step("Add", variance, epsilon))), scale)
    return precision.rounded(_step("Add", _step("Mul", _step("Sub", x, mean), factor), bias))


def _instance_norm(site: Site) -> Recipe:
    spatial, precision = _spatial_axes(site), _Precision(site)
    x = precision.input(0)
    rows = _rows(x, spatial + 2, spatial)
    mean = _reduced("ReduceMean", rows)
    centred = _step("Sub", rows, mean)
    variance = _reduced("ReduceMean", _step("Mul", centred, centred))
    moments = [_unsqueezed(each, spatial - 1) for each in (mean, variance)]
    result = _normalised(site, precision, x, moments, *_per_channel(site, precision, 2))
    return Recipe(result, Kind.REDUCTION, 10, input_count=3, folded_axes=range(-spatial, 0))


def _batch_norm(site: Site) -> Recipe:
    if site.attribute("training_mode", 0):
        raise Unknown
    precision = _Precision(site)
    scale, bias, *moments = _per_channel(site, precision, 4)
    result = _normalised(site, precision, precision.input(0), moments, scale, bias)
    return Recipe(result, Kind.POINTWISE, 10, input_count=5)


def _reshaped_axes(x: Source, rank: int, axes: Sequence[int], sizes: Sequence[int]) -> Part:
    """With `sizes` in the place of `axes`, which are neighbours."""
    kept = rank - len(axes)
    reshaped = _step("Reshape", _moved_last(x, rank, axes), _ints([0] * kept + list(sizes)))
    return _moved_back(reshaped, kept + len(sizes), range(axes[0], axes[0] + len(sizes)))


def _block(site: Site) -> tuple[int, bool]:
    """The side of a block, and whether its elements lie a whole set of channels apart."""
    block, mode = site.attribute("blocksize"), site.attribute("mode", "DCR")
    if len(site.dims()) != 4 or not 0 < block < _MAX_FACTOR or mode not in ("DCR", "CRD"):
        raise Unknown
    return block, mode == "DCR"


def _depth_to_space(site: Site) -> Recipe:
    block, apart = _block(site)
    x = _reshaped_axes(0, 4, [1], [block, block, -1] if apart else [-1, block, block])
    x = _step("Transpose", x, perm=(0, 3, 4, 1, 5, 2) if apart else (0, 1, 4, 2, 5, 3))
    return Recipe(_reshaped_axes(_reshaped_axes(x, 6, [4, 5], [-1]), 5, [2, 3], [-1]), Kind.MOVEMENT, 12)


def _space_to_depth(site: Site) -> Recipe:
    block, apart = _block(site)
    x = _reshaped_axes(_reshaped_axes(0, 4, [3], [-1, block]), 5, [2], [-1, block])
    x = _step("Transpose", x, perm=(0, 3, 5, 1, 2, 4) if apart else (0, 1, 3, 5, 2, 4))
    return Recipe(_reshaped_axes(x, 6, [1, 2, 3], [-1]), Kind.MOVEMENT, 12)


def _nearest_resize(site: Site) -> Recipe:
    modes = (
        site.attribute("coordinate_transformation_mode", "half_pixel"),
        site.attribute("nearest_mode", "round_prefer_floor"),
    )
    if site.attribute("mode", "nearest") != "nearest" or (site.opset >= 11 and modes not in _REPEATING_MODES):
        raise Unknown
    if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":  # Stock then skips a negative axis.
        raise Unknown
    before, after = site.dims(), site.facts[site.node.outputs[0]].dims or ()
    sizes = [(a, b) for a, b in zip(before, after, strict=True) if isinstance(a, int) and isinstance(b, int) and a]
    by_sizes = site.has(3) and site.inputs[3].dims != (0,) and len(sizes) == len(before)
    scales = [b / a for a, b in sizes] if by_sizes else resize_scales(site)
    if not all(scale.is_integer() and 1 <= scale < _MAX_FACTOR for scale in scales) or max(scales) == 1:
        raise Unknown
    rank, x = len(before), _step("Identity", 0)
    for axis, scale in enumerate(scales):
        if scale > 1:
            copies = _ints([int(scale)] + [1] * (rank - axis - 1))
            x = _step("Expand", _step("Unsqueeze", x, _ints([axis + 1])), copies)
            x = _reshaped_axes(x, rank + 1, [axis, axis + 1], [-1])
    return Recipe(x, Kind.MOVEMENT, 8)


_RECIPES: dict[str, Callable[[Site], Recipe]] = {
    **{f"Reduce{name}": _reduce for name in ("L1", "L2", "SumSquare", "Sum", "Mean", "Max", "Min")},
    "BatchNormalization": _batch_norm,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": _global_average,
    "InstanceNormalization": _instance_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_norm,
    "Resize": _nearest_resize,
    "Softmax": _softmax,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _nearest_resize,
}
