import numpy as np
import pytest

from ort_ops.errors import InvalidInput
from ort_ops.runtime.execute import run_numpy
from tests.support.products import normal, product_of


def twin(op, *inputs):
    return run_numpy(op, inputs)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (1, 1, 4, 5)),
        ((2, 1, 3, 4), (6, 4, 5)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (4,)),
        ((3, 0), (0, 5)),
        ((0, 3, 4), (1, 4, 5)),
    ],
)
def test_a_product_has_the_shapes_of_matmul(left, right):
    a, b = normal(left, np.float32), normal(right, np.float32, seed=1)

    (y,) = twin(*product_of(lambda r: [a, b]))

    np.testing.assert_allclose(y, a @ b, atol=1e-5, strict=True)


def test_products_share_a_prologue_and_an_epilogue():
    x, gate, up = np.array([[1, -2]], np.float16), np.array([[3], [1]], np.float16), np.array([[2], [5]], np.float16)

    def before(r):
        left = r.Neg(x)
        return [left, gate, up, left]

    y, carried = twin(*product_of(before, lambda r, a, b, left: [r.Mul(a, b), left], count=2))

    assert (y.tolist(), carried.tolist()) == ([[-8]], [[-1, 2]])


def test_the_scale_comes_before_the_rounding():
    x = np.full((1, 4), 256, np.float16)

    (y,) = twin(*product_of(lambda r: [x, x.T.copy()], scale=0.125))

    assert y.tolist() == [[32768]]


@pytest.mark.parametrize(
    ("left", "right", "dtype", "message"),
    [
        ((3, 4), (5, 4), np.float32, "differ in their inner size"),
        ((2, 3, 4), (3, 4, 5), np.float32, "do not broadcast"),
        ((), (4,), np.float32, "is a scalar"),
        ((3, 4), (4, 5), np.float64, "float64 is not supported"),
    ],
)
def test_factors_that_do_not_fit_are_refused(left, right, dtype, message):
    with pytest.raises(InvalidInput, match=message):
        twin(*product_of(lambda r: [np.zeros(left, dtype), np.zeros(right, dtype)]))
