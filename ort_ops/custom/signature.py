"""The inputs, attributes and outputs of a user's operator, as its two functions declare them."""

import collections.abc
import contextlib
import inspect
import math
import operator
import os
import sys
import traceback
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.ops.base import INT64_RANGE, checked_attribute

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_SCALARS = (bool, int, float, str)


class Spec(NamedTuple):
    """A tensor without its data. In an output's shape, None is a size that depends on the data."""

    shape: Any  # A tuple. The rewriter also uses names for sizes, and None for a shape of unknown rank.
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class OperatorFailed(OrtOpsError, RuntimeError):
    """A user's function raised, or broke a rule of `custom_op`."""


def failure(error: Exception, function: Callable[..., Any], subject: str) -> OperatorFailed:
    """`error` with its place: the deepest line in the file that defines `function`."""
    frames = traceback.extract_tb(error.__traceback__)
    home = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
    frame = next((frame for frame in reversed(frames) if frame.filename == home), frames[-1])
    place = f"{os.path.basename(frame.filename)}, line {frame.lineno}, in {frame.name}"
    return OperatorFailed(f"{subject} raised {type(error).__name__}: {error} ({place})")


class Signature:
    """The inputs are the positional parameters of `outputs`. The attributes are the keyword-only ones of either."""

    def __init__(self, body: Callable[..., Any], outputs: Callable[..., Any], host_inputs: Sequence[str]) -> None:
        of_body, of_outputs = _parameters(body), _parameters(outputs)
        inputs = [parameter for parameter in of_outputs if parameter.kind in _POSITIONAL]
        self.input_names = [parameter.name for parameter in inputs]
        self.required = sum(parameter.default is _Parameter.empty for parameter in inputs)
        self.variadic = any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in of_outputs)
        if not inputs and not self.variadic:
            raise InvalidInput("outputs= takes no input. Give it one positional parameter for each input.")
        for parameter in inputs[self.required :]:
            if parameter.default is not None:
                raise InvalidInput(
                    f"input {parameter.name!r} has a default other than None. If it is an attribute, put it after `*`."
                )
        if isinstance(host_inputs, str) or not set(host_inputs) <= set(self.input_names):
            raise InvalidInput(f"host_inputs is {host_inputs!r}. Give a list of names from {self.input_names}.")
        self.host_inputs = frozenset(self.input_names.index(name) for name in host_inputs)

        self._arrays = [parameter for parameter in of_body if parameter.kind in _POSITIONAL]
        self._takes_any_arrays = any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in of_body)
        if not self._takes_any_arrays and len(self._arrays) <= len(inputs):
            raise InvalidInput(
                f"the body has no parameter for an output. It must take the inputs {self.input_names}, then each "
                "output. Attributes go after `*`, in both functions."
            )

        self._outputs = outputs
        self._keywords_of_body, self._keywords_of_outputs = _keywords(of_body), _keywords(of_outputs)
        self.kinds: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        for parameter in (*of_outputs, *of_body):
            if parameter.kind is _Parameter.KEYWORD_ONLY:
                self.kinds[parameter.name] = _kind(parameter) or self.kinds.get(parameter.name)
                if parameter.default is not _Parameter.empty:
                    self.defaults[parameter.name] = parameter.default

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, checked against its annotation, or else its default."""
        self.check_attribute_names([name for name, value in given.items() if value is not None])
        values = dict(self.defaults)
        for name, kind in self.kinds.items():
            if given.get(name) is not None:
                values[name] = _checked(name, given[name], kind)
        return values

    def check_attribute_names(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.kinds:
                raise InvalidInput(f"it has no attribute {name!r}. Its attributes are {list(self.kinds)}.")
        for name in self.kinds:
            if name not in names and name not in self.defaults:
                raise InvalidInput(f"the attribute {name!r} is missing. Give a number, a string or a list of numbers.")

    def padded(self, inputs: Sequence[Any]) -> list[Any]:
        """`inputs`, with None for each optional one that was left off."""
        if not self.variadic and len(inputs) > len(self.input_names):
            raise InvalidInput(f"it was given {len(inputs)} inputs, but takes {self.input_names}.")
        padded = [*inputs, *[None] * (len(self.input_names) - len(inputs))]
        for name, value in zip(self.input_names[: self.required], padded, strict=False):
            if value is None:
                raise InvalidInput(f"the input {name!r} is missing.")
        return padded

    def for_body(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: attributes[name] for name in self._keywords_of_body}

    def declared(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """What `outputs=` returns, unchecked."""
        return self._outputs(*inputs, **{name: attributes[name] for name in self._keywords_of_outputs})

    def outputs(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Spec]:
        """The outputs for padded `inputs`, which are a `Spec`, an array for a host input, or None."""
        try:
            declared = self.declared(inputs, attributes)
        except Exception as error:
            raise failure(error, self._outputs, "outputs=") from error
        try:
            specs = [Spec(checked_shape(shape), dtypes.resolve(dtype)) for shape, dtype in declared]
        except InvalidInput as error:
            raise InvalidInput(f"outputs= gave {declared!r:.200}: {error}") from None
        except (TypeError, ValueError):
            specs = []
        if not specs:
            raise InvalidInput(f"outputs= gave {declared!r:.200}. It must give a list of (shape, dtype) pairs.")
        count, least = len(inputs) + len(specs), sum(each.default is _Parameter.empty for each in self._arrays)
        if count < least or (count > len(self._arrays) and not self._takes_any_arrays):
            names = [each.name for each in self._arrays]
            raise InvalidInput(f"there are {len(inputs)} inputs and {len(specs)} outputs, but the body takes {names}.")
        return specs

    def may_be_none(self, position: int) -> bool:
        """Whether the body's positional parameter defaults to None."""
        return position < len(self._arrays) and self._arrays[position].default is None


def checked_shape(shape: Any) -> tuple[int | None, ...]:
    sizes = tuple(None if size is None else operator.index(size) for size in shape)
    known = [size for size in sizes if size is not None]
    if any(size < 0 for size in known):
        raise InvalidInput(f"shape {sizes} has a negative size. Use None for one that depends on the data.")
    if 8 * math.prod(size or 1 for size in known) not in INT64_RANGE:
        raise InvalidInput(f"shape {sizes} is too large to allocate. Check the sizes asked for.")
    return sizes


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if not callable(function):
        raise InvalidInput(f"the body and outputs= must be functions, and {function!r:.80} is not.")
    scope = getattr(inspect.unwrap(function), "__globals__", None) or vars(sys.modules["builtins"])
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is _Parameter.VAR_KEYWORD and not parameter.name.startswith("_"):
            raise InvalidInput(f"**{parameter.name} would stay empty: ONNX Runtime lists no attributes. Name each one.")
        if parameter.kind is _Parameter.KEYWORD_ONLY and isinstance(parameter.annotation, str):
            # One at a time, since an array's annotation may name a module that only type checkers import.
            holder = types.SimpleNamespace(__annotations__={"kind": parameter.annotation})
            with contextlib.suppress(NameError):
                parameter = parameter.replace(annotation=typing.get_type_hints(holder, scope)["kind"])
        parameters.append(parameter)
    return parameters


def _keywords(parameters: Sequence[inspect.Parameter]) -> list[str]:
    return [parameter.name for parameter in parameters if parameter.kind is _Parameter.KEYWORD_ONLY]


def _kind(parameter: inspect.Parameter) -> Any:
    """A scalar type, a one-element tuple of one for a list, or None if any value will do."""
    annotation = parameter.annotation
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        choices = set(typing.get_args(annotation)) - {types.NoneType}
        annotation = choices.pop() if len(choices) == 1 else None
    if typing.get_origin(annotation) in (list, tuple, collections.abc.Sequence):
        elements = set(typing.get_args(annotation)) - {...}
        return tuple(elements) if elements in ({int}, {float}) else None
    return annotation if annotation in _SCALARS else None


def _checked(name: str, value: Any, kind: Any) -> Any:
    label = f"the attribute {name!r}"
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple) and (kind is None or isinstance(kind, tuple)):
        whole = all(isinstance(entry, int | np.integer) for entry in value)
        return tuple(_checked(name, entry, kind[0] if kind else int if whole else float) for entry in value)
    if isinstance(kind, tuple):
        raise InvalidInput(f"{label} is {value!r:.80}. Give a list of {kind[0].__name__}.")
    kind = kind or next((scalar for scalar in _SCALARS if isinstance(value, scalar)), None)
    if kind is None:
        raise InvalidInput(f"{label} is {value!r:.80}. Give a number, a string or a list of numbers.")
    return checked_attribute(label, value, kind)
