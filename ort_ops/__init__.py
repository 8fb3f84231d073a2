"""Python-written GPU operators for ONNX Runtime."""

# Binds the name `rewrite` to the function, after the subpackage of that name has loaded.
from ort_ops.rewrite.api import restore, rewrite

__all__ = ["restore", "rewrite"]
