"""The operators of the domain, and the table of all operators. Meanings are in the primitives of `indexmap.algebra`."""

from collections.abc import Mapping
from typing import Any

from ort_ops.errors import InvalidInput
from ort_ops.ops import standard  # noqa: F401  # It fills the table.
from ort_ops.ops.attention import Attention
from ort_ops.ops.base import Op, build_op
from ort_ops.ops.cast import Cast
from ort_ops.ops.convolution import Convolution
from ort_ops.ops.engine import View
from ort_ops.ops.fused import Fused
from ort_ops.ops.one_hot import OneHot
from ort_ops.ops.product import Product
from ort_ops.ops.split import Split
from ort_ops.ops.tile import Tile
from ort_ops.ops.where_index import WhereIndex

DOMAIN = "ort_ops"
DOMAIN_VERSION = 2

OPS: dict[str, type[Op]] = {op.__name__: op for op in (Cast, Fused, OneHot, Split, Tile, WhereIndex)}

STAGES: dict[str, type[Op]] = {op.__name__: op for op in (View, Attention, Convolution, Product)}
"""The operators that run only inside an engine. ONNX Runtime does not know them."""

__all__ = [
    "DOMAIN",
    "DOMAIN_VERSION",
    "OPS",
    "STAGES",
    "Cast",
    "Fused",
    "OneHot",
    "Op",
    "Split",
    "Tile",
    "WhereIndex",
    "build",
]


def build(op_type: str, attributes: Mapping[str, Any], output_count: int) -> Op:
    """The operator that a node stands for. Raises `InvalidInput` if the node is malformed."""
    if (kind := OPS.get(op_type) or STAGES.get(op_type)) is None:
        raise InvalidInput(f"the domain has no operator {op_type!r}. A newer ort_ops may have it.")
    return build_op(kind, attributes, output_count)
