"""Arithmetic, comparisons and logic. Each step rounds to its output's dtype, as its stock kernel does."""

import functools
import math

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, broadcast_shape
from ort_ops.indexmap.sizes import product
from ort_ops.ops.standard.formula import Term, term, terms
from ort_ops.ops.table import NUMBERS, REALS, Form, Kind, Trait, input_dtype, step
from ort_ops.symbolic.site import Site, Unknown, same_shape

BOOLS = dtypes.Types({dtypes.BOOL})
# These are computed as products.
_CHEAP_POWERS = (2, 3)


def _unary(op_type: str, function: str, cost: int, takes: dtypes.Types) -> None:
    @step(op_type, Kind.POINTWISE, cost, takes)
    def run(t: Algebra, x: Tensor) -> Tensor:
        return term(t, x).call(function).to(x.dtype)


def _binary(op_type: str, function: str, cost: int, takes: dtypes.Types) -> None:
    @step(op_type, Kind.POINTWISE, cost, takes)
    def run(t: Algebra, a: Tensor, b: Tensor) -> Tensor:
        left, right = terms(t, a, b)
        return left.call(function, right).to(a.dtype)


def _comparison(op_type: str, function: str, takes: dtypes.Types, swapped: bool = False) -> None:
    @step(op_type, Kind.POINTWISE, 1, takes)
    def run(t: Algebra, a: Tensor, b: Tensor) -> Tensor:
        left, right = terms(t, b, a) if swapped else terms(t, a, b)
        return left.call(function, right).tensor


def _variadic(op_type: str, function: str, takes: dtypes.Types) -> None:
    @step(op_type, Kind.POINTWISE, 2, takes)
    def run(t: Algebra, first: Tensor, *others: Tensor) -> Tensor:
        folded = functools.reduce(lambda left, right: left.call(function, right), terms(t, first, *others))
        return folded.to(first.dtype)


_unary("Neg", "negate", 1, NUMBERS)
_unary("Abs", "absolute", 1, NUMBERS)
_unary("Sign", "sign", 3, NUMBERS)
_unary("Relu", "relu", 1, NUMBERS)
_unary("Floor", "floor", 2, REALS)
_unary("Ceil", "ceil", 2, REALS)
_unary("Round", "rint", 2, REALS)
_unary("Sqrt", "sqrt", 10, REALS)
_unary("Exp", "exp", 10, REALS)
_unary("Log", "log", 25, REALS)
_unary("Sin", "sin", 40, REALS)
_unary("Cos", "cos", 40, REALS)
_unary("Tan", "tan", 40, REALS)
_unary("Tanh", "tanh", 18, REALS)
_unary("Erf", "erf", 25, REALS)
_unary("Not", "bit_not", 1, BOOLS)
_unary("BitwiseNot", "bit_not", 1, dtypes.INTEGERS)

_binary("Add", "add", 1, NUMBERS)
_binary("Sub", "subtract", 1, NUMBERS)
_binary("Mul", "multiply", 1, NUMBERS)
_binary("Div", "divide", 10, NUMBERS)
_binary("And", "bit_and", 1, BOOLS)
_binary("Or", "bit_or", 1, BOOLS)
_binary("Xor", "bit_xor", 1, BOOLS)
_binary("BitwiseAnd", "bit_and", 1, dtypes.INTEGERS)
_binary("BitwiseOr", "bit_or", 1, dtypes.INTEGERS)
_binary("BitwiseXor", "bit_xor", 1, dtypes.INTEGERS)

_comparison("Equal", "equal", NUMBERS | BOOLS)
_comparison("Less", "less", NUMBERS)
_comparison("LessOrEqual", "less_equal", NUMBERS)
_comparison("Greater", "less", NUMBERS, swapped=True)
_comparison("GreaterOrEqual", "less_equal", NUMBERS, swapped=True)

_variadic("Min", "minimum", NUMBERS)
_variadic("Max", "maximum", NUMBERS)
_variadic("Sum", "add", REALS)


@step("Reciprocal", Kind.POINTWISE, 8, REALS)
def reciprocal(t: Algebra, x: Tensor) -> Tensor:
    return (1 / term(t, x)).to(x.dtype)


def _power_node(site: Site, form: Form) -> None:
    exponent = site.inputs[1].constant
    if exponent is not None and exponent.size == 1 and exponent.item() in _CHEAP_POWERS:
        form.cost = 2


@step("Pow", Kind.POINTWISE, 60, REALS, translate=_power_node)
def power(t: Algebra, x: Tensor, exponent: Tensor) -> Tensor:
    base = term(t, x)
    number = t.known_number(exponent)
    if number in _CHEAP_POWERS:
        result = base * base if number == 2 else base * base * base
        return t.broadcast(result.to(x.dtype), broadcast_shape(x.shape, exponent.shape))
    # As in stock, an exponent is never rounded to float32, which would make a large odd one even.
    fits = exponent.dtype.itemsize <= 2 or exponent.dtype == dtypes.FLOAT32
    if not fits and (number is None or number != float(np.float32(number))):
        base = Term(t, base.to(dtypes.FLOAT64))
    return base.call("power", Term(t, t.convert(exponent, base.tensor.dtype))).to(x.dtype)


def _modulo_node(site: Site, form: Form) -> None:
    # The stock kernel raises an error for an integer divisor of zero, which a region cannot do without waiting.
    divisor = site.inputs[1].constant
    if input_dtype(site) in dtypes.INTEGERS and (divisor is None or not divisor.all()):
        raise Unknown
    if input_dtype(site) in REALS and site.opset < 28 and not site.attribute("fmod", 0):  # Stock refuses it.
        raise Unknown


@step("Mod", Kind.POINTWISE, 30, NUMBERS, translate=_modulo_node)
def modulo(t: Algebra, a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    left, right = terms(t, a, b)
    rest = left.call("fmod", right)
    if not fmod:
        # The result takes the divisor's sign, even if it is zero.
        opposed = (rest < 0).where(right > 0, rest > 0)
        rest = (rest + right).where(opposed, rest)
        if a.dtype in REALS:
            rest = right.like(-0.0).where(right < 0, 0.0).where(rest.call("equal", 0), rest)
    return rest.to(a.dtype)


@step("Where", Kind.POINTWISE, 1, BOOLS, traits=Trait.SLOW_STOCK)
def where(t: Algebra, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return t.map("select", condition, a, b)


def _clip_node(site: Site, form: Form) -> None:
    if site.opset < 11:
        if input_dtype(site).kind != "f" or form.attributes.keys() != {"min", "max"}:
            raise Unknown
        form.take_attributes("min", "max", dtype=input_dtype(site))
    if input_dtype(site) == dtypes.FLOAT16:  # The CPU computes in float32, whose default bounds are wider.
        given, bounds = [*form.operands[1:], None, None], np.array([-65504, 65504], np.float16)
        form.operands[1:3] = [np.array(bounds[n]) if given[n] is None else given[n] for n in (0, 1)]


@step("Clip", Kind.POINTWISE, 4, NUMBERS, shapes=same_shape, translate=_clip_node)
def clip(t: Algebra, x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    def bound(given: Tensor, sign: int) -> Term | float | None:
        if given is None:  # The default is the largest finite number, so an infinity is clipped too.
            return sign * dtypes.largest(x.dtype) if x.dtype in dtypes.FLOATS else None
        if product(given.shape) != 1:
            raise InvalidInput(f"a bound of Clip has shape {given.shape}. Give one number.")
        return terms(t, x, t.reshape(given, ()))[1]

    return term(t, x).clipped(bound(low, -1), bound(high, 1)).to(x.dtype)


@step("IsNaN", Kind.POINTWISE, 1, REALS)
def is_nan(t: Algebra, x: Tensor) -> Tensor:
    value = term(t, x)
    return value.call("equal", value).call("bit_not").tensor


@step("IsInf", Kind.POINTWISE, 2, REALS, traits=Trait.SEES_OVERFLOW)
def is_inf(t: Algebra, x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    value = term(t, x)
    low = value.call("equal", -math.inf if detect_negative else math.nan)
    return low.call("bit_or", value.call("equal", math.inf if detect_positive else math.nan)).tensor
