"""Small models that become engines, and what the emulator's driver saw of their runs."""

import ctypes
from typing import NamedTuple

import numpy as np
import onnx

import ort_ops
from tests.support import emulator, models

# Reductions over different axes share no region, so this is a chain of stages with reshapes and sizes between them.
CHAIN = """g (float[n, m] x) => (float[n, m] y, float[k] z) {
  a = Softmax<axis = 0>(x)
  b = Softmax<axis = 1>(a)
  c = Softmax<axis = 0>(b)
  rows = Shape<start = 0, end = 1>(c)
  columns = Shape<start = 1, end = 2>(c)
  turned = Concat<axis = 0>(columns, rows)
  d = Reshape<allowzero = 1>(c, turned)
  e = Softmax<axis = 0>(d)
  axes = Constant<value = int64[1] {0}>()
  z = ReduceSum<keepdims = 0>(e, axes)
  y = Add(c, x)
}"""


def model_of(text, **weights):
    model = models.parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def session_of(model, providers, options=None, **keywords):
    keywords.setdefault("specialise", False)
    return ort_ops.InferenceSession(model.SerializeToString(), options or models.quiet_options(), providers, **keywords)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def assert_like_stock(session, model, **feeds):
    assert_close(session.run(None, feeds), models.plain_session(model, optimise=False).run(None, feeds))


class Counts(NamedTuple):
    direct: int
    captures: int
    updates: int
    replays: int
    graphs: int


def counts(since=(0,) * 5):
    now = (ctypes.c_long * 5).in_dll(emulator.gpu().library, "emulator_counts")
    return Counts(*(after - before for after, before in zip(now, since, strict=True)))
