"""Python-written GPU operators for ONNX Runtime.

Each name is imported when it is first used: onnx and onnx-ir alone take several times as long as ONNX Runtime.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ort_ops import errors as errors
from ort_ops import release  # noqa: F401 (it notes the time of this import)
from ort_ops.extensions import import_hook

if TYPE_CHECKING:
    from ort_ops import pytorch as pytorch
    from ort_ops.arrays import cast, one_hot, split, tile, where_index
    from ort_ops.builder import GraphBuilder
    from ort_ops.compiled.api import compile
    from ort_ops.custom.checking import check_op
    from ort_ops.custom.cuda_source import cuda_op
    from ort_ops.custom.definition import custom_op
    from ort_ops.graph.schemas import register_schemas
    from ort_ops.passes.users.rules import Rule
    from ort_ops.registration import register
    from ort_ops.rewrite.api import restore, rewrite
    from ort_ops.session import InferenceSession
    from ort_ops.session.patching import patch

__all__ = [
    "GraphBuilder",
    "InferenceSession",
    "Rule",
    "cast",
    "check_op",
    "compile",
    "cuda_op",
    "custom_op",
    "one_hot",
    "patch",
    "register",
    "register_schemas",
    "restore",
    "rewrite",
    "split",
    "tile",
    "where_index",
]

_HOMES = {
    **dict.fromkeys(["cast", "one_hot", "split", "tile", "where_index"], "arrays"),
    "GraphBuilder": "builder",
    "InferenceSession": "session",
    "Rule": "passes.users.rules",
    "check_op": "custom.checking",
    "compile": "compiled.api",
    "cuda_op": "custom.cuda_source",
    "custom_op": "custom.definition",
    "patch": "session.patching",
    "register": "registration",
    "register_schemas": "graph.schemas",
    "restore": "rewrite.api",
    "rewrite": "rewrite.api",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "pytorch":
            return importlib.import_module("ort_ops.pytorch")
        if name not in _HOMES:
            raise AttributeError(f"module 'ort_ops' has no attribute {name!r}", name=name, obj=self)
        return vars(self).setdefault(name, getattr(importlib.import_module(f"ort_ops.{_HOMES[name]}"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `rewrite` would put it in the place of the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *__all__})


sys.modules[__name__].__class__ = _Package
import_hook.install()
