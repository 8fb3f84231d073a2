"""Conversions and scalar functions give the NumPy twin's results."""

import math

import numpy as np
import pytest

from ort_ops import dtypes
from ort_ops.ops import Cast
from ort_ops.ops.table import OPERATORS, Kind
from ort_ops.runtime.execute import run_numpy
from tests.support.kernels import Region, assert_matches_twin, on_kernels, random_bits, run_kernels

TYPES = list(dtypes.ONNX_CODE)


def hard_values(dtype):
    """Every value of a narrow type. For a wide one: every float16 and its neighbours, ties, and integer limits."""
    if dtype == dtypes.BOOL:
        return np.array([False, True] * 20)
    if dtype.itemsize <= 2:
        return np.arange(0, 1 << 8 * dtype.itemsize, 1).astype(dtypes.bits_of(dtype)).view(dtype)
    with np.errstate(all="ignore"):
        powers = np.concatenate([2.0 ** np.arange(-160, 130), np.arange(0, 1 << 16, 16, np.uint16).view(np.float16)])
        seeds = np.concatenate([powers, -powers, powers * (1 + 2.0**-11), powers * (1 + 2.0**-8)]).astype(dtype)
    bits = seeds.view(dtypes.bits_of(dtype))
    return np.concatenate([seeds, (bits + 1).view(dtype), (bits - 1).view(dtype), random_bits((2000,), dtype)])


@on_kernels
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast_gives_the_same_bits(machine, source):
    region, x = Region(), hard_values(source)
    casts = [region.Cast(x, to=dtypes.ONNX_CODE[to]) for to in TYPES]
    casts += [region.Cast(x, to=dtypes.ONNX_CODE[to], saturate=0) for to in TYPES if to in dtypes.FLOAT8S]
    assert_matches_twin(machine, *region.build(*casts))


@on_kernels
@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_nan_casts_to_the_integer_zero(machine, source):
    """After Abs the compiler knows more about a value, and so has more to simplify."""
    r, x = Region(), np.array([np.nan, -np.nan] * 35, source)
    integers = [dtypes.ONNX_CODE[to] for to in TYPES if to in dtypes.INTEGERS]
    op, *inputs = r.build(*(r.Cast(each, to=to) for each in (x, r.Abs(x)) for to in integers))
    assert [each.tolist() for each in run_kernels(machine, op, inputs)] == [[0] * 70] * 16


@on_kernels
@pytest.mark.parametrize("skew", [0, 1])
def test_cast_of_any_length(machine, skew):
    for length in (0, 1, 3, 4, 4095, 4096, 9001):
        assert_matches_twin(machine, Cast(10), random_bits((length,), "float32"), skew=skew)


UNARY = "Neg Abs Sign Relu Floor Ceil Round Sqrt Exp Log Sin Cos Tan Tanh Erf Reciprocal IsNaN IsInf Sigmoid Softplus"
UNARY = f"{UNARY} Softsign Mish LeakyRelu Elu Selu HardSigmoid HardSwish Gelu QuickGelu Swish FastGelu Clip".split()
UNARY.append("ThresholdedRelu")
BINARY = "Add Sub Mul Div Mod Equal Less LessOrEqual Greater GreaterOrEqual Min Max Sum Pow PRelu BiasGelu SwiGLU"
BINARY = f"{BINARY} And Or Xor BitwiseAnd BitwiseOr BitwiseXor".split()
LOGICAL = ["Not", "BitwiseNot"]


def test_the_lists_above_hold_every_pointwise_step():
    pointwise = {name for name, entry in OPERATORS.items() if entry.kind is Kind.POINTWISE}
    assert pointwise == {*UNARY, *BINARY, *LOGICAL, "BatchNormalization", "BiasAdd", "Cast", "Expand", "Where"}


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint16", "int64", "bool"])
def test_pointwise_steps(machine, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        values = np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.5, 0.01, 7, -20, 1000, np.inf, -np.inf, np.nan], dtype)
    else:
        values = np.concatenate([np.array([1, -1, 2, 7, -7]).astype(dtype), random_bits((9,), dtype) | dtype.type(1)])
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    region = Region()
    names = [name for name in UNARY + LOGICAL + BINARY if dtype in OPERATORS[name].meaning.takes]
    op, *inputs = region.build(*(getattr(region, name)(*([a, b] if name in BINARY else [a])) for name in names))
    # The two maths libraries may differ in the last places, and cancellation magnifies that near zero.
    tolerance = 8 * np.finfo(dtype).eps if dtype.kind == "f" else 0
    for name, got, wanted in zip(names, run_kernels(machine, op, inputs), run_numpy(op, inputs), strict=True):
        if name == "Sign":  # Of a NaN it is 0 on CUDA, as with the stock kernel there.
            wanted = np.nan_to_num(wanted)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name, strict=True)


@on_kernels
@pytest.mark.parametrize(
    ("step", "attributes", "exact"),
    [
        ("Gelu", {}, lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
        ("Gelu", {"approximate": "tanh"}, lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))),
        ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
        ("Swish", {}, lambda x: x / (1 + np.exp(-x))),
    ],
    ids=["gelu", "tanh gelu", "sigmoid", "swish"],
)
def test_a_rough_activation_is_all_but_correctly_rounded_on_every_float16(machine, step, attributes, exact):
    r, x = Region(), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    op, *inputs = r.build(getattr(r, step)(x, **attributes))
    (got,) = run_kernels(machine, op, inputs)
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(np.float64))
        finite = np.isfinite(x)
        last_place = np.minimum(np.spacing(np.abs(wanted).astype(np.float16)), 32).astype(np.float64)
    assert (np.abs(got[finite] - wanted[finite]) <= 0.52 * last_place[finite]).all()
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
