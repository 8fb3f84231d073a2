"""Builds Product operators for tests."""

import numpy as np

from ort_ops.ops.product import Product
from tests.support.kernels import Region


def normal(shape, dtype=np.float16, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def product_of(before, after=lambda r, *products: products, count=1, **attributes):
    """The operator, followed by its inputs.

    `before(r)` gives the left factor, the right ones and what is carried, as arrays or as steps of the `Region` r.
    `after(r, *products, *carried)` gives the outputs.
    """
    first, second = Region(), Region()
    given = [first._operand(each) for each in before(first)]
    prologue, *inputs = first.build(*given)
    taken = [second._operand(np.empty(0)) for _ in given[1:]]
    epilogue, *_ = second.build(*after(second, *taken))
    return Product(prologue.program, epilogue.program, count, **attributes), *inputs
