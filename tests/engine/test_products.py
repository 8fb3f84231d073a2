"""Sessions whose products run in engines."""

from unittest import mock

import numpy as np
import pytest

from ort_ops.cuda.launch import StreamRun
from tests.support import emulated, engines, models
from tests.support.kernels import on_kernels
from tests.support.products import library_counts, model_with_weights


def assert_near_stock(session, model, **feeds):
    """Products are in TensorFloat-32."""
    wanted = models.plain_session(model, optimise=False).run(None, feeds)
    for got, each in zip(session.run(None, feeds), wanted, strict=True):
        np.testing.assert_allclose(got, each, atol=1e-2, strict=True)


@on_kernels
def test_general_plans_serve_every_size(machine):
    text = """g (float[a, n, k] x, float[b, k, m] z, float[p, q] c) => (y) { s = MatMul(x, z)  y = Add(s, c) }"""
    model = models.parse(text)
    sizes = [
        (2, 2, 3, 4, 5, 3, 5),
        (1, 3, 3, 4, 5, 1, 5),
        (3, 1, 1, 1, 1, 2, 2),
        (2, 2, 3, 0, 5, 3, 1),
        (0, 1, 3, 4, 5, 1, 1),
    ]

    with emulated.providers_of(machine) as providers:
        session = engines.session_of(model, providers)
        assert not session.report.stock_nodes
        with mock.patch.object(StreamRun, "_record", side_effect=AssertionError("no plan fitted")):
            for a, b, n, k, m, p, q in sizes:
                assert_near_stock(
                    session, model, x=engines.noise(a, n, k), z=engines.noise(b, k, m), c=engines.noise(p, q)
                )


@on_kernels
def test_a_branch_multiplies_by_an_outer_weight(machine):
    text = """g (float[n, 8] x, bool flag) => (float[n, 8] y) {
      h = MatMul(x, w)
      y = If(flag) <then_branch = a () => (float[n, 8] u) { p = MatMul(h, w)  u = Add(p, x) },
                    else_branch = b () => (float[n, 8] v) { v = Gemm<transB = 1>(h, w, c) }>
    }"""
    model = model_with_weights(text, np.float32, w=(8, 8), c=(8,))

    with emulated.providers_of(machine) as providers:
        session = engines.session_of(model, providers)
        assert sorted(region.op_types for region in session.report.regions) == [
            ("Gemm",),
            ("MatMul",),
            ("MatMul", "Add"),
        ]
        for flag in (True, False):
            assert_near_stock(session, model, x=engines.noise(5, 8), flag=np.array(flag))


@pytest.mark.parametrize(("specialise", "rows", "algorithm"), [(True, 3, 1), (False, 4, 0)])
def test_warming_times_the_library_unless_runs_must_stay_the_same(specialise, rows, algorithm):
    model = models.parse("g (float[b, n, 8] x, float[b, 8, 24] z) => (y) { y = MatMul(x, z) }")
    feeds, counts = {"x": engines.noise(2, rows, 8), "z": engines.noise(2, 8, 24)}, library_counts()

    with emulated.providers_of("emulator") as providers:
        session = engines.session_of(model, providers, specialise=specialise)
        counts.slow_algorithms = 0b101
        try:
            session.warm(feeds)
        finally:
            counts.slow_algorithms = 0
        counts.last_algorithm = -1
        assert_near_stock(session, model, **feeds)

    assert counts.last_algorithm == algorithm


@pytest.mark.gpu
def test_a_capture_may_be_the_first_to_use_an_algorithm():
    """The first call of each size borrows one, and the second comes before the thread has loaded their own."""
    text = "g (float[n, 256] x) => (y) { a = MatMul(x, w)  b = MatMul(a, v)  y = MatMul(b, u) }"
    model = model_with_weights(text, np.float32, w=(256, 520), v=(520, 1032), u=(1032, 136))
    session = engines.session_of(model, ["CUDAExecutionProvider"], specialise=True)

    for rows in (4096, 300, 1500, 700, 150):
        feeds = {"x": engines.noise(rows, 256)}
        (wanted,) = models.plain_session(model).run(None, feeds)
        for (got,) in [session.run(None, feeds) for _ in range(4)]:
            np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max(), strict=True)
