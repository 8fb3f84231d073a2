"""Operators that change the resolution of an image. `interpolation` has the steps that need arithmetic."""

import math
from typing import Literal

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.ops.base import Ints
from ort_ops.ops.standard.interpolation import TAPS, is_usual_scale
from ort_ops.ops.table import REALS, Form, Kind, Trait, define, input_dtype, step
from ort_ops.symbolic.dims import Dim, Dims, guess
from ort_ops.symbolic.site import NO_ANSWER, Site, Unknown, normal_axis, or_same_rank

_MAX_FACTOR = 1024
# The coordinate and rounding modes under which a nearest Resize by a whole factor repeats each element.
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    *((mode, f"round_prefer_{way}") for mode in ("half_pixel", "pytorch_half_pixel") for way in ("floor", "ceil")),
}


def _block_node(site: Site, form: Form) -> None:
    if not site.dims(0, 4) or not 0 < site.attribute("blocksize") < _MAX_FACTOR:
        raise Unknown


def _misfit(x: Tensor, block: int) -> InvalidInput:
    return InvalidInput(f"shape {tuple(x.shape)} is not a batch of images that blocks of side {block} divide.")


def _depth_to_space_shapes(site: Site) -> list[Dims]:
    (batch, channels, height, width), block = site.dims(0, 4), site.size(site.attribute("blocksize"))
    return [(batch, site.symbols.divide(channels, block * block), height * block, width * block)]


def _space_to_depth_shapes(site: Site) -> list[Dims]:
    (batch, channels, height, width), block = site.dims(0, 4), site.size(site.attribute("blocksize"))
    return [(batch, channels * block * block, site.symbols.divide(height, block), site.symbols.divide(width, block))]


@step("DepthToSpace", Kind.MOVEMENT, 12, shapes=_depth_to_space_shapes, traits=Trait.SLOW_STOCK, translate=_block_node)
def depth_to_space(t: Algebra, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if len(x.shape) != 4 or not 0 < blocksize < _MAX_FACTOR or x.shape[1] % blocksize**2:
        raise _misfit(x, blocksize)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    parts = (blocksize, blocksize, channels) if mode == "DCR" else (channels, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = t.transpose(t.reshape(x, (batch, *parts, height, width)), order)
    return t.reshape(blocks, checked_shape((batch, channels, height * blocksize, width * blocksize)))


@step("SpaceToDepth", Kind.MOVEMENT, 12, shapes=_space_to_depth_shapes, traits=Trait.SLOW_STOCK, translate=_block_node)
def space_to_depth(t: Algebra, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if len(x.shape) != 4 or not 0 < blocksize < _MAX_FACTOR or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise _misfit(x, blocksize)
    batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = t.transpose(t.reshape(x, (batch, channels, height, blocksize, width, blocksize)), order)
    return t.reshape(blocks, checked_shape((batch, channels * blocksize**2, height, width)))


def _resized_axes(site: Site) -> list[int]:
    rank = len(site.dims())
    return [normal_axis(axis, rank) for axis in site.attribute("axes") or range(rank)]


@or_same_rank
def _resize_shapes(site: Site) -> list[Dims]:
    def scaled(size: Dim, scale: float) -> Dim:
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        if scale >= 1 and math.log2(scale).is_integer():  # ORT multiplies in float32, which other factors may round.
            return size * int(scale)
        return site.symbols.derived(f"Scaled by {scale}", (size,), int(guess(size) * scale))

    crops = site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    dims, axes = list(site.dims()), _resized_axes(site)
    if site.has(3) and (given := site.required(3)):
        sizes = list(map(site.size, given))
    else:
        scales = site.inputs[1 if site.opset < 11 else 2].constant
        if scales is None or not (scales > 0).all():
            raise Unknown
        sizes = [scaled(dims[axis], scale) for axis, scale in zip(axes, scales.ravel().tolist(), strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return [tuple(dims)]


def _repeat_factors(site: Site) -> list[float]:
    rank, axes = len(site.dims()), _resized_axes(site)
    if site.has(3) and site.inputs[3].dims != (0,):
        sizes = [site.dims()[axis] for axis in axes]
        pairs = zip(site.numbers(3) or (), sizes, strict=True)
        given = [wanted / size if isinstance(size, int) and size else 0.0 for wanted, size in pairs]
    elif (scales := site.inputs[1 if site.opset < 11 else 2].constant) is not None:
        given = scales.ravel().tolist()
    else:
        raise Unknown
    factors = dict(zip(axes, given, strict=True))
    return [factors.get(axis, 1.0) for axis in range(rank)]


def _resize_node(site: Site, form: Form) -> None:
    if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":  # Stock then skips a negative axis.
        raise Unknown
    try:
        _as_repeat(site, form)
    except NO_ANSWER:
        _as_interpolation(site, form)


def _as_interpolation(site: Site, form: Form) -> None:
    dims, (result,), axes = site.dims(), _resize_shapes(site), _resized_axes(site)
    assert result is not None
    mode, scales = site.attribute("mode", "nearest"), 1 if site.opset < 11 else 2
    if site.attribute("antialias") or mode not in TAPS or (mode != "nearest" and input_dtype(site) not in REALS):
        raise Unknown
    if site.has(3) and site.inputs[3].dims != (0,):
        if site.inputs[3].dims != (len(axes),) or (site.has(scales) and site.inputs[scales].dims != (0,)):
            raise Unknown
        target, resized = 3, [axis for axis in axes if dims[axis] != result[axis]]
    else:
        given = site.constant(scales).ravel().tolist()
        if not all(map(is_usual_scale, given)):
            raise Unknown
        if site.op == "Upsample" and not all(scale.is_integer() for scale in given):  # Stock's providers disagree.
            raise Unknown
        target, resized = scales, [axis for axis, scale in zip(axes, given, strict=True) if scale != 1]
    unread = (each for each in range(1, len(site.inputs)) if each != target and site.has(each))
    if any(site.inputs[each].constant is None for each in unread):
        raise Unknown
    if mode != "nearest":
        ranks = (2, 4) if mode == "cubic" else (2, 3, 4, 5)
        if len(dims) > 3 and target == 3:  # Stock fails if the batch changes, and so does the step.
            resized = [axis for axis in resized if axis]
        if len(dims) not in ranks or (len(dims) > 3 and min(resized, default=2) < 2):
            raise Unknown
    kept = ("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside")
    attributes = {name: value for name, value in form.attributes.items() if name in kept}
    if site.opset < 11:
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    if mode == "nearest" and attributes.get("coordinate_transformation_mode") == "half_pixel_symmetric":
        raise Unknown  # Stock's pixel depends on whether its compiler fused a multiplication.
    form.op_type, form.operands = "Interpolate", [form.operands[0], form.operands[target]]
    form.attributes = attributes | {"axes": tuple(axes), "resized": tuple(sorted(resized))}
    form.kind, form.taps = Kind.WINDOW, TAPS[mode] ** len(resized)
    form.cost = 16 * len(resized) + 4 * form.taps


def _as_repeat(site: Site, form: Form) -> None:
    modes = (
        site.attribute("coordinate_transformation_mode", "half_pixel"),
        site.attribute("nearest_mode", "round_prefer_floor"),
    )
    if site.attribute("mode", "nearest") != "nearest" or (site.opset >= 11 and modes not in _REPEATING_MODES):
        raise Unknown
    if any(site.has(each) and site.inputs[each].constant is None for each in range(1, len(site.inputs))):
        raise Unknown
    factors = _repeat_factors(site)
    if not all(factor.is_integer() and 1 <= factor < _MAX_FACTOR for factor in factors) or max(factors) == 1:
        raise Unknown
    form.op_type, form.operands, form.attributes = "Resize", form.operands[:1], {"factors": tuple(map(int, factors))}


@step(
    "Resize",
    Kind.MOVEMENT,
    8,
    shapes=_resize_shapes,
    traits=Trait.SLOW_STOCK,
    host_inputs=(1, 2, 3),
    translate=_resize_node,
)
def repeat_elements(t: Algebra, x: Tensor, *, factors: Ints) -> Tensor:
    """The nearest Resize by whole factors."""
    if len(factors) != len(x.shape) or min(factors, default=1) < 1:
        raise InvalidInput(f"factors {factors} is not one positive number for each axis of shape {tuple(x.shape)}.")
    pairs = list(zip(x.shape, factors, strict=True))
    shape = checked_shape([size * factor for size, factor in pairs])
    single = t.reshape(x, tuple(extent for size, _ in pairs for extent in (size, 1)))
    return t.reshape(t.broadcast(single, tuple(extent for pair in pairs for extent in pair)), shape)


define(
    "Upsample",
    Kind.MOVEMENT,
    8,
    shapes=_resize_shapes,
    traits=Trait.SLOW_STOCK,
    host_inputs=(1,),
    translate=_resize_node,
)
