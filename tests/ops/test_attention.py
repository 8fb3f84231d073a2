import numpy as np
import pytest

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.index import constant_index
from ort_ops.indexmap.maps import stored
from ort_ops.indexmap.nodes import expression_pool
from ort_ops.indexmap.scalar import Buffer
from ort_ops.runtime.execute import run_numpy
from tests.support.attention import attention_of, normal, repeat_heads, split_heads


def decoding(past, new, mask):
    def operands(r):
        queries = split_heads(r, normal((2, 3, 32), np.float32), 8)
        cache = r.Concat(past, split_heads(r, new, 8), axis=2)
        return queries, repeat_heads(r, cache, 2, 2, 8), repeat_heads(r, cache, 2, 2, 8), cache

    return attention_of(operands, lambda r, x: r.Add(x, mask), scale=0.5, guarded=True, written=1)


def problem_of(op, *inputs):
    return op.problem([None if x is None else stored(Buffer(x.dtype, 0, x.size), x.shape) for x in inputs])


def test_the_twin_is_the_textbook_formula():
    past, new, mask = (normal(shape, np.float32) for shape in [(2, 2, 4, 8), (2, 3, 16), (2, 1, 3, 7)])
    mask[0, 0, 1] = -np.inf
    op, *inputs = decoding(past, new, mask)

    result, cache = run_numpy(op, inputs)

    np.testing.assert_array_equal(cache, np.concatenate([past, new.reshape(2, 3, 2, 8).transpose(0, 2, 1, 3)], 2))
    keys, queries = cache.repeat(2, 1), normal((2, 3, 32), np.float32).reshape(2, 3, 4, 8)
    weights = np.exp(np.einsum("bqhd,bhkd->bhqk", queries, keys) * 0.5 + mask)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    np.testing.assert_allclose(result, np.einsum("bhqk,bhkd->bqhd", weights, keys), atol=1e-5)


def test_a_problem_says_where_each_result_belongs():
    arrays = (normal(shape, np.float32) for shape in [(2, 2, 4, 8), (2, 3, 16), (2, 1, 3, 7)])
    with expression_pool():
        problem = problem_of(*decoding(*arrays))
        offsets = [problem.offset(constant_index(n)).offset for n in range(192)]

    assert (problem.queries.shape, problem.keys.shape, problem.shape) == ((2, 4, 3, 8), (2, 4, 7, 8), (2, 3, 4, 8))
    assert offsets == np.arange(192).reshape(2, 3, 4, 8).transpose(0, 2, 1, 3).ravel().tolist()


def test_a_mask_that_enlarges_the_scores_broadcasts_the_operands():
    x, mask = normal((1, 2, 3, 8)), normal((4, 1, 3, 3))
    with expression_pool():
        problem = problem_of(*attention_of(lambda r: (x, x, x), lambda r, s: r.Add(s, mask)))
        reshaped = problem_of(*attention_of(lambda r: (x, x, x), lambda r, s: r.Add(r.Reshape(s, [2, 3, 3]), mask)))

    assert problem.queries.shape == problem.keys.shape == problem.values.shape == (4, 2, 3, 8)
    assert reshaped is None


def test_a_mask_parts_the_batch_from_the_heads():
    x, mask = normal((1, 6, 3, 8)), normal((2, 1, 1, 1, 3))

    def scores(r, s):
        return r.Reshape(r.Add(r.Reshape(s, [2, 1, 3, 3, 3]), mask), [1, 6, 3, 3])

    with expression_pool():
        assert problem_of(*attention_of(lambda r: (x, x, x), scores)).keys.shape == (2, 1, 3, 3, 8)


def test_values_of_another_length_are_refused():
    op, *inputs = attention_of(lambda r: (normal((1, 2, 3, 8)), normal((1, 2, 4, 8)), normal((1, 2, 5, 8))))
    with pytest.raises(InvalidInput, match="cannot be multiplied"):
        run_numpy(op, inputs)
