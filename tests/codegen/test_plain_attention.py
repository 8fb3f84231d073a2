import numpy as np
import pytest

from ort_ops.runtime.execute import run_numpy
from tests.support.attention import attention_of, normal
from tests.support.kernels import on_kernels, run_kernels


@on_kernels
@pytest.mark.parametrize("keys", [5, 0])
def test_a_mask_may_enlarge_reshaped_scores(machine, keys):
    def operands(r):
        cache = r.Concat(normal((1, 2, keys, 8), np.float32), normal((1, 2, 0, 8), np.float32), axis=2)
        return normal((1, 2, 3, 8), np.float32), cache, cache, cache

    mask = normal((4, 1, 3, keys), np.float32)
    op, *inputs = attention_of(operands, lambda r, x: r.Add(r.Squeeze(x, [0]), mask), written=1)

    for got, wanted in zip(run_kernels(machine, op, inputs), run_numpy(op, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
