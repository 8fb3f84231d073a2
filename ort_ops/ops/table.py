"""The table of operators: one entry holds all that the package knows about one.

`define` enters an operator. `step` does the same for one that a region can run, and its function is the meaning.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.ops.base import HostValue, Ints, Op, build_op, checked_attribute
from ort_ops.symbolic.site import (
    NO_ANSWER,
    ShapeRule,
    Site,
    Unknown,
    attributes_of,
    broadcasting,
    given_inputs,
    operator,
)

if TYPE_CHECKING:
    import onnx_ir as ir

REALS = dtypes.FLOATS - dtypes.FLOAT8S
NUMBERS = REALS | dtypes.INTEGERS


class Kind(Enum):
    """Where an output element finds its operands."""

    POINTWISE = auto()  # At its own place, with broadcasting.
    RESHAPE = auto()  # At its own offset, so that stock copies nothing.
    MOVEMENT = auto()  # At a place that follows from its own.
    JOIN = auto()  # In one of them. A kernel computes them all, and then picks.
    GATHER = auto()  # At a place that another tensor holds.
    WINDOW = auto()  # At several places near one that follows from its own, or that another tensor holds.
    SOURCE = auto()  # It has none in memory.
    REDUCTION = auto()  # In a whole row.
    SCAN = auto()  # At all earlier places along an axis. It has kernels of its own, which write its result.
    SCATTER = auto()  # Wherever an index names its place. Like a scan, it has kernels of its own.
    COMPACTION = auto()  # Anywhere, and the data decides how many elements there are.


class Trait(Flag):
    NONE = 0
    VIEW = auto()  # It costs next to nothing where it is read, so it is not worth writing.
    BROADCAST = auto()  # A view that its readers make again even if it is written, since that is cheaper than reading.
    SLOW_STOCK = auto()  # Ours beats the stock kernel with nothing to fuse it with.
    FAST_STOCK = auto()  # Unlike most pointwise kernels, stock's is fast when it broadcasts, and on 16-bit elements.
    SEES_OVERFLOW = auto()  # It is there to see a float16 overflow, so even the CPU must not compute in float32.
    CONTRIB = auto()  # ORT's own domain has an operator of this name, and the step has its meaning.
    NEVER_STORED = auto()  # The stored format has no such step, so only sessions take it.
    UNLISTED = auto()  # ORT runs it in ONNX's domain, at opsets where ONNX has no such operator.
    OWN_NODE = auto()  # The domain has an operator with its meaning, which can take its place alone.
    READS_SIZES = auto()  # It reads the shape of its input, and no element.
    MEMCPY = auto()  # ORT puts it between the host and the device.
    NEVER_FOLDED = auto()  # ORT runs it every time, even on constants.


ORT_ONLY = Trait.CONTRIB | Trait.NEVER_STORED


@dataclass(frozen=True)
class Step:
    """One operator of a region. Inputs are value numbers, or None for an optional input that is left out."""

    op_type: str
    inputs: tuple[int | None, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1


Runner = Callable[[Algebra, Sequence[Any]], list[Tensor]]


@dataclass(frozen=True)
class Meaning:
    """How a region runs an operator."""

    bind: Callable[[Step], Runner]  # Checks the step's arity and attributes.
    attributes: tuple[str, ...]
    host_inputs: Ints
    takes: dtypes.Types = dtypes.ALL  # The types of the first input.


@dataclass
class Form:
    """One node as a step. It starts as a copy of the node and of its entry, which `Operator.translate` edits."""

    op_type: str
    operands: list[ir.Value | np.ndarray | None]
    attributes: dict[str, Any]
    kind: Kind
    cost: int
    # For a reduction: the axes of the first operand that make one row, and whether the output keeps their places.
    folded_axes: Sequence[int] = (-1,)
    keeps_axes: bool = True
    # For a movement: whether it moves whole rows, or else reads across them.
    moves_rows: bool = False
    moves_last_axis: bool = False
    # For a window: how many elements of the first operand make one of the output.
    taps: int = 1

    def take_attributes(self, *names: str, dtype: DType = dtypes.INT64) -> None:
        """Turns the attributes of older opsets into the inputs that they became."""
        self.operands += [np.array(self.attributes.pop(name), dtype) for name in names if name in self.attributes]


@dataclass(frozen=True)
class Operator:
    """The functions of a `Site` raise `Unknown` where they have no answer that holds in every run."""

    # None for an operator that never fuses.
    kind: Kind | None = None
    # Roughly, instructions an element.
    cost: int = 0
    traits: Trait = Trait.NONE
    # The shapes of the leading outputs, as ORT's kernels give them. By default, a pointwise operator broadcasts.
    shapes: ShapeRule | None = None
    # Their ONNX element types, where the type constraints of the schema do not settle them.
    types: Callable[[Site], Sequence[int | None]] | None = None
    # The elements of small outputs of these shapes, which may be symbolic. Shape arithmetic is followed by it.
    contents: Callable[[Site, Sequence[Ints]], Sequence[np.ndarray]] | None = None
    # The inputs that stock's CUDA kernel reads on the host. By default, those that the step does.
    host_inputs: Ints = ()
    # Whether a node does nothing, given that its output has the type and shape of its first input.
    idle_if_alike: Callable[[Site], bool] = lambda site: False
    # Edits a node of any opset into the step that has its meaning.
    translate: Callable[[Site, Form], None] = lambda site, form: None
    # Whether the CUDA provider of ORT 1.32 has a kernel for the node. `rewrite` judges that on machines without it.
    stock_runs_on_cuda: Callable[[Site], bool] = lambda site: True
    # What stock gets wrong for the node, as the rest of a sentence that starts "ONNX Runtime".
    stock_fault: Callable[[Site], str | None] = lambda site: None
    meaning: Meaning | None = None


OPERATORS: dict[str, Operator] = {}
_UNKNOWN = Operator()

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def entry(node: ir.Node) -> Operator:
    """The entry of a node's operator; an empty one if the table has none."""
    return OPERATORS.get(operator(node), _UNKNOWN)


def has_trait(node: ir.Node, trait: Trait) -> bool:
    return trait in entry(node).traits


def reads_sizes(node: ir.Node) -> bool:
    return has_trait(node, Trait.READS_SIZES)


def define(names: str, kind: Kind | None = None, cost: int = 0, **fields: Any) -> None:
    """Enters the operators `names`, which spaces separate. The other arguments are the fields of `Operator`."""
    if "meaning" in fields:
        fields.setdefault("host_inputs", fields["meaning"].host_inputs)
    if kind is Kind.POINTWISE:
        fields.setdefault("shapes", broadcasting)
    for name in names.split():
        assert name not in OPERATORS, f"{name} has two entries"
        OPERATORS[name] = Operator(kind, cost, **fields)


def step(
    names: str, kind: Kind, cost: int, takes: dtypes.Types = dtypes.ALL, **fields: Any
) -> Callable[[_Function], _Function]:
    """`define`, with `function(t, inputs..., *, attributes...)` as the meaning. Its signature is the step's schema.

    An input that is annotated `HostValue` is read on the host.
    """

    def register(function: _Function) -> _Function:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        required = sum(each.default is each.empty for each in inputs)

        def bind(given: Step) -> Runner:
            present = given.inputs if variadic else given.inputs[:required]
            too_many = len(given.inputs) > len(inputs) and not variadic
            if len(present) < required or None in present or too_many or given.output_count != 1:
                raise InvalidInput(f"{given.op_type} has the wrong number of inputs or outputs.")
            values = _checked_attributes(given, attributes)
            return lambda t, operands: [function(t, *operands, **values)]

        on_host = tuple(
            position
            for position, each in enumerate(inputs)
            if HostValue in (each.annotation, *typing.get_args(each.annotation))
        )
        define(names, kind, cost, meaning=Meaning(bind, tuple(attributes), on_host, takes), **fields)
        return function

    return register


def translated(site: Site) -> Form:
    """The node as a step. Raises `Unknown` if no step has its meaning in every run, or the node's fault."""
    found = entry(site.node)
    if found.kind is None:
        raise Unknown
    form = Form(site.op, list(given_inputs(site.node)), attributes_of(site.node), found.kind, found.cost)
    found.translate(site, form)
    return form


def form_of(site: Site) -> Form | None:
    try:
        return translated(site)
    except NO_ANSWER:
        return None


def meaning_of(op: type[Op]) -> Meaning:
    """One of the domain's own operators as a step, with its own attributes."""
    return Meaning(
        lambda given: build_op(op, given.attributes, given.output_count).run,
        tuple(op.attribute_types()),
        op.host_inputs,
    )


def meaning(op_type: str) -> Meaning:
    if (found := OPERATORS.get(op_type, _UNKNOWN).meaning) is None:
        raise InvalidInput(f"a region cannot hold {op_type!r:.80}. A newer ort_ops may have that step.")
    return found


def check_dtypes(op_type: str, input_dtypes: Sequence[DType | None]) -> None:
    for position, dtype in enumerate(input_dtypes):
        if dtype is not None and dtype not in (dtypes.ALL if position else meaning(op_type).takes):
            raise InvalidInput(f"{op_type} on {dtype} is not supported in a region.")


def input_dtype(site: Site, position: int = 0) -> DType:
    if (code := site.inputs[position].dtype) not in dtypes.BY_ONNX_CODE:
        raise Unknown
    return dtypes.from_onnx(code or 0)


def has_types(site: Site, *choices: str) -> bool:
    """Whether the leading inputs have the dtypes that one of `choices` names, such as "int64 int64 float32"."""
    names = [str(dtypes.BY_ONNX_CODE.get(fact.dtype or 0)) for fact in site.inputs]
    return any(choice.split() == names[: len(choice.split())] for choice in choices)


def always(site: Site) -> bool:
    return True


def _checked_attributes(given: Step, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    if unknown := sorted(set(given.attributes) - set(parameters)):
        raise InvalidInput(f"{given.op_type} has no attribute {unknown[0]!r}.")
    values = {}
    for name, parameter in parameters.items():
        value = given.attributes.get(name, parameter.default)
        if value is parameter.empty:
            raise InvalidInput(f"{given.op_type} needs the attribute {name!r}.")
        if typing.get_origin(parameter.annotation) is not typing.Literal:
            value = checked_attribute(name, value, parameter.annotation)
        elif value not in typing.get_args(parameter.annotation):
            raise InvalidInput(f"{given.op_type} with {name}={value!r:.80} is not supported.")
        values[name] = value
    return values
