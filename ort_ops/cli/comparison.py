"""Decides whether two models' outputs agree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_ops.cli.terminal import listed

# Room for another order of summation and for fused rounding: what a deep model makes of a last-bit change.
# Every other type, float8 too, must be equal.
DEFAULT_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 5e-2}
MASK_MAGNITUDE = 5e3  # Models mask scores with -1e4 or less.


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """Floats agree when |a - b| <= rtol * |a| + atol.

    `atol` defaults to `rtol` times the median magnitude of the output, zeros and mask values aside. A fixed one would
    pass any output of small numbers, and one scaled by the maximum any output that holds a -1e9.
    """

    rtol: float | None = None
    atol: float | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The comparison of one output."""

    name: str
    difference: str | None = None
    """How the two differ; None if they agree."""
    max_abs_error: float = 0.0
    """Among the elements that are finite in both."""
    vacuous: bool = False
    """The output holds no finite value, so its agreement says little."""


def compare(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: Tolerance) -> list[Outcome]:
    """One outcome for each output of either model, in the first model's order."""
    positions = {name: position for position, name in enumerate(second)}
    outcomes = []
    for position, (name, value) in enumerate(first.items()):
        if name not in second:
            outcomes.append(Outcome(name, f"the second model lacks it, and has {listed(list(second))}"))
        elif first.keys() == second.keys() and positions[name] != position:
            outcomes.append(Outcome(name, f"it is output {position} of one model and {positions[name]} of the other"))
        else:
            outcomes.append(_compare_values(name, value, second[name], tolerance))
    return outcomes + [Outcome(name, "the first model lacks it") for name in second if name not in first]


def wrong_values(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements of two arrays of one dtype and shape disagree under the default tolerance, flattened."""
    a, b = a.reshape(-1), b.reshape(-1)
    return _compare_floats(a, b, Tolerance())[0] if "float" in a.dtype.name else a != b


def _compare_values(name: str, a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    """Tensors, and the sequences, maps and absent optionals that ONNX Runtime also returns."""
    if type(a) is not type(b):
        return Outcome(name, f"it is a {type(a).__name__} against a {type(b).__name__}")
    if isinstance(a, dict):
        if a.keys() != b.keys():
            return Outcome(name, "the maps have different keys")
        a, b = np.array([a[key] for key in a], np.float32), np.array([b[key] for key in a], np.float32)
    if not isinstance(a, list):
        return _compare_arrays(name, np.asarray(a), np.asarray(b), tolerance)
    if len(a) != len(b):
        return Outcome(name, f"the sequence has {len(a)} items against {len(b)}")
    items = [_compare_values(name, x, y, tolerance) for x, y in zip(a, b, strict=True)]
    for position, item in enumerate(items):
        if item.difference:
            return dataclasses.replace(item, difference=f"in item {position}, {item.difference}")
    return Outcome(name, None, max((item.max_abs_error for item in items), default=0.0), all(i.vacuous for i in items))


def _compare_arrays(name: str, a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> Outcome:
    if a.dtype != b.dtype:
        return Outcome(name, f"its dtype is {a.dtype} against {b.dtype}")
    if a.shape != b.shape:
        return Outcome(name, f"its shape is {list(a.shape)} against {list(b.shape)}")
    if "float" in a.dtype.name:
        wrong, max_abs_error, vacuous = _compare_floats(a.reshape(-1), b.reshape(-1), tolerance)
    else:
        wrong, max_abs_error, vacuous = a.reshape(-1) != b.reshape(-1), 0.0, a.size == 0
        if a.dtype.kind in "biu" and wrong.any():
            max_abs_error = max(1.0, float(np.abs(a.astype(np.float64) - b.astype(np.float64)).max()))
    if not wrong.any():
        return Outcome(name, None, max_abs_error, vacuous)
    first = int(wrong.argmax())
    index = [int(i) for i in np.unravel_index(first, a.shape)]
    where = f"first at {index}: {a.item(first)!r} against {b.item(first)!r}"
    return Outcome(name, f"{np.count_nonzero(wrong)} of {a.size} values differ, {where}", max_abs_error)


@np.errstate(over="ignore", invalid="ignore")
def _compare_floats(a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> tuple[np.ndarray, float, bool]:
    rtol = DEFAULT_RTOL.get(a.dtype.name, 0.0) if tolerance.rtol is None else tolerance.rtol
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    magnitude = np.abs(a)
    atol = tolerance.atol
    if atol is None:
        ordinary = magnitude[(magnitude > 0) & (magnitude < MASK_MAGNITUDE)]
        atol = rtol * float(np.quantile(ordinary, 0.5, method="lower")) if ordinary.size else 0.0
    error = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b)) | (finite & (error <= rtol * magnitude + atol))
    return ~same, float(error.max(where=np.isfinite(error), initial=0.0)), not finite.any()
