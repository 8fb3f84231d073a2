"""How the user steers a rewrite. A cached load reads this, so it needs no onnx."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping

from ort_ops.errors import InvalidInput


@dataclasses.dataclass(frozen=True)
class Wishes:
    keep: tuple[str, ...] = ()
    """Names of nodes, and operator types."""
    sizes: tuple[tuple[str, int], ...] = ()
    """By the names of the inputs' axes."""

    @classmethod
    def of(cls, keep: Collection[str], sizes: Mapping[str, int] | None) -> "Wishes":
        if isinstance(keep, str) or not isinstance(keep, Collection) or not all(isinstance(x, str) for x in keep):
            raise InvalidInput(f"keep is {keep!r:.80}. Give a list of node names and operator types.")
        if not isinstance(sizes, Mapping | None):
            raise InvalidInput(f"sizes is a {type(sizes).__name__}. Give a dict of sizes by the name of an axis.")
        for name, size in (sizes or {}).items():
            is_size = isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 <= int(size) < 2**48
            if not (isinstance(name, str) and is_size):
                raise InvalidInput(f"sizes has {name!r}: {size!r:.80}. Give an axis's name, and a size of 0 or more.")
        return cls(tuple(sorted(set(keep))), tuple(sorted((name, int(size)) for name, size in (sizes or {}).items())))
