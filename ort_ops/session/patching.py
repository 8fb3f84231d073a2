"""`patch`: makes the sessions that other libraries open ours.

Libraries hold stock's class by name and test instances against it, so the class stays. Its `__init__` is wrapped, and
moves each new session into our subclass.
"""

import functools
from typing import Any

from ort_ops import stock_ort
from ort_ops.session import InferenceSession

_in_force: set["_Patch"] = set()  # No stack, since the blocks of several threads end in any order.


class _Patch:
    def __enter__(self) -> None:
        _in_force.add(self)

    def __exit__(self, *error: object) -> None:
        _in_force.discard(self)


def patch() -> _Patch:
    """From now on `onnxruntime.InferenceSession(...)` gives an `ort_ops.InferenceSession`, in every thread.

    In a `with` statement, that ends with the block. Sessions stay what they were made as.
    """
    _wrap_stocks_init()
    _in_force.add(made := _Patch())
    return made


@functools.cache
def _wrap_stocks_init() -> None:
    stocks_init = stock_ort.OrtSession.__init__

    @functools.wraps(stocks_init)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        if not _in_force or isinstance(self, stock_ort.StockSession):
            return stocks_init(self, *arguments, **keywords)
        self.__class__ = _ours_under(self.__class__)
        InferenceSession.__init__(self, *arguments, **keywords)

    stock_ort.OrtSession.__init__ = init


@functools.cache
def _ours_under(given: Any) -> type:
    """Our class, under the methods that `given` has if it is a library's subclass of stock's."""
    if given is stock_ort.OrtSession:
        return InferenceSession
    members: dict[str, Any] = {"__module__": given.__module__}
    if given.__reduce__ is object.__reduce__:  # Pickle finds a class by its name, which leads to `given`.
        members["__reduce__"] = lambda self: (object.__new__, (given,), self.__getstate__())
    return type(given.__name__, (given, InferenceSession), members)
