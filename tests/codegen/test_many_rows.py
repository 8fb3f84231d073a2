"""Hopper's generated products of many rows."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ort_ops.compiled.guesses import fits
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from ort_ops.schedule.choices import Chooser
from tests.support.kernels import on_kernels, run_plans, words_of
from tests.support.products import assert_close, normal, product_of

# Each block then takes several tiles of a small product.
SMALL_HOPPER = H100._replace(multiprocessors=2)


def check(machine, op, *inputs, panels, card=SMALL_HOPPER):
    with mock.patch.object(Chooser, "pick", autospec=True, side_effect=picking(panels)):
        plan = record(op, words_of(op, inputs), card)
    assert plan.kernels[-1].name.startswith("many_rows")
    assert_close(run_plans(machine, op, [plan], inputs)[1], run_numpy(op, inputs))


def picking(panels):
    return lambda chooser, name, candidates: panels if name == "many_rows.panels" else next(iter(candidates))


def gelu(rows, inner, columns, dtype=np.float16):
    x, w = normal((rows, inner), dtype), normal((inner, columns), dtype, seed=1, scale=inner**-0.5)
    bias, residual = normal((columns,), dtype), normal((rows, columns), dtype, seed=2)
    return product_of(lambda r: [x, w, bias, residual], lambda r, y, b, s: [r.Add(r.Gelu(r.Add(y, b)), s)])


def gated(rows, inner, columns, dtype=np.float16):
    x, scale = normal((rows, inner), dtype), normal((inner,), dtype)
    weights = [normal((columns, inner), dtype, seed, inner**-0.5) for seed in (1, 2)]

    def before(r):
        normed = r.RMSNormalization(x, scale)
        return [normed, *(r.Transpose(each) for each in weights), normed]

    return product_of(before, lambda r, gate, up, normed: [r.Mul(r.Swish(gate), up), normed], count=2, scale=0.5)


def three(rows, inner, columns, dtype=np.float16):
    x, bias = normal((rows, inner), dtype), normal((columns,), dtype)
    weights = [normal((inner, width), dtype, seed) for seed, width in enumerate([columns, 8, columns // 16 * 8])]
    return product_of(lambda r: [x, *weights, bias], lambda r, q, k, v, b: [r.Add(q, b), k, r.Relu(v)], count=3)


def strided(rows, inner, columns, dtype=np.float16):
    """The factors are parts of wider matrices. The epilogue reads a column and a mask, and has two outputs."""
    x, w = normal((rows, inner + 16), dtype), normal((inner, columns + 24), dtype, seed=1, scale=inner**-0.5)
    column, mask = normal((rows, 1), dtype), normal((rows, columns)) > 0

    def before(r):
        return [r.Slice(x, [8], [8 + inner], [1]), r.Slice(w, [16], [16 + columns], [1]), column, mask]

    return product_of(before, lambda r, y, column, mask: [r.Where(mask, y, column), r.Cast(r.Neg(y), to=16)])


@on_kernels
@pytest.mark.parametrize(
    ("case", "sizes", "dtype", "panels"),
    [
        (gelu, (130, 200, 264), np.float16, 4),
        (gated, (130, 72, 136), ml_dtypes.bfloat16, 2),
        (strided, (129, 8, 72), np.float16, 2),
        (three, (129, 8, 200), np.float16, 3),
    ],
)
def test_tiles_that_overhang_every_edge(machine, case, sizes, dtype, panels):
    check(machine, *case(*sizes, dtype), panels=panels)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "panels"), [(gelu, 2), (gelu, 3), (gelu, 4), (gated, 2), (gated, 4), (three, 3), (strided, 4)]
)
def test_many_tiles_on_a_gpu(case, panels):
    check("cuda", *case(4999, 328, 1096), panels=panels, card=H100)


def test_a_plan_serves_the_rows_that_its_tiles_suit():
    def call(rows):
        op, *inputs = product_of(lambda r: [spec(rows, 768), spec(768, 3072)], lambda r, y: [r.Gelu(y)])
        return op, words_of(op, inputs)

    plan = record(*call(8192), H100)

    assert [fits(plan, call(rows)[1]) for rows in (8000, 6304, 100_000, 1024, 200, 64)] == [True] * 3 + [False] * 3


def spec(*shape, dtype=np.float16):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype", "after", "card", "is_generated"),
    [
        (8192, 768, 3072, np.float16, lambda r, y: r.Gelu(y), H100, True),
        (8192, 768, 3072, np.float16, lambda r, y: y, H100, False),
        (256, 16384, 256, np.float16, lambda r, y: r.Gelu(y), H100, False),
        (8192, 768, 3076, np.float16, lambda r, y: r.Gelu(y), H100, False),
        (8192, 772, 3072, np.float16, lambda r, y: r.Gelu(y), H100, False),
        (8192, 768, 3072, np.float32, lambda r, y: r.Gelu(y), H100, False),
        (8192, 768, 3072, np.float16, lambda r, y: r.Transpose(y), H100, False),
        (8192, 768, 3072, np.float16, lambda r, y: r.Softmax(y), H100, False),
        (8192, 768, 3072, np.float16, lambda r, y: r.Gelu(y), H100._replace(architecture=80), False),
    ],
)
def test_the_kernel_takes_what_it_can_and_is_faster_at(rows, inner, columns, dtype, after, card, is_generated):
    factors = [spec(rows, inner, dtype=dtype), spec(inner, columns, dtype=dtype)]
    op, *inputs = product_of(lambda r: factors, lambda r, y: [after(r, y)])

    plan = record(op, words_of(op, inputs), card)

    assert any(kernel.name.startswith("many_rows") for kernel in plan.kernels) == is_generated
