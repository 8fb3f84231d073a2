"""Learns what `outputs=` gives before any data exists, by calling it on stand-ins."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.custom.signature import Signature, Spec
from ort_ops.dtypes import DType

_RANKS = range(1, 6)
_SIZE = 840  # Divides by anything up to 8.


class Unknown:
    """Absorbs arithmetic and refuses to steer a branch, so what is computed around it holds for any value."""

    __hash__ = None  # type: ignore[assignment]  # No table may be looked up by it.
    __iter__ = None
    __array_ufunc__ = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def _refuse(self, *arguments: Any) -> Any:
        raise TypeError("this value is not known yet")

    def _absorb(self, *arguments: Any) -> Any:
        return Unknown()

    __bool__ = __str__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _absorb
    __mod__ = __rmod__ = __neg__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _absorb


def output_types(signature: Signature) -> dict[DType, tuple[DType, ...]]:
    """The outputs' dtypes by the first input's. Empty if they depend on anything else, or that cannot be told."""
    if signature.input_names and not signature.required:
        return {}
    table = {}
    for dtype in dtypes.ONNX_CODE:
        answers = [set(_answers(signature, dtype, rest, attributes)) for rest, attributes in _variants(signature)]
        distinct = set().union(*answers)
        if len(distinct) > 1 or (distinct and not all(answers)):
            return {}
        if distinct:
            table[dtype] = distinct.pop()
    if len({len(answer) for answer in table.values()}) != 1:
        return {}
    # A dtype that did not trace may yet work, so ORT must find a kernel for it, and the same rule is the best guess.
    rules = [None if column == tuple(table) else column[0] for column in zip(*table.values(), strict=True)]
    guessed = {dtype: tuple(dtype if rule is None else rule for rule in rules) for dtype in dtypes.ONNX_CODE}
    return guessed | table


def _variants(signature: Signature) -> list[tuple[list[bool], dict[str, Any]]]:
    """Which later inputs are present, and the attributes. `is None` is the one test that an `Unknown` lets pass."""
    unknown = {name: Unknown() for name in signature.kinds}
    attributes: list[dict[str, Any]] = [unknown]
    attributes += [{**unknown, name: None} for name, value in signature.defaults.items() if value is None]
    later = range(1, len(signature.input_names))
    inputs = [
        [True for _ in later],
        *([n != absent for n in later] for absent in later[max(signature.required - 1, 0) :]),
    ]
    inputs += [[*inputs[0], True]] * signature.variadic
    return list(itertools.product(inputs, attributes))


def _answers(
    signature: Signature, dtype: DType, later: Sequence[bool], attributes: Mapping[str, Any]
) -> Iterator[tuple[Any, ...]]:
    for rank in _RANKS:
        shape = (_SIZE,) * rank
        inputs: list[Any] = [Spec(shape, dtype), *(Spec(shape, Unknown()) if given else None for given in later)]
        for position in signature.host_inputs:
            inputs[position] = inputs[position] and Unknown()
        try:
            answer = tuple(dtypes.resolve(kind) for _, kind in signature.declared(inputs, attributes))
        except Exception:  # It needs a value that is not known, or refuses this input.
            continue
        yield answer


def static_outputs(
    signature: Signature, inputs: Sequence[Spec | np.ndarray | None], attributes: Mapping[str, Any]
) -> list[tuple[tuple[int | str | None, ...] | None, DType]]:
    """Each output's shape and dtype, for inputs whose sizes may be names or None, and whose shape may be None.

    A host input is an array if its value is known. What is said of a shape holds in every run. Raises what
    `Signature.outputs` does if the operator refuses such inputs.
    """
    inputs = signature.padded(inputs)
    specs = [each for each in inputs if isinstance(each, Spec)]
    ranked = all(spec.shape is not None for spec in specs)
    hidden = {position for position in signature.host_inputs if isinstance(inputs[position], Spec)}
    refusal: Exception | None = None
    for rank, size in itertools.product([0] if ranked else _RANKS, (_SIZE, 1, 4)):
        examples = [_example(each, rank, size, position in hidden) for position, each in enumerate(inputs)]
        try:
            outputs = signature.outputs(examples, attributes)
            break
        except Exception as error:
            refusal = refusal or error
    else:
        assert refusal is not None
        raise refusal
    if not ranked:
        return [(None, output.dtype) for output in outputs]
    if not hidden and all(isinstance(size, int) for spec in specs for size in spec.shape):
        return [(output.shape, output.dtype) for output in outputs]
    try:
        stand_ins = [Unknown() if position in hidden else _symbolic(each) for position, each in enumerate(inputs)]
        shapes: list[Any] = [tuple(map(_size, shape)) for shape, _ in signature.declared(stand_ins, attributes)]
    except Exception:  # It branches on a size, or on a host input's value.
        fixed_ranks = not hidden and _keeps_ranks(signature, inputs, attributes, outputs)
        shapes = [(None,) * output.ndim if fixed_ranks else None for output in outputs]
    return [(shape, output.dtype) for shape, output in zip(shapes, outputs, strict=True)]


def _keeps_ranks(
    signature: Signature, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: Sequence[Spec]
) -> bool:
    """Whether the ranks stay as in `outputs` for the sizes that a squeeze or a special case would look for."""
    for size in (0, 1):
        try:
            others = signature.outputs([_example(each, 0, size, False) for each in inputs], attributes)
        except Exception:  # It refuses that size.
            continue
        if [other.ndim for other in others] != [output.ndim for output in outputs]:
            return False
    return True


def is_exact(signature: Signature, inputs: Sequence[Spec | np.ndarray | None]) -> bool:
    """Whether `static_outputs` has no need to guess, so that a refusal is certain."""
    return all(
        position not in signature.host_inputs and each.shape is not None and all(type(n) is int for n in each.shape)
        for position, each in enumerate(inputs)
        if isinstance(each, Spec)
    )


def _example(given: Spec | np.ndarray | None, rank: int, size: int, on_host: bool) -> Spec | np.ndarray | None:
    if not isinstance(given, Spec):
        return given
    sizes = (None,) * rank if given.shape is None else given.shape
    shape = tuple(each if isinstance(each, int) else 1 if on_host else size for each in sizes)
    return np.broadcast_to(np.ones((), given.dtype), shape) if on_host else Spec(shape, given.dtype)


def _symbolic(given: Spec | np.ndarray | None) -> Spec | np.ndarray | None:
    if not isinstance(given, Spec):
        return given
    return Spec(tuple(size if isinstance(size, int) else Unknown(size) for size in given.shape), given.dtype)


def _size(size: Any) -> int | str | None:
    return size.name if isinstance(size, Unknown) else None if size is None else int(size)
