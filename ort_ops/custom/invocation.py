"""One call of a user's body, and the rules that it must keep."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ort_ops.custom.signature import OperatorFailed, Spec, checked_shape, failure
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput

Allocate = Callable[[int, DType, tuple[int, ...]], Any]  # From an output's position, dtype and shape, to its array.


class LateOutput:
    """An output whose size depends on the data. The body calls it once with the shape, and fills the result."""

    def __init__(self, position: int, declared: Spec, allocate: Allocate) -> None:
        self.position, self._declared = position, declared
        self._allocate: Allocate | None = allocate
        self._array: Any = None

    def __call__(self, shape: Sequence[int]) -> Any:
        if self._allocate is None or self._array is not None:
            raise InvalidInput(f"output {self.position} can be allocated once, and only during its call.")
        sizes: Any = checked_shape(shape if isinstance(shape, Sequence) else [shape])
        declared = self._declared.shape
        agreed = tuple(size if fixed is None else fixed for fixed, size in zip(declared, sizes, strict=False))
        if None in sizes or len(sizes) != len(declared) or sizes != agreed:
            raise InvalidInput(f"output {self.position} was given shape {sizes}, but outputs= says {declared}.")
        self._array = self._allocate(self.position, self._declared.dtype, sizes)
        return self._array

    def __setitem__(self, index: Any, value: Any) -> None:
        raise InvalidInput(f"output {self.position} has no size yet. Allocate it first, as in out(shape)[...] = value.")

    def close(self) -> Any:
        """Gives up the array, which is None if the body did not ask for it."""
        array, self._array, self._allocate = self._array, None, None
        return array


def invoke(
    body: Callable[..., Any],
    inputs: Sequence[Any],
    specs: Sequence[Spec | None],
    keywords: Mapping[str, Any],
    allocate: Allocate,
) -> list[Any]:
    """Runs the body, and returns its outputs. Where a spec is None, so is the output."""
    outputs: list[Any] = []
    late = []
    for position, spec in enumerate(specs):
        if spec is None:
            outputs.append(None)
        elif None in spec.shape:
            late.append(LateOutput(position, spec, allocate))
            outputs.append(late[-1])
        else:
            outputs.append(allocate(position, spec.dtype, spec.shape))
    try:
        returned = body(*inputs, *outputs, **keywords)
    except Exception as error:
        raise failure(error, body, "the body") from error
    finally:
        for each in late:
            outputs[each.position] = each.close()
    for each in late:
        if outputs[each.position] is None:
            raise OperatorFailed(f"the body did not allocate output {each.position}. Call it with its shape.")
    if returned is not None:
        for value in returned if isinstance(returned, tuple | list) else [returned]:
            if hasattr(value, "shape") and not any(value is output for output in outputs):
                raise OperatorFailed("the body returned an array. Write into the output instead: out[...] = result.")
    return outputs
