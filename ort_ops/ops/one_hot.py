"""OneHot: marks each index's position along a new axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis, checked_shape
from ort_ops.indexmap.sizes import Size, product
from ort_ops.ops.base import HostValue, Ints, Op, constant
from ort_ops.ops.table import Form, Kind, Trait, define, has_types, input_dtype, meaning_of
from ort_ops.symbolic.dims import Dim, Dims
from ort_ops.symbolic.site import Site, Unknown


@dataclass(frozen=True)
class OneHot(Op):
    """The defaults are Paddle's meaning. ONNX's needs `allow_out_of_range`, `cast_indices` and `wrap_negative`."""

    depth: int | None = None
    dtype: int = dtypes.ONNX_CODE[dtypes.FLOAT32]
    axis: int = -1
    allow_out_of_range: bool = False
    wrap_negative: bool = False
    cast_indices: bool = False

    host_inputs = (1,)
    max_inputs = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        dtypes.from_onnx(self.dtype)

    @property
    def waits(self) -> bool:
        return not self.allow_out_of_range

    def apply(
        self, t: Algebra, x: Tensor, depth: HostValue | None = None, values: Tensor | None = None
    ) -> list[Tensor]:
        if not self.cast_indices and x.dtype not in (dtypes.INT32, dtypes.INT64):
            raise InvalidInput(f"the indices are {x.dtype}. Use int32 or int64.")
        size = self._checked_depth(depth)
        axis = checked_axis(self.axis, len(x.shape) + 1)
        checked_shape((*x.shape[:axis], size, *x.shape[axis:]))
        off, on = self._off_and_on(t, values)
        indices = t.cast(x, dtypes.INT64)
        if self.wrap_negative:
            zero, shift = t.scalar(dtypes.INT64, 0), t.size(size)
            indices = t.map("add", indices, t.map("select", t.map("less", indices, zero), shift, zero))
        if not self.allow_out_of_range:
            t.require_below(indices, size)
        return [t.one_hot(indices, size, axis, off, on)]

    def output_dtype(self, x: DType) -> DType:
        return dtypes.from_onnx(self.dtype)

    def output_shapes(self, site: Site) -> list[Dims]:
        dims = site.dims()
        axis = checked_axis(self.axis, len(dims) + 1)
        depth = _given_depth(site) if site.has(1) or self.depth is None else self.depth
        return [(*dims[:axis], site.size(depth), *dims[axis:])]

    def _checked_depth(self, given: HostValue | None) -> Size:
        if given is not None and self.cast_indices and given.dtype in dtypes.FLOATS:
            number = given.array().astype(np.float64)
            if not np.all(np.abs(number) < 2.0**63):
                raise InvalidInput(f"depth {number.tolist()} is not a number that int64 holds.")
            given = HostValue.of(number.astype(np.int64))
        depth = self.depth if given is None else given.one_int("depth")
        if depth is None:
            raise InvalidInput("depth is missing. Give it as an attribute or as the second input.")
        if depth < 0:
            raise InvalidInput(f"depth {depth} is negative. Use 0 or more.")
        return depth

    def _off_and_on(self, t: Algebra, values: Tensor | None) -> list[Tensor]:
        dtype = dtypes.from_onnx(self.dtype)
        if values is None:
            return [constant(t, 0, dtype), constant(t, 1, dtype)]
        if values.dtype != dtype or product(values.shape) != 2:
            raise InvalidInput(f"values is {values.dtype} of shape {values.shape}. Give [off, on] as {dtype}.")
        return [t.reshape(t.slice(t.reshape(values, (2,)), 0, position, 1), ()) for position in (0, 1)]


def _given_depth(site: Site) -> Dim:
    try:
        constant = site.inputs[1].constant
        (depth,) = site.required(1) if constant is None else [int(constant.item())]
    except Unknown:
        return site.some_size()
    return depth


def _contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    indices = site.constant(0)
    if site.attribute("axis", -1) != -1 or indices.dtype.kind != "i" or (indices < 0).any():
        raise Unknown
    return [site.contents(2)[(indices[..., None] == np.arange(shapes[0][-1])).astype(np.int64)]]


def _translate(site: Site, form: Form) -> None:
    # Stock wraps a negative index even before opset 11, where ONNX does not.
    flags = dict.fromkeys(["allow_out_of_range", "wrap_negative", "cast_indices"], 1)
    form.attributes |= {"dtype": dtypes.ONNX_CODE[input_dtype(site, 2)], **flags}


def _stock_runs_on_cuda(site: Site) -> bool:
    choices = (f"{index} {index} {value}" for index in ("int32", "int64") for value in ("float32", "float16"))
    return site.opset >= 11 and has_types(site, "int64 int64 int64", *choices)


define(
    "OneHot",
    Kind.GATHER,
    6,
    meaning=meaning_of(OneHot),
    shapes=lambda site: OneHot(axis=site.attribute("axis", -1)).output_shapes(site),
    contents=_contents,
    translate=_translate,
    host_inputs=(1, 2),
    traits=Trait.OWN_NODE | Trait.SLOW_STOCK,
    stock_runs_on_cuda=_stock_runs_on_cuda,
    stock_fault=lambda site: "does not truncate fractional indices" if input_dtype(site) in dtypes.FLOATS else None,
)
