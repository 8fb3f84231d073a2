"""Python-written GPU operators for ONNX Runtime."""

# Binds the name `rewrite` to the function, after the subpackage of that name has loaded.
from ort_ops.rewrite.api import restore, rewrite
from ort_ops.rewrite.builder import GraphBuilder
from ort_ops.rewrite.rules import Rule
from ort_ops.rewrite.schemas import register_schemas
from ort_ops.runtime.arrays import cast, one_hot, split, tile, where_index
from ort_ops.runtime.custom.checking import check_op
from ort_ops.runtime.custom.definition import custom_op
from ort_ops.runtime.registration import register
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
