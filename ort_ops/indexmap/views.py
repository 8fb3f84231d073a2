"""Finds where a lazy tensor is just memory that is read with strides."""

from typing import NamedTuple

from ort_ops.indexmap.index import axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.scalar import Buffer, Load
from ort_ops.indexmap.sizes import Shape, Size, as_extent, is_empty, prefer, product


class View(NamedTuple):
    """Offset and strides are in elements. An axis that is known to have size 1 has stride 0."""

    buffer: Buffer
    offset: Size
    strides: Shape

    @property
    def address(self) -> Size:
        return self.buffer.address + self.offset * self.buffer.dtype.itemsize


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(0 if prefer(size == 1) else product(shape[place + 1 :]) for place, size in enumerate(shape))


def view_of(tensor: Lazy) -> View | None:
    """None if it computes anything, or if its axes do not each have one stride."""
    steps = contiguous_strides(tensor.shape)
    if isinstance(tensor.form, Buffer):
        return View(tensor.form, 0, steps)
    if tensor.reductions or is_empty(tensor.shape):
        return None
    axes = [axis(f"axis{place}", as_extent(size)) for place, size in enumerate(tensor.shape)]
    element = Reader().read(tensor, weighted_sum(list(zip(axes, steps, strict=True))), None)
    if not isinstance(element, Load) or element.when is not None or element.buffer is None:
        return None
    weights = dict(element.index.terms)
    strides = tuple(weights.pop(each.terms[0][0], 0) for each in axes)
    return None if weights else View(element.buffer, element.index.offset, strides)
