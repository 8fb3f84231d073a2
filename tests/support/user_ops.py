"""Small models around users' operators, which tests define in the domain `test`."""

import numpy as np

import ort_ops
from tests.support import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def model_of(text, opset=21):
    return models.parse(text, opset, imports=', "test" : 1')


def session_of(text, device="cpu"):
    return models.Library(device).session(model_of(text))


def array_module(array):
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


@ort_ops.custom_op("test::Shift", outputs=lambda x: [(x.shape, x.dtype)])
def shift(x, out, *, by: int = 0):
    out[...] = x + by


def run_with(operator, model, feeds):
    """For a worker process, in which unpickling `operator` defines it."""
    return models.Library("cpu").run(model, feeds)
