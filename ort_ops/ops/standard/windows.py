"""The shapes of convolutions, pools and other operators that slide a window over an image."""

from ort_ops.ops.table import define
from ort_ops.symbolic.dims import Dim, Dims, guess
from ort_ops.symbolic.site import ShapeRule, Site, Unknown


def _slid(site: Site, kernel: Dims) -> list[Dim]:
    """The number of windows along each spatial axis."""
    if site.attribute("channels_last"):
        raise Unknown
    rank, mode = len(kernel), site.attribute("auto_pad") or "NOTSET"
    strides, dilations = (site.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and site.attribute("pads")) or [0] * 2 * rank
    extra = site.attribute("output_padding") or [0] * rank
    is_pool, is_same = site.op.endswith("Pool"), mode.startswith("SAME")
    counts: list[Dim] = []
    for axis, size in enumerate(site.dims(0, rank + 2)[2:]):
        stride, dilation = strides[axis], dilations[axis]
        reach = (kernel[axis] - 1) * dilation + 1 - pads[axis] - pads[axis + rank]
        if site.op == "ConvTranspose":
            count = size * stride if is_same else (size - 1) * stride + reach + extra[axis]
            is_sure = not is_same and not site.attribute("output_shape")
        elif is_same:
            count = site.symbols.divide(size + (stride - 1), stride)
            is_sure = dilation == 1  # ORT leaves the dilation out of the padding.
        else:
            room = size - reach
            count = site.symbols.divide(room, stride) + 1
            # Releases of ORT differ on a pool's window that overhangs, at the end or for want of room.
            fits = isinstance(room, int) and room >= 0
            if site.attribute("ceil_mode", 0):
                count = site.symbols.divide(room + (stride - 1), stride) + 1
                is_sure = fits and isinstance(count, int) and isinstance(size, int)
                is_sure = is_sure and guess(count - 1) * stride < guess(size) + pads[axis]
            else:
                is_sure = not is_pool or fits or stride == 1
        counts.append(site.size(count) if is_sure else site.some_size(count))
    return counts


def _convolution(weight: int) -> ShapeRule:
    def shapes(site: Site) -> list[Dims]:
        filters, depth, *kernel = site.dims(weight)
        channels = depth * site.attribute("group", 1) if site.op == "ConvTranspose" else filters
        return [(site.dims(0, len(kernel) + 2)[0], channels, *_slid(site, tuple(kernel)))]

    return shapes


def pool_shapes(site: Site) -> list[Dims]:
    kernel = tuple(site.attribute("kernel_shape"))
    return [(*site.dims(0, len(kernel) + 2)[:2], *_slid(site, kernel))] * 2  # MaxPool may give its indices too.


def _roi_align_shapes(site: Site) -> list[Dims]:
    sides = (site.size(site.attribute(name, 1)) for name in ("output_height", "output_width"))
    return [(site.dims(1, 2)[0], site.dims(0, 4)[1], *sides)]


define("Conv FusedConv ConvInteger ConvTranspose", shapes=_convolution(weight=1))
define("QLinearConv", shapes=_convolution(weight=3))
define("LpPool QLinearAveragePool", shapes=pool_shapes)
define("RoiAlign", shapes=_roi_align_shapes)
