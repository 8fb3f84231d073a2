"""Tells a real difference from a model's sensitivity, by how far the original moves when only its rounding changes.

A probe is the original with each inexact result multiplied by a random factor within a few last bits of 1, and with
another choice wherever ONNX leaves a result open. Probes come in pairs, of which one divides by the factors, so a value
on the edge of a Floor, a comparison or an ArgMax falls on both sides.

The lists of operators here are not taken from the table, since the check must not share a mistake with the rewrite.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_ops import shapes
from ort_ops.cli import comparison, seeding
from ort_ops.graph import editing
from ort_ops.storage import files, protos

T = ir.DataType

_PAIRS = 4
_MARGIN = 8  # A difference is real beyond this many times the probes' own.
_STRAY_SHARE = 0.1  # Of many values that move, a few stay still in every probe by chance.
_SOFTPLUS_IS_LINEAR = 40
# Some float64 kernels have constants of float32's precision.
_NUDGES = {T.FLOAT16: 2.0**-10, T.FLOAT: 2.0**-19, T.DOUBLE: 2.0**-22}


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _named(
    """Abs Cast CastLike Ceil Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten
    Floor Gather GatherElements GatherND GlobalMaxPool Identity If Loop Max MaxPool Min Neg OneHot Pad Range ReduceMax
    ReduceMin Relu Reshape Round Scan SequenceAt Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu
    Unsqueeze Where"""
)
_ROUNDED_ONCE = _named("Add Div Mul Reciprocal Sqrt Sub")
# Approximations whose error does not shrink with their result.
_ABSOLUTE = _named("BiasGelu Celu Cos Elu Erf FastGelu Gelu HardSigmoid HardSwish Mish QuickGelu Selu Sigmoid Sin Tanh")
_OPEN_ON_NAN = _named("ArgMax ArgMin FastGelu ReduceMax ReduceMin Sign")


class Prober:
    def __init__(self, original: onnx.ModelProto, source: Path) -> None:
        model = files.to_ir(original, source)
        InlinePass()(model)
        facts = shapes.infer(model)
        values = [
            value
            for node in editing.all_nodes(model.graph)
            for value in (*node.inputs, *node.outputs)
            if value is not None
        ]
        self._dtypes = {value.name: facts.dtype(value) for value in values if value.name}
        self._ranks = {value.name: facts.rank(value) for value in values}
        self._original, self._model = original, files.to_proto(model)
        graph = self._model.graph
        # Shape arithmetic is often done in floats, and a nudge there would change sizes.
        self._from_sizes = {tensor.name for tensor in graph.initializer} | {""}
        for node in protos.with_inner_nodes(graph.node):
            is_determined = not seeding.is_random(node) and not any(each.HasField("g") for each in node.attribute)
            if node.op_type in ("Shape", "Size") or (is_determined and self._from_sizes.issuperset(node.input)):
                self._from_sizes.update(node.output)

    def doubts(self, same_draws: bool) -> dict[str, str]:
        """The outputs that cannot be judged, each with the reason."""
        doubted: dict[str, str] = {}
        for top in self._model.graph.node:
            for node in protos.with_inner_nodes([top]):
                inherited = (doubted[name] for name in node.input if name in doubted)
                if reason := self._doubt(node, same_draws) or next(inherited, None):
                    doubted |= dict.fromkeys(filter(None, top.output), reason)
        return {output.name: doubted[output.name] for output in self._model.graph.output if output.name in doubted}

    def variants(self) -> Iterator[Callable[[], onnx.ModelProto]]:
        """Models to run with the optimiser off: the original, since the optimiser changes results too, then probes."""
        yield lambda: self._original
        for pair, sign in itertools.product(range(_PAIRS), (1, -1)):
            yield functools.partial(self._probe, pair, sign)

    def _doubt(self, node: onnx.NodeProto, same_draws: bool) -> str | None:
        dtype = self._dtypes.get(node.input[0]) if node.input else None
        if seeding.is_random(node) and not same_draws:
            return "the model has random operators"
        if node.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            return "the model quantises as it runs, which magnifies the last bit"
        if node.op_type == "OneHot" and dtype is not None and dtype.is_floating_point():
            return "stock ONNX Runtime does not truncate OneHot's fractional indices"
        if node.op_type == "NonZero" and self._ranks.get(node.input[0]) == 0:
            return "stock ONNX Runtime gives NonZero of a scalar the wrong shape"
        return None

    def _probe(self, pair: int, sign: int) -> onnx.ModelProto:
        probe = copy.deepcopy(self._model)
        writer = _Writer(pair, sign)
        graphs = list(protos.graphs(probe))
        for graph in reversed(graphs):  # Inner ones first: replacing a graph's nodes copies their subgraphs.
            writer.nodes = []
            for node in graph.node:
                self._write(node, writer)
            graph.ClearField("node")
            graph.node.extend(writer.nodes)
        return probe

    def _write(self, node: onnx.NodeProto, writer: "_Writer") -> None:
        kind, operand = node.op_type, self._dtypes.get(node.input[0]) if node.input else None
        is_sized = self._from_sizes.issuperset(node.output)
        inexact = kind not in _EXACT and not (is_sized and kind in _ROUNDED_ONCE)
        if operand in _NUDGES:
            if kind in _OPEN_ON_NAN:
                node.input[0] = writer.without_nan(node.input[0], operand)
            if inexact and not is_sized and kind not in _ROUNDED_ONCE:
                # The error of a sum follows its terms, however small the sum is. PRelu is open at 0.
                node.input[0] = writer.nudged(node.input[0], operand, absolute=kind == "PRelu")
        writer.nodes.append(node)
        for position, name in enumerate(node.output):
            dtype, is_cast = self._dtypes.get(name), kind in ("Cast", "CastLike")
            saturates = is_cast and operand in _NUDGES and dtype is not None and dtype.is_integer()
            if dtype is None or not ((inexact and dtype in _NUDGES) or (is_cast and dtype == T.FLOAT16) or saturates):
                continue
            value = node.output[position] = writer.name()
            if kind == "Softplus":  # Where stock has no kernel, it goes through an Exp that overflows.
                large = writer.op("Greater", node.input[0], writer.constant(_SOFTPLUS_IS_LINEAR, dtype))
                value = writer.op("Where", large, node.input[0], value)
            if inexact:
                value = writer.nudged(value, dtype, absolute=kind in _ABSOLUTE)
            if dtype == T.FLOAT16:
                # On the CPU, float16 is only rounded between two nodes that have kernels for it.
                writer.op("Identity", writer.op("Identity", value))
            if saturates:
                writer.saturated(node.input[0], dtype)
            writer.nodes[-1].output[0] = name


class _Writer:
    """Writes the nodes that a probe adds."""

    def __init__(self, pair: int, sign: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._sign, self._numbers, self._seeds = sign, itertools.count(), np.random.default_rng(pair)

    def name(self) -> str:
        return f"ort_ops.probe.{next(self._numbers)}"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(kind, inputs, [self.name()], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: float, dtype: ir.DataType) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype.numpy())))

    def nudged(self, x: str, dtype: ir.DataType, absolute: bool = False) -> str:
        def draw(centre: float, reach: float) -> str:
            seed = float(self._seeds.integers(2**24))
            noise = self.op("RandomUniformLike", x, dtype=T.DOUBLE, low=centre - reach, high=centre + reach, seed=seed)
            return self.op("Cast", noise, to=dtype)

        result = self.op("Mul" if self._sign > 0 else "Div", x, draw(1, _NUDGES[dtype]))
        if absolute:
            result = self.op("Add" if self._sign > 0 else "Sub", result, draw(0, _NUDGES[T.FLOAT] / 4))
        return result

    def without_nan(self, x: str, dtype: ir.DataType) -> str:
        return self.op("Where", self.op("IsNaN", x), self.constant(self._sign * np.inf, dtype), x)

    def saturated(self, x: str, dtype: ir.DataType) -> str:
        """Our Cast to an integer, where ONNX leaves NaN and values out of range open."""
        limits, wide = np.iinfo(dtype.numpy()), self.op("Cast", x, to=T.DOUBLE)
        result = self.op("Cast", wide, to=T.INT64)
        for test, limit in (("Greater", limits.max), ("Less", limits.min)):
            beyond = self.op(test, wide, self.constant(limit, T.DOUBLE))
            result = self.op("Where", beyond, self.constant((limit + 2**63) % 2**64 - 2**63, T.INT64), result)
        result = self.op("Where", self.op("IsNaN", wide), self.constant(0, T.INT64), result)
        return self.op("Cast", result, to=dtype)


@np.errstate(invalid="ignore", over="ignore")
def explain(expected: Any, got: Any, probed: Sequence[Any]) -> bool:
    """Whether the probes' values of one output lie about as far from `expected` as `got` does."""
    if not all(_alike(expected, each) for each in (got, *probed)):
        # No value can be set against its fellow. A size that depends on the data may well be on an edge.
        if isinstance(expected, np.ndarray) and expected.dtype.kind != "O":
            return getattr(got, "dtype", None) == expected.dtype and any(p.shape != expected.shape for p in probed)
        tolerance = comparison.Tolerance()
        return any(comparison.compare({"": expected}, {"": each}, tolerance)[0].difference for each in probed)

    def distance(other: np.ndarray) -> np.ndarray:
        a, b = expected.astype(np.float64).ravel(), other.astype(np.float64).ravel()
        same = (expected == other).ravel() | (np.isnan(a) & np.isnan(b))
        gap = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        return np.where(same, 0, np.where(gap == 0, 1, gap))  # Large integers may differ and be one float64.

    error, spread = distance(got), functools.reduce(np.maximum, map(distance, probed), np.zeros(expected.size))
    moved = np.any([comparison.wrong_values(expected, each) for each in probed], axis=0)
    # A NaN is at no distance that a probe could match, so it is enough that the value moves.
    stray = comparison.wrong_values(expected, got) & (error > _MARGIN * spread) & (np.isfinite(error) | ~moved)
    largest = spread.max(where=np.isfinite(spread), initial=0)
    beyond_all = stray & np.isfinite(error) & (error > _MARGIN * largest)
    return bool(stray.sum() <= _STRAY_SHARE * np.sum(moved) and not beyond_all.any())


def _alike(a: Any, b: Any) -> bool:
    both_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return both_arrays and (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype.kind != "O"
