"""The table of what a fused region can do. A step's Python signature is its schema."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor
from ort_ops.ops.base import HostValue, Ints, Op, build_op, checked_attribute


class Kind(Enum):
    POINTWISE = auto()
    RESHAPE = auto()
    MOVEMENT = auto()
    GATHER = auto()
    SOURCE = auto()
    REDUCTION = auto()
    COMPACTION = auto()


@dataclass(frozen=True)
class Step:
    """One operator of a region. Inputs are value numbers, or None for an optional input that is left out."""

    op_type: str
    inputs: tuple[int | None, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1


Runner = Callable[[Algebra, Sequence[Any]], list[Tensor]]


@dataclass(frozen=True)
class StepType:
    kind: Kind
    cost: int  # Roughly, instructions an element.
    host_inputs: Ints
    attributes: tuple[str, ...]
    dtypes: frozenset[DType]  # Of the first input.
    bind: Callable[[Step], Runner]  # Checks the step's arity and attributes.


STEPS: dict[str, StepType] = {}

REALS = dtypes.FLOATS - dtypes.FLOAT8S
NUMBERS = REALS | dtypes.INTEGERS

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def step(op_type: str, kind: Kind, cost: int, takes: frozenset[DType] = dtypes.ALL) -> Callable[[_Function], _Function]:
    """Registers `function(t, inputs..., *, attributes...)`. An input annotated `HostValue` is read on the host."""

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
                raise InvalidInput(f"{op_type} has the wrong number of inputs or outputs.")
            values = _checked_attributes(given, attributes)
            return lambda t, operands: [function(t, *operands, **values)]

        on_host = tuple(
            position
            for position, each in enumerate(inputs)
            if HostValue in (each.annotation, *typing.get_args(each.annotation))
        )
        STEPS[op_type] = StepType(kind, cost, on_host, tuple(attributes), takes, bind)
        return function

    return register


def operator_step(op: type[Op], kind: Kind, cost: int) -> None:
    """Registers one of the domain's own operators, with its own attributes."""

    def bind(given: Step) -> Runner:
        return build_op(op, given.attributes, given.output_count).run

    STEPS[op.__name__] = StepType(kind, cost, op.host_inputs, tuple(op.attribute_types()), dtypes.ALL, bind)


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
