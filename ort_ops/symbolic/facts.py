"""What is known about each value of a model."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_ops.symbolic import dims as symbolic
from ort_ops.symbolic.dims import Dim, Dims, Symbols


@dataclass(frozen=True)
class Fact:
    """One value. A field that is None is unknown. The guesses serve estimates of cost, and prove nothing."""

    dtype: ir.DataType | None = None
    dims: Dims | None = None
    # The elements of a small tensor. The array's dtype is `object` if any of them is symbolic.
    contents: np.ndarray | None = None
    # Computed from shapes by nodes that ORT places on the CPU in a CUDA session.
    host: bool = False
    # Computed from constants alone, whatever its size.
    fixed: bool = False
    # Its elements depend on the elements of a feed.
    fed: bool = False
    # Where the rank is unknown: the likely shape.
    guessed_dims: Dims | None = None
    # Where the contents are unknown: what they would be at the typical sizes.
    guessed_contents: np.ndarray | None = None

    @property
    def constant(self) -> np.ndarray | None:
        return None if self.contents is None or self.contents.dtype == object else self.contents

    @property
    def typical_contents(self) -> np.ndarray | None:
        if self.contents is None or self.dtype is None:
            return self.guessed_contents
        if self.constant is not None:
            return self.constant
        items = [symbolic.guess(item) % 2**64 for item in self.contents.ravel()]
        return np.array(items, np.uint64).astype(self.dtype.numpy()).reshape(self.contents.shape)

    @property
    def likely_dims(self) -> Dims | None:
        return self.guessed_dims if self.dims is None else self.dims

    @functools.cached_property
    def guess(self) -> tuple[int, ...] | None:
        if (dims := self.likely_dims) is None:
            return None
        return tuple(dim if isinstance(dim, int) else max(symbolic.guess(dim), 1) for dim in dims)


_NOTHING = Fact()


class Facts:
    """The facts of a model's values. All but `guess` and `count` hold in every run that succeeds."""

    def __init__(self, graph: ir.Graph, example_shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._graph = graph
        self.example_shapes = example_shapes
        # ORT checks nodes against an input that is declared a scalar, and then takes a feed of any shape for it.
        self.believes_scalars = True
        self.reset("")

    def reset(self, prefix: str) -> None:
        """Forgets everything. `prefix` starts the names of symbols, and no name in the model may start with it."""
        self.symbols = Symbols()
        self._prefix = prefix
        # The model's own names, for the input axes that share theirs with no other.
        self.given_names: dict[Dim, str] = {}
        # Whether a CUDA session reads the elements of some feed on the host, with no copy from the device.
        self.host_reads_feed = False
        self._facts: dict[ir.Value, Fact] = {}

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return _NOTHING
        return self._facts.get(value) or Fact(tensor_dtype(value))

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._facts[value] = fact

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The element type. None if it is unknown, or the value is not a tensor."""
        return self[value].dtype

    def rank(self, value: ir.Value) -> int | None:
        dims = self[value].dims
        return None if dims is None else len(dims)

    def shape(self, value: ir.Value) -> ir.Shape | None:
        """A shape for `value_info`: dimensions share a name only if they are equal in every run."""
        dims = self[value].dims
        return None if dims is None else ir.Shape([self.name(dim) for dim in dims])

    def declaration(self, value: ir.Value, *, named: bool = True) -> ir.Shape | None:
        """The shape to declare for `value` when a custom node gives it, so that ORT believes it unchecked.

        A graph output keeps the declared one unless that is provably stale. Other values keep only the model's names
        for their sizes, by which ORT's fusions match them with their neighbours.
        """
        declared, proven = value.shape, self.shape(value)
        if proven is None or (declared is None and value.is_graph_output() and value.graph is self._graph):
            return declared if value.is_graph_output() else None
        same_rank = declared is not None and len(declared) == len(proven)
        pairs = list(zip(declared if declared is not None and same_rank else proven, proven, strict=True))
        is_stale = not same_rank or any(isinstance(a, int) and isinstance(b, int) and 0 <= a != b for a, b in pairs)
        if value.is_graph_output() and not is_stale:
            return declared
        named = named and not value.is_graph_output()
        return ir.Shape(
            [b if isinstance(b, int) else None if not named else b if isinstance(a, int) else a for a, b in pairs]
        )

    def name(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        return self.given_names.get(dim) or "+".join(
            "*".join([str(factor)] * (factor != 1 or not monomial) + [f"{self._prefix}{s.number}" for s in monomial])
            for monomial, factor in dim.terms
        )

    def guess(self, value: ir.Value) -> tuple[int, ...] | None:
        """Typical sizes, for estimates of cost."""
        return self[value].guess

    def count(self, value: ir.Value) -> int:
        """The typical number of elements, or 1 if there is no guess."""
        return math.prod(self[value].guess or ())

    def constant(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a small tensor that is the same in every run, and that no feed can override."""
        return self[value].constant

    def on_host(self, value: ir.Value) -> bool:
        """Whether ORT computes the value on the CPU as shape arithmetic, or folds it when it loads the model."""
        fact = self[value]
        return fact.host or fact.fixed


def tensor_dtype(value: ir.Value) -> ir.DataType | None:
    """The element type that the model declares, if the value is a tensor."""
    return (value.type.dtype or None) if isinstance(value.type, ir.TensorType) else None
