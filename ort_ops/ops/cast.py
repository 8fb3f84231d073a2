"""Cast: converts each element to another dtype."""

from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.ops.base import Op
from ort_ops.ops.table import Form, Kind, Trait, always, define, input_dtype, meaning_of
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site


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

    def output_dtype(self, x: DType) -> DType:
        return dtypes.from_onnx(self.to)

    def output_shapes(self, site: Site) -> list[Dims]:
        return [site.dims()]


def _translate(site: Site, form: Form) -> None:
    form.attributes = Cast(site.attribute("to"), bool(site.attribute("saturate", 1))).attributes()


def _stock_runs_on_cuda(site: Site) -> bool:
    return not any("fnuz" in dtype.name for dtype in (input_dtype(site), dtypes.from_onnx(site.attribute("to"))))


define(
    "Cast",
    Kind.POINTWISE,
    2,
    meaning=meaning_of(Cast),
    types=lambda site: [site.attribute("to")],
    translate=_translate,
    traits=Trait.OWN_NODE | Trait.FAST_STOCK,
    idle_if_alike=always,
    stock_runs_on_cuda=_stock_runs_on_cuda,
)
