"""The plans of an operator on a GPU. Python and the bridge both run a call by the first of them that fits."""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ort_ops.cuda import compiler
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.ops import Op
from ort_ops.plan.program import KernelSource, Plan

MAX_SPECIALISED = 64


@dataclass(frozen=True, eq=False)
class Loaded:
    """A plan, and its kernels on one GPU."""

    plan: Plan
    functions: tuple[Function, ...]

    @functools.cached_property
    def encoded(self) -> bytes:
        return self.plan.encode([function.handle for function in self.functions])


def load(plan: Plan, gpu: Gpu, images: Mapping[KernelSource, bytes] | None = None) -> Loaded:
    """Compiles those of the plan's kernels that are neither in `images` nor in a cache."""
    return Loaded(plan, tuple(compiler.function(gpu, kernel, (images or {}).get(kernel)) for kernel in plan.kernels))


class Plans:
    """The general plans fit every call that the model admits, and stay. Those specialised to sizes come and go."""

    def __init__(self, op: Op, gpu: Gpu, general: Sequence[Loaded] = ()) -> None:
        self.op, self.gpu, self.general = op, gpu, tuple(general)
        self.specialised: tuple[Loaded, ...] = ()
        """Newest first."""
        self.general_first = False
        """Then a call's plan, and so its rounding, does not depend on the calls before it."""
        self._lock = threading.Lock()

    def in_order(self) -> tuple[Loaded, ...]:
        return self.general + self.specialised if self.general_first else self.specialised + self.general

    def add(self, loaded: Loaded) -> bool:
        """Puts a specialised plan first, and says whether it is new."""
        with self._lock:
            others = [each for each in self.specialised if not each.plan.is_like(loaded.plan)]
            is_new = len(others) == len(self.specialised)
            self.specialised = (loaded, *others)[:MAX_SPECIALISED]
            return is_new


@functools.lru_cache(maxsize=1024)
def shared(op: Op, gpu: Gpu) -> Plans:
    """For calls of which nothing was known beforehand: array functions, and the nodes of a plain session."""
    return Plans(op, gpu)
