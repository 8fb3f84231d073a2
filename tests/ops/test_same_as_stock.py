"""Every step runs what the stock CPU kernel runs, and gives its result."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from ort_ops import shapes
from ort_ops.ops.fused import HOST_SLOTS, Fused
from ort_ops.ops.table import OPERATORS
from ort_ops.passes.fusion import regions, units
from ort_ops.passes.fusion.groups import Group
from ort_ops.runtime.execute import run_numpy
from tests.support import models
from tests.support.fusing import fused
from tests.support.kernels import Region, on_kernels, run_kernels, sources
from tests.support.releases import OLD_ORT
from tests.support.single_nodes import MAKERS, Draw

REFUSALS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph, ort_errors.NotImplemented)
REFUSALS += (ort_errors.RuntimeException,)
# How many nodes are compared: more for the operators with many corners.
CASES = dict.fromkeys(["ArgMax", "Concat", "GatherND", "Mod", "Pad", "Pow", "Reshape", "Slice"], 100)
CASES |= dict.fromkeys(["AveragePool", "GridSample", "MaxPool", "Resize"], 60)
# Where stock's kernels disagree among themselves, or with ONNX, on the sign of a zero.
UNSIGNED_ZERO = {"Elu", "Selu", "LeakyRelu", "PRelu", "Min", "Max", "Where", "LayerNormalization", "GridSample"}


def as_region(model, feeds):
    """The Fused operator for the model's one node, followed by its inputs. None if it does not fuse."""
    model = ir.from_proto(model)
    unit = units.translate(model.graph[0], shapes.infer(model), model.opset_imports[""], allow_contrib=True)
    if unit is None:
        return None
    group = Group(list(unit.outputs), 1, units={unit: None})
    given = {name: value.const_value.numpy() for name, value in model.graph.initializers.items()} | feeds
    sizes, tensors = ([given[value.name] for value in values] for values in group.inputs())
    return Fused(regions.program(group).encode()), *sizes, *[None] * (HOST_SLOTS - len(sizes)), *tensors


def is_listed_difference(op_type, x):
    """Whether docs/limits.md says that stock's result for this first input is not copied."""
    if op_type in ("ReduceMax", "ReduceMin") or (op_type, x.dtype) == ("Sign", np.float16):
        return np.isnan(x).any()
    if op_type in ("ReduceSum", "ReduceMean", "ReduceProd") and x.dtype == np.int64:
        return (np.abs(x.astype(np.float64)) > 2**50).any()
    if op_type == "LogSoftmax":
        return x.dtype == np.float64 and not np.isfinite(x).all()
    return op_type == "Softplus" and x.dtype != np.float32 and (x > 80).any()


def assert_close(got, wanted, coarse=False, signed_zero=True):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    # Stock kernels approximate some functions, on the CPU to about 1e-5.
    tolerance = 4e-3 if coarse or got.dtype == np.float16 else 2e-5
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted)
        return
    np.testing.assert_allclose(got, wanted, tolerance, tolerance)
    zeros = (got == 0) & (wanted == 0) & signed_zero
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(wanted[zeros]))


def test_every_operator_that_fuses_has_random_nodes():
    ours = {"WhereIndex", "Interpolate"}
    not_on_cpu = {"SwiGLU", "BiasAdd", "BiasSoftmax", "BiasSplitGelu"}
    assert {name for name, entry in OPERATORS.items() if entry.kind} == {*MAKERS, *ours, *not_on_cpu}


@pytest.mark.skipif(OLD_ORT, reason="older kernels have more faults")
@pytest.mark.parametrize("op_type", MAKERS)
def test_a_step_agrees_with_stock(op_type):
    compared, wanted_count = 0, CASES.get(op_type, 20)
    for seed in range(20 * wanted_count):
        draw = Draw(op_type, seed)
        model, feeds = draw.model()
        try:
            expected = models.plain_session(model, optimise=False).run(None, feeds)
        except REFUSALS:
            continue
        if (region := as_region(model, feeds)) is None or is_listed_difference(op_type, feeds.get("x0", np.empty(0))):
            continue
        op, *inputs = region
        try:
            for got, wanted in zip(run_numpy(op, inputs), expected, strict=True):
                assert got.shape == wanted.shape
                if op_type == "PRelu":  # Zero times a slope that is not finite is NaN, as on CUDA.
                    got = np.where(feeds["x0"] == 0, wanted, got)
                coarse = any(array.dtype == np.float16 for array in feeds.values())
                assert_close(got[draw.defined], wanted[draw.defined], coarse, op_type not in UNSIGNED_ZERO)
            if any(0 in array.shape for array in (*expected, *feeds.values())):
                sources(op, *inputs)  # The GPU's planning must not refuse it either.
        except Exception as error:
            error.add_note(f"Seed {seed}: {draw}")
            raise
        if (compared := compared + 1) == wanted_count:
            return
    pytest.fail(f"Only {compared} nodes both ran in stock and fused.")


def corners():
    """A region of the corners in which steps have refused, or differed, and what stock gives for each."""
    r, empty, x = Region(), np.zeros((0, 2), np.float32), np.array([1, 2], np.float32)
    dividends, divisors = np.array([4, -4, 0, -0.0, 5], np.float32), np.array([-2, 2, -3, 3, -np.inf], np.float32)
    cases = [
        (r.Pow(np.array([-1, -1], np.float32), np.array([2**24 + 1, 2**24])), [-1, 1]),
        (r.Mod(dividends, divisors), [-0.0, 0.0, -0.0, 0.0, -np.inf]),
        (r.Expand(x, [[2, 1]]), [[1, 2], [1, 2]]),
        (r.Pad(x, [-5, 5], np.float32(9)), [9, 9]),
        (r.Pad(empty, [0, 4, 0, 4], mode="reflect"), np.zeros((0, 10))),
        (r.Reshape(empty, [-1, 0], allowzero=1), np.zeros((2, 0))),
        (r.GatherND(empty, np.zeros((0, 2), np.int64)), []),
        (r.GatherND(x, np.zeros((2, 0), np.int64)), [[1, 2], [1, 2]]),
        (r.Concat(np.zeros((0, 0), np.float32), r.Unsqueeze(x, [0]), axis=1), [[1, 2]]),
        (r.Concat(empty, r.Unsqueeze(x, [0]), axis=1), [[1, 2, 0, 0]]),
        (r.DepthToSpace(np.zeros((0, 4, 0, 3), np.float32), blocksize=2), np.zeros((0, 1, 0, 6))),
        (r.SpaceToDepth(np.zeros((1, 0, 0, 4), np.float32), blocksize=2), np.zeros((1, 0, 0, 2))),
        (r.Resize(np.zeros((0, 0, 3), np.float32), factors=(1, 2, 2)), np.zeros((0, 0, 6))),
    ]
    return r.build(*(value for value, _ in cases)), [np.array(wanted, np.float32) for _, wanted in cases]


@on_kernels
def test_the_kernels_have_the_corners_too(machine):
    (op, *inputs), expected = corners()
    models.assert_same(run_numpy(op, inputs), expected)
    models.assert_same(run_kernels(machine, op, inputs), expected)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("m = Mul(x, x)  y = Div(m, x)", 300, 300),
        ("m = Mul(x, x)  t = Transpose(m)  y = Div(t, x)", 300, 300),
        ("m = Mul(x, x)  w = Cast<to=1>(m)  y = Sqrt(w)", 300, 300),
        ("w = Cast<to=1>(x)  m = Mul(w, w)  h = Cast<to=10>(m)  y = Sqrt(h)", 300, 300),
        ("m = Mul(x, x)  y = Neg(m)", 300, -np.inf),
        ("m = Mul(x, x)  y = Clip(m)", 300, 65504),
        ("m = Mul(x, x)  y = IsInf(m)", 300, True),
        ("w = Cast<to=1>(x)  m = Mul(w, w)  h = Cast<to=10>(m)  b = Cast<to=1>(h)  y = Neg(b)", 47, -2208),
    ],
)
def test_float16_on_the_cpu_overflows_and_rounds_where_stock_does(body, x, expected):
    model, feeds = models.parse(f"g (float16[n,m] x) => (y) {{ {body} }}", 20), {"x": np.full((1, 1), x, np.float16)}
    rewritten, (_,) = fused(model)
    (ours,) = models.Library("cpu").run(rewritten, feeds)
    assert ours.item() == expected
    models.assert_same([ours], models.plain_session(model, optimise=False).run(None, feeds))


def test_the_table_loads_without_onnx():
    code = "import sys, ort_ops.ops; sys.exit(any(name in sys.modules for name in ('onnx', 'onnx_ir')))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
