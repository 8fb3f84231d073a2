"""What all operators share: attributes, host operands, and the `Op` base class."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_shape
from ort_ops.indexmap.sizes import Shape, Size, pinned
from ort_ops.symbolic.dims import Dims
from ort_ops.symbolic.site import Site, Unknown

Ints = tuple[int, ...]

MAX_OUTPUTS = 4096
MAX_HOST_ELEMENTS = 4096
INT64_RANGE = range(-(1 << 63), 1 << 63)


@dataclass(frozen=True)
class HostValue:
    """A small tensor that planning reads, such as repeats or a shape.

    A word is an element's bits, sign-extended to int64 for a signed integer type.
    """

    dtype: DType
    shape: Ints
    words: tuple[Size, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "HostValue":
        dtype = dtypes.resolve(array.dtype)
        cls.check_size(array.shape)
        bits = array if dtype.kind == "i" else array.view(dtypes.bits_of(dtype))
        return cls(dtype, array.shape, tuple(bits.astype(np.int64).ravel().tolist()))

    @staticmethod
    def check_size(shape: Ints) -> None:
        if math.prod(shape) > MAX_HOST_ELEMENTS:
            raise InvalidInput(f"a list of sizes has shape {shape}, above the limit of {MAX_HOST_ELEMENTS} entries.")

    def array(self) -> np.ndarray:
        """The elements. A plan that reads them holds for these values only."""
        words = np.array([pinned(word) for word in self.words], np.int64)
        return words.astype(dtypes.bits_of(self.dtype)).view(self.dtype).reshape(self.shape)

    def ints(self, name: str) -> tuple[Size, ...]:
        if self.dtype not in dtypes.INTEGERS or len(self.shape) > 1:
            raise InvalidInput(f"{name} is {self.dtype} of shape {self.shape}. Give a list of integers.")
        if self.dtype.kind == "u" and any(word < 0 for word in self.words):
            raise InvalidInput(f"{name} {self.array().tolist()} is too large for int64.")
        return self.words

    def one_int(self, name: str) -> Size:
        if len(self.words) != 1:
            raise InvalidInput(f"{name} has shape {self.shape}. Give one integer.")
        return dataclasses.replace(self, shape=()).ints(name)[0]


@dataclass(frozen=True)
class Op:
    """A node's meaning. The fields are its attributes."""

    host_inputs: ClassVar[Ints] = ()
    max_inputs: ClassVar[int] = 1
    specialises: ClassVar[bool] = True
    """Whether a plan for given sizes can beat the general ones."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked_attribute(field.name, getattr(self, field.name), field.type))

    @property
    def op_type(self) -> str:
        return type(self).__name__

    @property
    def title(self) -> str:
        """What a message calls it."""
        return self.op_type

    @property
    def output_count(self) -> int:
        return 1

    @property
    def waits(self) -> bool:
        """Whether the host must wait for the GPU in the middle of it, which no engine does."""
        return False

    @classmethod
    def attribute_types(cls) -> dict[str, Any]:
        return {field.name: field.type for field in dataclasses.fields(cls) if field.metadata.get("attribute", True)}

    @classmethod
    def from_node(cls, attributes: Mapping[str, Any], output_count: int) -> "Op":
        return cls(**attributes)

    def attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        values = {name: getattr(self, name) for name in self.attribute_types()}
        return {
            name: int(value) if isinstance(value, bool) else value
            for name, value in values.items()
            if value != defaults[name]
        }

    def run(self, t: Algebra, inputs: Sequence[Tensor | HostValue | None]) -> list[Tensor]:
        """The outputs. Those inputs that `host_inputs` lists are `HostValue`s."""
        if not 1 <= len(inputs) <= self.max_inputs or inputs[0] is None:
            raise InvalidInput(f"it takes 1 to {self.max_inputs} inputs, of which the first is required.")
        checked_shape(inputs[0].shape)
        return self.apply(t, *inputs)

    def output_dtype(self, x: DType) -> DType:
        """Of every output, for a first input of type `x`."""
        return x

    def output_shapes(self, site: Site) -> Sequence[Dims]:
        """As a shape rule of the table gives them. It may raise `InvalidInput` for operands that no run accepts."""
        raise Unknown

    def apply(self, *arguments: Any, **keywords: Any) -> list[Tensor]:
        """`run` for one operator, with the algebra and then each input as a parameter of its own."""
        raise NotImplementedError


def checked_attribute(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type: bool, int, float, str or `Ints`, or one of those `| None`."""
    if isinstance(annotation, types.UnionType):
        if value is None:
            return None
        annotation = typing.get_args(annotation)[0]
    if annotation == Ints and isinstance(value, list | tuple):
        return tuple(checked_attribute(name, entry, int) for entry in value)
    if annotation is bool and isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    if annotation is int and isinstance(value, int | np.integer):
        if int(value) not in INT64_RANGE:
            raise InvalidInput(f"{name} {value} is too large for int64.")
        return int(value)
    if annotation is float and (isinstance(value, float | np.floating) or (type(value) is int and abs(value) < 1e300)):
        return float(value)
    if annotation is str and isinstance(value, str):
        return value
    wanted = {bool: "0 or 1", int: "an integer", float: "a number", str: "text"}.get(annotation, "a list of integers")
    raise InvalidInput(f"{name} is {value!r:.80}. Give {wanted}.")


def constant(t: Algebra, value: float | np.ndarray, dtype: DType) -> Tensor:
    """A rank-0 tensor."""
    with np.errstate(over="ignore"):
        return t.scalar(dtype, HostValue.of(np.asarray(value).astype(dtype)).words[0])


def zeros(t: Algebra, dtype: DType, shape: Shape) -> Tensor:
    return t.broadcast(t.scalar(dtype, 0), shape)


def build_op(kind: type[Op], attributes: Mapping[str, Any], output_count: int) -> Op:
    known = kind.attribute_types()
    if unknown := sorted(set(attributes) - set(known)):
        raise InvalidInput(f"it has no attribute {unknown[0]!r}. Its attributes are {', '.join(known)}.")
    for field in dataclasses.fields(kind):
        if field.name in known and field.name not in attributes and field.default is dataclasses.MISSING:
            raise InvalidInput(f"the attribute {field.name!r} is missing.")
    op = kind.from_node(attributes, output_count)
    if op.output_count != output_count:
        raise InvalidInput(f"it gives {op.output_count} outputs, but the node has {output_count}.")
    return op
