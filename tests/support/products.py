"""Builds Product operators for tests."""

import ctypes

import numpy as np
import onnx

from ort_ops.ops.product import Product
from tests.support import emulator, models
from tests.support.kernels import Region


class _Counts(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ["calls", "heuristics", "last_algorithm", "last_epilogue"]),
        *((name, ctypes.c_long) for name in ["last_compute_type", "slow_algorithms"]),
        *((name, ctypes.c_long) for name in ["last_rows", "last_background_rows", "rigid_rows"]),
    )


def library_counts():
    """What the emulator's cuBLASLt has seen, and the bits of the algorithms that it is to be slow in."""
    return _Counts.in_dll(emulator.gpu().library, "emulator_products")


def normal(shape, dtype=np.float16, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def model_with_weights(text, dtype, **shapes):
    """A model from ONNX text, with a small random initializer for each of `shapes` that it names."""
    model = models.parse(text, imports=', "com.microsoft" : 1')
    read = {name for node in models.nodes(model.graph) for name in node.input}
    for seed, (name, shape) in enumerate(shapes.items()):
        if name in read:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(normal(shape, dtype, seed, 0.3)), name)
            )
    return model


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


def assert_close(actual, expected):
    """Sums in another order, and the roundings that an epilogue skips, move a result by a few last places."""
    assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
    for got, wanted in zip(actual, expected, strict=True):
        wide = wanted.astype(np.float64)
        last_place = {"float16": 2**-10, "bfloat16": 2**-7}.get(wanted.dtype.name, 2**-19)
        largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wide, rtol=0, atol=2 * last_place * largest)
