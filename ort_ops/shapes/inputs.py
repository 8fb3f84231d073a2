"""The facts of a model's inputs: a symbol for each dynamic axis, with a guess at its size."""

from __future__ import annotations

import onnx_ir as ir

from ort_ops.symbolic.dims import Dim, Dims, guess
from ort_ops.symbolic.facts import Fact, Facts, tensor_dtype
from ort_ops.symbolic.site import TYPICAL_SIZE

UNKNOWN_WEIGHT = "ort_ops.unknown_weight"
"""In the `meta` of an input that stands for an initializer, whose value a session's options may replace."""

TYPICAL_BATCH = 8
# The guess for a signal that strided convolutions would otherwise shrink to almost nothing: five seconds of speech.
_TYPICAL_SAMPLES = 80_000
_FEWEST_FRAMES = 8


def describe(graph: ir.Graph, facts: Facts) -> dict[str, int]:
    """Enters them in `facts`, and returns the typical sizes by the names that the model gives them."""
    # A name that some input gives to a later axis is no batch size.
    inner = (dim for value in graph.inputs for dim in tuple(value.shape or ())[1:])
    by_name = {dim.value: TYPICAL_SIZE for dim in inner if not isinstance(dim, int) and dim.value}
    for value in graph.inputs:
        example = facts.example_shapes.get(value.name or "", ())
        for dim, size in zip(value.shape or (), example, strict=False):
            if not isinstance(dim, int) and dim.value:
                by_name[dim.value] = size
    for value in graph.inputs:
        dims = _dims(value, facts, by_name)
        is_proven = bool(dims) or facts.believes_scalars
        facts[value] = Fact(tensor_dtype(value), dims if is_proven else None, fed=True, guessed_dims=dims)
        if value.meta.get(UNKNOWN_WEIGHT):
            facts[value] = Fact(tensor_dtype(value), dims, fixed=True)
    _keep_unique_names(graph, facts)
    return by_name


def longer_signals(model: ir.Model, facts: Facts) -> dict[str, tuple[int, ...]]:
    """Better guesses for the inputs that hold waveforms, if the usual one is plainly too short."""
    outputs = (facts[node.outputs[0]].dims for node in model.graph if node.op_type.endswith("Conv") and node.outputs)
    lengths = (dims[-1] for dims in outputs if dims and len(dims) == 3 and not isinstance(dims[-1], int))
    if min(map(guess, lengths), default=_FEWEST_FRAMES) >= _FEWEST_FRAMES:
        return {}
    signals = {}
    for value in model.graph.inputs:
        fact = facts[value]
        is_real = fact.dtype is not None and fact.dtype.is_floating_point()
        if is_real and fact.dims and not isinstance(fact.dims[-1], int) and value.name not in facts.example_shapes:
            signals[str(value.name)] = (*(fact.guess or ())[:-1], _TYPICAL_SAMPLES)
    return signals


def _keep_unique_names(graph: ir.Graph, facts: Facts) -> None:
    """Some of ORT's fusions compare the names of sizes, so those that state no doubtful equality are kept."""
    axes: dict[str, list[Dim]] = {}
    for value in graph.inputs:
        for declared, dim in zip(value.shape or (), facts[value].dims or (), strict=False):
            if not isinstance(declared, int) and declared.value:
                axes.setdefault(declared.value, []).append(dim)
    facts.given_names = {dims[0]: name for name, dims in axes.items() if len(dims) == 1}


def _dims(value: ir.Value, facts: Facts, by_name: dict[str, int]) -> Dims | None:
    if value.shape is None or tensor_dtype(value) is None:
        return None
    example = facts.example_shapes.get(value.name or "", ())
    dims: list[Dim] = []
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, int) and dim >= 0:
            dims.append(dim)
            continue
        name = None if isinstance(dim, int) else dim.value
        typical = TYPICAL_BATCH if axis == 0 and len(value.shape) > 1 else TYPICAL_SIZE
        typical = example[axis] if len(example) == len(value.shape) else by_name.get(name or "", typical)
        if name:
            by_name.setdefault(name, typical)
        dims.append(facts.symbols.fresh(typical))
    return tuple(dims)
