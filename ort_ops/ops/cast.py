"""Cast: converts each element to another dtype."""

from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.ops.base import Op
from ort_ops.ops.table import Kind, always, define, meaning_of


@dataclass(frozen=True)
class Cast(Op):
    """`to` is an ONNX element type. `saturate` clamps what is out of a float8 type's range."""

    to: int
    saturate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        dtypes.from_onnx(self.to)

    def apply(self, t: Algebra, x: Tensor) -> list[Tensor]:
        return [t.cast(x, dtypes.from_onnx(self.to), self.saturate)]


define(
    "Cast", Kind.POINTWISE, 2, meaning=meaning_of(Cast), idle_if_alike=always, types=lambda site: [site.attribute("to")]
)
