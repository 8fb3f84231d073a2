"""Tensors that hold no elements, only the rule that gives each, and the reader that follows those rules."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

from ort_ops.dtypes import DType
from ort_ops.indexmap.index import Index
from ort_ops.indexmap.nodes import make
from ort_ops.indexmap.scalar import Buffer, Fold, Load, Scalar
from ort_ops.indexmap.sizes import Shape, Size, prefer, product

# A rule yields the (tensor, flat index, condition) of each element that it needs and is sent its value. Rules are
# generators so that a long chain of them does not use up Python's stack.
Request = tuple["Lazy", Index, Scalar | None]
Reading = Generator[Request, Scalar, Scalar]
ElementMap = Callable[[Index, Scalar | None], Reading | Scalar]

Axes = tuple[tuple[Size, Size], ...]


@dataclass(frozen=True, eq=False)
class Strided:
    """A buffer, read along `(extent, stride)` axes from its start."""

    buffer: Buffer
    axes: Axes


@dataclass(frozen=True, eq=False)
class Band:
    """Columns `start` to `start + width` of a buffer that is `rows` rows of `stride` elements."""

    buffer: Buffer
    rows: Size
    stride: Size
    start: Size
    width: Size


@dataclass(frozen=True, eq=False)
class Hot:
    """A one-hot tensor `[outer, depth, inner]`, of indices `[outer, inner]`."""

    indices: "Lazy"
    depth: Size
    inner: Size
    off: "Lazy"
    on: "Lazy"


@dataclass(eq=False)
class Reduction:
    """One value for each row of `operand`. Once a kernel has written those values, `stored` is where."""

    function: str
    operand: "Lazy"
    stored: Buffer | None = None

    @property
    def length(self) -> Size:
        return self.operand.shape[-1]

    @property
    def rows(self) -> Size:
        return product(self.operand.shape[:-1])


@dataclass(eq=False)
class Scan:
    """Running sums along an axis of `operand`. Kernels of their own write them to `stored`, which this rule reads."""

    operand: "Lazy"
    axis: int
    dtype: DType
    exclusive: bool
    reverse: bool
    stored: Buffer | None = None

    def __call__(self, index: Index, when: Scalar | None) -> Scalar:
        return make(Load, self.dtype, self.stored, index, when)


@dataclass(eq=False)
class Scatter:
    """`operand` with `updates` at flat `places`. Kernels of their own write it to `stored`, which this rule reads."""

    operand: "Lazy"
    places: "Lazy"
    updates: "Lazy"
    function: str | None
    stored: Buffer | None = None

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    def __call__(self, index: Index, when: Scalar | None) -> Scalar:
        return make(Load, self.dtype, self.stored, index, when)


@dataclass(frozen=True, eq=False)
class Lazy:
    """`rule` takes a flat row-major index, and a condition without which no memory may be read.

    `form` restates the rule where a schedule can do better than follow it element by element.
    `reductions` are those that the tensor depends on, earliest first.
    """

    dtype: DType
    shape: Shape
    rule: ElementMap | Reduction
    reductions: tuple[Reduction, ...] = ()
    form: Buffer | Strided | Band | Hot | int | None = None  # An int is the word that every element holds.

    @property
    def count(self) -> Size:
        return product(self.shape)


@dataclass(frozen=True)
class Row:
    """The part of a row that a thread holds. Every column is in range, so reading it needs no condition."""

    length: Size
    column: Index


class NotInRegisters(Exception):
    """A reduction is read in a way that the threads of one row cannot compute together."""


class Reader:
    """Builds the expressions of elements. With a `row`, it computes reductions of that length in place."""

    def __init__(self, row: Row | None = None) -> None:
        self._row = row
        self._known: dict[tuple[ElementMap | Reduction, Index, Scalar | None], Scalar] = {}

    def read(self, tensor: Lazy, index: Index, when: Scalar | None) -> Scalar:
        stack = [self._element(tensor, index, when)]
        value = None
        while stack:
            try:
                stack.append(self._element(*stack[-1].send(value)))  # type: ignore[arg-type]  # None starts one.
                value = None
            except StopIteration as finished:
                stack.pop()
                value = finished.value
        assert value is not None
        return value

    def _element(self, tensor: Lazy, index: Index, when: Scalar | None) -> Reading:
        rule = tensor.rule
        if (rule, index, when) not in self._known:
            reading = self._reduced(rule, index, when) if isinstance(rule, Reduction) else rule(index, when)
            self._known[rule, index, when] = reading if isinstance(reading, Scalar) else (yield from reading)
        return self._known[rule, index, when]

    def _reduced(self, reduction: Reduction, index: Index, when: Scalar | None) -> Reading:
        dtype, row = reduction.operand.dtype, self._row
        if reduction.stored is not None:
            return make(Load, dtype, reduction.stored, index, when)
        if row is None or index.varies or when is not None or not prefer(reduction.length == row.length):
            raise NotInRegisters
        value = yield reduction.operand, index * row.length + row.column, None
        return make(Fold, dtype, reduction.function, value)
