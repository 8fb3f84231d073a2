"""Imports the rewriter on a thread of its own, while ONNX Runtime starts its provider."""

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

# onnx-ir imports these for arithmetic on symbolic sizes, which we never ask of it. They take longer to import than all
# the rest: 3 s where Python keeps no bytecode, as in many images.
_UNNEEDED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(types.ModuleType):
    """Stands for a module, and imports it when anything is read from it."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)


@contextlib.contextmanager
def rewriter() -> Iterator[None]:
    thread = threading.Thread(target=_import_rewriter)
    try:
        thread.start()
    except RuntimeError:  # No thread starts once the main one has ended.
        yield
        return
    try:
        yield
    finally:
        thread.join()


def _import_rewriter() -> None:
    importlib.import_module("onnx")  # So that the stand-ins are in place only for the moment that onnx-ir takes.
    stand_ins = [] if "onnx_ir" in sys.modules else [_Deferred(name) for name in _UNNEEDED]
    try:
        for each in stand_ins:
            sys.modules.setdefault(each.__name__, each)
        importlib.import_module("onnx_ir")
    finally:
        for each in stand_ins:
            each.withdraw()
    importlib.import_module("ort_ops.session.rewriting")
