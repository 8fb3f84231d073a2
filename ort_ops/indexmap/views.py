"""Finds where a lazy tensor is just memory that is read with strides."""

from typing import NamedTuple

from ort_ops.indexmap.index import axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.scalar import Buffer, Load, Scalar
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


class Grid:
    """`index` stands for any element of a tensor, with a coordinate of its own for each axis."""

    def __init__(self, shape: Shape) -> None:
        self._axes = [axis(f"axis{place}", as_extent(size)) for place, size in enumerate(shape)]
        self.index = weighted_sum(list(zip(self._axes, contiguous_strides(shape), strict=True)))

    def view(self, element: Scalar) -> View | None:
        """None unless what was read at `index` is a load, with one stride for each axis."""
        if not isinstance(element, Load) or element.when is not None or element.buffer is None:
            return None
        weights = dict(element.index.terms)
        strides = tuple(weights.pop(each.terms[0][0], 0) for each in self._axes)
        return None if weights else View(element.buffer, element.index.offset, strides)


def view_of(tensor: Lazy) -> View | None:
    if isinstance(tensor.form, Buffer):
        return View(tensor.form, 0, contiguous_strides(tensor.shape))
    if tensor.reductions or is_empty(tensor.shape):
        return None
    grid = Grid(tensor.shape)
    return grid.view(Reader().read(tensor, grid.index, None))
