"""`check_op`: tests a user's operator on one example."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.cuda import cupy_arrays, driver
from ort_ops.custom.definition import CustomOp
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput, OrtOpsError

_MARGIN_BYTES = 4096
# An element that two runs leave with both patterns was never written. As floats they are NaN, or huge, and tiny.
_PATTERNS = (0xFF, 0x01)
_TOLERANCES = {1: 0.13, 2: 1e-2, 4: 1e-4, 8: 1e-9}  # By a float's size in bytes: a few roundings.


class CheckFailed(OrtOpsError, AssertionError):
    """`check_op` found a fault."""


class _Guarded(NamedTuple):
    """An array between two margins, which show a write past its ends."""

    memory: Any
    array: Any

    @classmethod
    def make(cls, xp: Any, dtype: DType, shape: tuple[int, ...], pattern: int) -> "_Guarded":
        size_bytes = int(np.prod(shape)) * dtype.itemsize
        memory = xp.full(size_bytes + 2 * _MARGIN_BYTES, pattern, np.uint8)
        return cls(memory, memory[_MARGIN_BYTES:-_MARGIN_BYTES].view(dtype).reshape(shape))

    def read(self, pattern: int, what: str) -> np.ndarray:
        memory = self.memory if isinstance(self.memory, np.ndarray) else self.memory.get()
        if (memory[:_MARGIN_BYTES] != pattern).any() or (memory[-_MARGIN_BYTES:] != pattern).any():
            raise CheckFailed(f"the body wrote outside {what}, whose shape is {self.array.shape}.")
        return memory[_MARGIN_BYTES:-_MARGIN_BYTES].view(self.array.dtype).reshape(self.array.shape)


def check_op(
    op: CustomOp,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    *,
    expected: Sequence[Any] | None = None,
    devices: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> list[str]:
    """Runs `op` on a list of NumPy inputs, and returns the devices that it checked. A fault raises `AssertionError`.

    The faults are: a body that raises, an output that is not all written or is written past its declared shape, an
    input that is changed, two runs that differ, and outputs that differ between devices or from `expected`.

    Args:
        devices: Of "cpu" and "cuda". By default, the CPU, and CUDA if it is usable.
        tolerance: Relative and absolute, for floats. By default it suits each dtype.
    """
    if not isinstance(op, CustomOp) or not isinstance(inputs, list | tuple):
        raise InvalidInput("check_op takes a function that custom_op decorated, and a list of its inputs.")
    devices = _usable_devices() if devices is None else list(devices)
    if not devices or not set(devices) <= {"cpu", "cuda"}:
        raise InvalidInput(f"devices is {devices}. Give a list of 'cpu' and 'cuda'.")
    arrays = [None if each is None else np.asarray(each.get() if hasattr(each, "get") else each) for each in inputs]
    reference, source = None if expected is None else [np.asarray(each) for each in expected], "expected"
    for device in devices:
        xp = cupy_arrays.cupy() if device == "cuda" else np
        try:
            first, second = (_run(op, xp, arrays, dict(attributes or {}), pattern) for pattern in _PATTERNS)
            _check_written(first, second)
            _compare(first, second, "a second run, so the body reads memory that it did not write", tolerance)
            if reference is not None:
                _compare(first, reference, source, tolerance)
        except OrtOpsError as error:
            raise CheckFailed(f"{op.name} on {device}: {error}") from error.__cause__
        if reference is None:
            reference, source = first, f"its value on {device}"
    return devices


def _usable_devices() -> list[str]:
    if (reason := cupy_arrays.why_unusable()) and not driver.why_unusable():
        warnings.warn(f"check_op leaves out the GPU, because {reason}", RuntimeWarning, stacklevel=3)
    return ["cpu"] if reason else ["cpu", "cuda"]


def _run(op: CustomOp, xp: Any, inputs: list[Any], attributes: dict[str, Any], pattern: int) -> list[np.ndarray]:
    copies: dict[int, _Guarded] = {}
    for position, array in enumerate(inputs):
        if array is not None:
            home = np if position in op.signature.host_inputs else xp
            copies[position] = _Guarded.make(home, dtypes.resolve(array.dtype), array.shape, pattern)
            copies[position].memory[_MARGIN_BYTES:-_MARGIN_BYTES] = home.asarray(_bytes(array).ravel())
    outputs: dict[int, _Guarded] = {}

    def allocate(position: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        outputs[position] = _Guarded.make(xp, dtype, shape, pattern)
        return outputs[position].array

    op.run([copies[n].array if n in copies else None for n in range(len(inputs))], attributes, allocate)
    for position, copy in copies.items():
        if not np.array_equal(_bytes(copy.read(pattern, f"input {position}")), _bytes(inputs[position])):
            raise CheckFailed(f"the body changed input {position}, which other nodes may read. Work on a copy.")
    return [outputs[position].read(pattern, f"output {position}") for position in sorted(outputs)]


def _bytes(array: np.ndarray) -> np.ndarray:
    """One row for each element."""
    return np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)


def _check_written(first: list[np.ndarray], second: list[np.ndarray]) -> None:
    for position, (a, b) in enumerate(zip(first, second, strict=True)):
        if a.shape == b.shape:
            unwritten = ((_bytes(a) == _PATTERNS[0]) & (_bytes(b) == _PATTERNS[1])).all(axis=1).reshape(a.shape)
            if unwritten.any():
                raise CheckFailed(
                    f"the body left {unwritten.sum()} of the {a.size} elements of output {position} unwritten, first "
                    f"at {_first(unwritten)}. outputs= declares shape {a.shape}."
                )


def _compare(actual: list[np.ndarray], wanted: list[np.ndarray], source: str, tolerance: float | None) -> None:
    if len(actual) != len(wanted):
        raise CheckFailed(f"it has {len(actual)} outputs, but {len(wanted)} were expected. Give a list of arrays.")
    for position, (a, b) in enumerate(zip(actual, wanted, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            cause = f"it is {a.dtype} of shape {a.shape}, not {b.dtype} of shape {b.shape}"
            raise CheckFailed(f"output {position} differs from {source}: {cause}.")
        if a.dtype in dtypes.FLOATS:
            limit = _TOLERANCES[a.itemsize] if tolerance is None else tolerance
            wrong = ~np.isclose(a.astype(np.float64), b.astype(np.float64), limit, limit, equal_nan=True)
        else:
            wrong = a != b
        if wrong.any():
            at = _first(wrong)
            cause = f"{wrong.sum()} of {a.size} elements, first {a[at]} against {b[at]} at {at}"
            raise CheckFailed(f"output {position} differs from {source}: {cause}.")


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(mask)[0].tolist())
