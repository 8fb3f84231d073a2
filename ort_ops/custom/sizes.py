"""The sizes that the functions of a `cuda_op` compute with, while a plan is recorded."""

import contextvars
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_ops.errors import NeedsPython
from ort_ops.indexmap.sizes import Size, Traced, is_free, pinned

shown: contextvars.ContextVar[list[Traced]] = contextvars.ContextVar("shown")
"""The sizes that were turned into text. That is harmless only in the message of an exception."""


def plain(size: Any) -> Size:
    """Raises `TypeError` for what is no integer."""
    return size.traced if isinstance(size, Varying) else operator.index(size)


def lent(size: Size) -> Any:
    return Varying(size) if isinstance(size, Traced) else size


def fixed(size: Size) -> int:
    """Its value, for which alone the plan then holds."""
    if is_free(size):
        raise NeedsPython(
            "a size that varies is used as a plain number. Compute with +, -, *, //, % and comparisons only, or pass "
            "the size to the kernel"
        )
    return pinned(size)


def _both_ways(function: Callable[[Any, Any], Any], traces: bool = True) -> tuple[Any, Any]:
    def apply(left: Any, right: Any) -> Any:
        if traces and all(isinstance(each, Varying | int | np.integer) for each in (left, right)):
            return lent(function(plain(left), plain(right)))
        return function(*(int(each) if isinstance(each, Varying) else each for each in (left, right)))

    return apply, lambda right, left: apply(left, right)


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    apply = _both_ways(function)[0]
    return lambda left, right: bool(apply(left, right))


class Varying:
    """An integer that records its arithmetic. For anything else it is an int, and the plan holds for that value."""

    __array_ufunc__ = None

    def __init__(self, traced: Traced) -> None:
        self.traced = traced

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, traces=False)
    __pow__, __rpow__ = _both_ways(operator.pow, traces=False)
    __lshift__, __rlshift__ = _both_ways(operator.lshift, traces=False)
    __rshift__, __rrshift__ = _both_ways(operator.rshift, traces=False)
    __and__, __rand__ = _both_ways(operator.and_, traces=False)
    __or__, __ror__ = _both_ways(operator.or_, traces=False)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self.traced)

    def __index__(self) -> int:
        return fixed(self.traced)

    def __hash__(self) -> int:
        return hash(int(self))

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __repr__(self) -> str:
        shown.get([]).append(self.traced)
        return repr(self.traced)

    def __format__(self, style: str) -> str:
        return format(int(self), style) if style else repr(self)
