"""Simplified indices have the values of the arithmetic that they stand for."""

import itertools

import numpy as np
import pytest

from ort_ops.indexmap.index import Axis, Bounded, Digit, Index, axis, coordinates, divide, unrolled_axis, weighted_sum
from ort_ops.indexmap.nodes import BY_LANE, expression_pool


@pytest.fixture(autouse=True)
def pool():
    with expression_pool():
        yield


def evaluate(node, values):
    match node:
        case Index():
            return sum((weight * evaluate(atom, values) for atom, weight in node.terms), node.offset)
        case Axis():
            return values[node.text]
        case Digit():
            quotient = evaluate(node.number, values) // node.divisor
            return quotient % node.extent if node.wraps else quotient
        case Bounded():
            return evaluate(node.value, values)


def test_chains_of_division_agree_with_numpy():
    random = np.random.default_rng(0)
    values = dict(zip("abl", np.indices((12, 30, 4)), strict=True))
    axes = [axis("a", 12), axis("b", 30), unrolled_axis("l", 4, BY_LANE)]
    for _ in range(400):
        parts = [(each, values[each.terms[0][0].text]) for each in axes]
        for _ in range(3):
            weights = random.choice([-4, -1, 0, 1, 1, 2, 3, 4, 8, 12, 120], len(parts)).tolist()
            offset, divisor = int(random.choice([0, 0, 4, 7, -5])), int(random.choice([1, 2, 3, 4, 6, 8, 24, 40]))
            index = weighted_sum([(part, weight) for (part, _), weight in zip(parts, weights, strict=True)], offset)
            number = sum(value * weight for (_, value), weight in zip(parts, weights, strict=True)) + offset
            parts = list(zip(divide(index, divisor), np.divmod(number, divisor), strict=True))
            for part, expected in parts:
                np.testing.assert_array_equal(np.broadcast_to(evaluate(part, values), expected.shape), expected)
                assert part.low <= expected.min()
                assert expected.max() <= part.high


@pytest.mark.parametrize("extents", list(itertools.permutations([3, 4, 10])))
def test_coordinates_join_into_the_index_that_they_came_from(extents):
    index = axis("vector", 30) * 4 + unrolled_axis("l", 4, BY_LANE)
    strides = [extents[1] * extents[2], extents[2], 1]
    assert weighted_sum(list(zip(coordinates(index, extents), strides, strict=True))) is index
