"""Python-written GPU operators for ONNX Runtime."""

# Binds the name `rewrite` to the function, after the subpackage of that name has loaded.
from ort_ops.rewrite.api import restore, rewrite
from ort_ops.runtime.arrays import cast, one_hot, split, tile, where_index
from ort_ops.runtime.registration import register
from ort_ops.session import InferenceSession

__all__ = ["InferenceSession", "cast", "one_hot", "register", "restore", "rewrite", "split", "tile", "where_index"]
