"""Adds our ops to onnxruntime-extensions' library once that package is imported, before any options can load it."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "onnxruntime_extensions"


def install() -> None:
    if _PACKAGE in sys.modules:
        _define_ops()
    else:
        sys.meta_path.insert(0, _Importer)


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _PACKAGE else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _define_ops()


def _define_ops() -> None:
    importlib.import_module("ort_ops.custom.through_extensions")  # It defines the last op, and imports the others.
