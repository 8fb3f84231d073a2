"""No wrong output passes as right."""

import numpy as np
import pytest

from ort_ops.cli.comparison import Tolerance, compare
from ort_ops.dtypes import BFLOAT16

f32 = np.float32


def difference(a, b, **tolerance):
    (outcome,) = compare({"y": a}, {"y": b}, Tolerance(**tolerance))
    return outcome.difference


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (f32([1, 2]), f32([1, np.nan]), "1 of 2 values differ, first at [1]: 2.0 against nan"),
        (f32([np.nan]), f32([1]), "nan against 1.0"),
        (f32([np.inf]), f32([3e38]), "inf against"),
        (f32([np.inf]), f32([-np.inf]), "inf against -inf"),
        (np.float64([1.7e308]), np.float64([-1.7e308]), "values differ"),
        (f32([1e-9, 2e-9]), f32([0, 0]), "2 of 2"),
        (f32([-1e9, 1, 1]), f32([-1e9, 1, 1.01]), "first at [2]"),
        (f32([-1e9, 0]), f32([-1e9, 0.5]), "values differ"),
        (f32([-1e9, -1e9, -1e9, 1]), f32([-1e9, -1e9, -1e9, 2]), "first at [3]"),
        (f32(1), f32(1.001), "first at []"),
        (f32([1, 1]), f32([1]), "shape is [2] against [1]"),
        (np.zeros((0, 2)), np.zeros((2, 0)), "shape"),
        (f32([1]), np.float64([1]), "dtype is float32 against float64"),
        (np.int64([2**62]), np.int64([2**62 + 1]), "values differ"),
        (np.array([1], BFLOAT16), np.array([1.25], BFLOAT16), "values differ"),
        (np.array(["a"], object), np.array(["b"], object), "'a' against 'b'"),
        ([f32([1])], [f32([1]), f32([1])], "1 items against 2"),
        ([{"cat": 0.5}], [{"cat": 0.25}], "in item 0"),
        ([{"cat": 0.5}], [{"dog": 0.5}], "different keys"),
        (None, f32([1]), "NoneType against"),
    ],
)
def test_a_difference_is_found_and_described(a, b, words):
    assert words in difference(a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (f32([np.nan, np.inf, -0.0]), f32([np.nan, np.inf, 0.0])),
        (f32([1, 2, 1e-7]), f32([1.00001, 2, -1e-7])),
        (np.float16([1, 2]), np.float16([1.001, 2])),
        ([{"cat": 0.5}], [{"cat": 0.5}]),
        (None, None),
    ],
)
def test_rounding_is_no_difference(a, b):
    assert difference(a, b) is None


def test_given_tolerances_replace_the_defaults():
    assert difference(f32([1]), f32([1.5]), atol=0.6) is None
    assert difference(f32([1]), f32([1.0000001]), rtol=0)


def test_missing_extra_and_reordered_outputs_differ():
    x = f32([1])

    def differing(first, second):
        outcomes = compare(dict.fromkeys(first, x), dict.fromkeys(second, x), Tolerance())
        return [outcome.name for outcome in outcomes if outcome.difference]

    assert (differing("ab", "b"), differing("a", "ab"), differing("ab", "ba")) == (["a"], ["b"], ["a", "b"])


def test_an_output_with_nothing_finite_is_flagged():
    outputs = {"empty": np.zeros(0, int), "nan": f32([np.nan]), "real": f32([0])}

    assert [outcome.vacuous for outcome in compare(outputs, outputs, Tolerance())] == [True, True, False]


def test_integers_that_differ_have_a_largest_error():
    (outcome,) = compare({"y": np.uint8([1, 7])}, {"y": np.uint8([4, 7])}, Tolerance())
    assert outcome.max_abs_error == 3
