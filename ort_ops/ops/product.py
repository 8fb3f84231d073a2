"""Product: matrix products that share their left factor, with the steps before and after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape, checked_shape, common_dtype
from ort_ops.indexmap.sizes import Shape, prefer, product
from ort_ops.ops.base import HostValue, Ints, Op
from ort_ops.ops.fused import HOST_SLOTS, Fused, Program

FACTOR_TYPES = dtypes.HALVES | {dtypes.FLOAT32}
MAX_PRODUCTS = 4


class Factors(NamedTuple):
    """`left` is `[*batch, rows, inner]`, and each of `rights` is `[*batch, inner, columns]`, with columns of its own.

    Where the right factors are single matrices there is no batch: it is part of the rows.
    """

    left: Tensor
    rights: Sequence[Tensor]
    shapes: Sequence[Shape]  # Of the products, as MatMul gives them.
    sizes: Sequence[HostValue | None]
    carried: Sequence[Tensor]
    weights: Sequence[Tensor]  # The inputs that no kernel ever writes.


# With a smaller right factor, memory limits a product, so TF32 would lose precision and gain nothing.
LEAST_FOR_TF32 = 1024


@dataclass(frozen=True)
class Product(Op):
    """It has the inputs of its `prologue`, and the outputs of its `epilogue`. Both are programs of `Fused`.

    The prologue gives the left factor, `count` right factors, and then whatever is carried over to the epilogue. That
    takes the same host inputs, then the products, and then what was carried. A product is MatMul's: it is summed in
    float32, multiplied by `scale`, and rounded to the type of its factors.

    `tf32` lets float32 factors be rounded to TensorFloat-32. `timed` lets the library's algorithm, and with it the
    order of the sums, change once sizes recur. `weights` are the positions of the inputs that no kernel ever writes.
    """

    prologue: str
    epilogue: str
    count: int = 1
    scale: float = 1.0
    tf32: bool = False
    timed: bool = False
    weights: Ints = ()

    host_inputs = Fused.host_inputs
    max_inputs = Fused.max_inputs

    def __post_init__(self) -> None:
        super().__post_init__()
        given = Fused(self.prologue).output_count
        if not 1 <= self.count <= min(MAX_PRODUCTS, given - 1):
            raise InvalidInput(f"a prologue of {given} outputs cannot give the factors of {self.count} products.")

    @property
    def output_count(self) -> int:
        return Fused(self.epilogue).output_count

    @property
    def products_read(self) -> list[set[int]]:
        """For each output, the products that it depends on."""
        return [read & set(range(self.count)) for read in Program.decode(self.epilogue).inputs_read()]

    def factors(self, t: Algebra, inputs: Sequence[Tensor | HostValue | None]) -> Factors:
        """Runs the prologue."""
        left, *others = Fused(self.prologue).run(t, inputs)
        rights, carried = others[: self.count], others[self.count :]
        if common_dtype([left, *rights]) not in FACTOR_TYPES:
            raise InvalidInput(f"a product of {left.dtype} is not supported in an engine.")
        shapes = [_product_shape(left.shape, right.shape) for right in rights]
        rights = [t.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right for right in rights]
        if all(prefer(size == 1) for right in rights for size in right.shape[:-2]):
            left = t.reshape(left, (product(left.shape[:-1]), left.shape[-1]))
            rights = [t.reshape(right, right.shape[-2:]) for right in rights]
        elif len(rights) > 1:
            raise InvalidInput("products that share their left factor must have single matrices on the right.")
        else:
            left = t.reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
            batch = broadcast_shape(left.shape[:-2], rights[0].shape[:-2])
            left, *rights = (t.broadcast(each, (*batch, *each.shape[-2:])) for each in (left, *rights))
        return Factors(left, rights, shapes, inputs[:HOST_SLOTS], carried, [inputs[place] for place in self.weights])

    def finish(self, t: Algebra, factors: Factors, products: Sequence[Tensor]) -> list[Tensor]:
        """Runs the epilogue on the scaled and rounded products, which may have any shape of the right count."""
        shaped = [t.reshape(each, shape) for each, shape in zip(products, factors.shapes, strict=True)]
        return Fused(self.epilogue).run(t, [*factors.sizes, *shaped, *factors.carried])

    def run(self, t: Algebra, inputs: Sequence[Tensor | HostValue | None]) -> list[Tensor]:
        """The twin, on NumPy's algebra only."""
        factors = self.factors(t, inputs)
        left = factors.left.astype(np.float32)
        sums = [left @ right.astype(np.float32) * np.float32(self.scale) for right in factors.rights]
        return self.finish(t, factors, [t.convert(each, factors.left.dtype) for each in sums])


def _product_shape(left: Shape, right: Shape) -> Shape:
    if not left or not right:
        raise InvalidInput("a factor of a matrix product is a scalar. Give it at least one axis.")
    if left[-1] != right[-min(len(right), 2)]:
        raise InvalidInput(f"the factors of shapes {left} and {right} differ in their inner size.")
    columns = right[-1:] if len(right) > 1 else ()
    return checked_shape((*broadcast_shape(left[:-2], right[:-2]), *left[-2:-1], *columns))
