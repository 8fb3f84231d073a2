"""Python-written GPU operators for ONNX Runtime."""

# Binds the name `rewrite` to the function, after the subpackage of that name has loaded.
from ort_ops.arrays import cast, one_hot, split, tile, where_index
from ort_ops.builder import GraphBuilder
from ort_ops.custom.checking import check_op
from ort_ops.custom.definition import custom_op
from ort_ops.graph.schemas import register_schemas
from ort_ops.passes.rules import Rule
from ort_ops.registration import register
from ort_ops.rewrite.api import restore, rewrite
from ort_ops.session import InferenceSession

__all__ = [
    "GraphBuilder",
    "InferenceSession",
    "Rule",
    "cast",
    "check_op",
    "custom_op",
    "one_hot",
    "register",
    "register_schemas",
    "restore",
    "rewrite",
    "split",
    "tile",
    "where_index",
]
