"""Steps that make a tensor from sizes alone."""

from collections.abc import Sequence

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.indexmap.sizes import maximum, product
from ort_ops.ops.base import HostValue, Ints
from ort_ops.ops.standard.formula import Term, number
from ort_ops.ops.table import Form, Kind, Trait, step
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown


def _range_shapes(site: Site) -> list[Dims]:
    try:
        (start,), (limit,), (delta,) = site.required(0), site.required(1), site.numbers(2) or [1]
    except Unknown:
        return [(site.some_size(),)]
    distance = site.symbols.maximum(limit - start if delta > 0 else start - limit, 0)
    return [(site.symbols.divide(distance + (abs(delta) - 1), abs(delta)),)]


def _range_contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    (start,), (delta,) = site.required(0), site.required(2)
    return [site.wrapped([start + i * delta for i in range(shapes[0][0])])]


@step("Range", Kind.SOURCE, 2, dtypes.INTEGERS, shapes=_range_shapes, contents=_range_contents, traits=Trait.VIEW)
def arange(t: Algebra, start: HostValue, limit: HostValue, delta: HostValue) -> Tensor:
    first, stride = start.one_int("start"), delta.one_int("delta")
    if stride == 0:
        raise InvalidInput("the delta of Range is 0.")
    (count,) = checked_shape([maximum(-((first - limit.one_int("limit")) // stride), 0)])
    return (Term(t, t.iota(count)) * number(t, stride) + number(t, first)).to(start.dtype)


def _filler_contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    value = site.attribute("value")
    return [np.full(shapes[0], 0 if value is None else value.numpy().reshape(()))]


def _filler_node(site: Site, form: Form) -> None:
    if "value" in form.attributes:
        form.operands.append(np.array(form.attributes.pop("value").numpy()))


@step(
    "ConstantOfShape",
    Kind.SOURCE,
    0,
    dtypes.INTEGERS,
    shapes=lambda site: [tuple(map(site.size, site.required(0)))],
    types=lambda site: [getattr(site.attribute("value"), "dtype", dtypes.ONNX_CODE[dtypes.FLOAT32])],
    contents=_filler_contents,
    traits=Trait.BROADCAST,
    translate=_filler_node,
)
def constant_of_shape(t: Algebra, shape: HostValue, value: Tensor = None) -> Tensor:
    """ONNX's `value` attribute is the second input here."""
    if value is not None and product(value.shape) != 1:
        raise InvalidInput(f"the value of ConstantOfShape has shape {value.shape}. Give one number.")
    filler = t.scalar(dtypes.FLOAT32, 0) if value is None else t.reshape(value, ())
    return t.broadcast(filler, checked_shape(shape.ints("shape")))
