"""Hopper's generated products of many rows."""

from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ort_ops.codegen import products
from ort_ops.compiled.guesses import fits
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from ort_ops.schedule.many_rows import Tile
from tests.support.kernels import on_kernels, run_plans, words_of
from tests.support.products import assert_close, normal, product_of

# Each block then takes several tiles of a small product.
SMALL_HOPPER = H100._replace(multiprocessors=2)


def check(machine, op, *inputs, tile, card=SMALL_HOPPER):
    with mock.patch.object(products, "best_tiling", lambda chooser, largest, finished: replace(largest, tile=tile)):
        plan = record(op, words_of(op, inputs), card)
    assert plan.kernels[-1].name.startswith("many_rows")
    assert_close(run_plans(machine, op, [plan], inputs)[1], run_numpy(op, inputs))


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
    ("case", "sizes", "dtype", "tile"),
    [
        (gelu, (130, 200, 264), np.float16, Tile(2, 4)),
        (gated, (130, 72, 136), ml_dtypes.bfloat16, Tile(2, 2)),
        (strided, (129, 8, 72), np.float16, Tile(2, 2)),
        (three, (129, 8, 200), np.float16, Tile(2, 3)),
        (gelu, (65, 904, 72), np.float16, Tile(1, 1)),
        (three, (100, 8, 200), np.float16, Tile(1, 3)),
        (gated, (128, 136, 72), ml_dtypes.bfloat16, Tile(1, 2)),
        (gelu, (70, 136, 72), ml_dtypes.bfloat16, Tile(1, 1, 2)),
        (strided, (97, 56, 72), np.float16, Tile(1, 1, 2)),  # The second block's share lies beyond the factors.
    ],
)
def test_tiles_that_overhang_every_edge(machine, case, sizes, dtype, tile):
    check(machine, *case(*sizes, dtype), tile=tile)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "panels"), [(gelu, 2), (gelu, 3), (gelu, 4), (gated, 2), (gated, 4), (three, 3), (strided, 4)]
)
def test_many_tiles_on_a_gpu(case, panels):
    check("cuda", *case(4999, 328, 1096), tile=Tile(2, panels), card=H100)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [Tile(1, 1), Tile(1, 2), Tile(1, 3), Tile(1, 1, 2)], ids=str)
def test_short_tiles_that_go_round_their_ring_on_a_gpu(tile):
    for case in (gelu, gated if tile.panels == 2 else three):
        check("cuda", *case(333, 3080, 328), tile=tile, card=H100)


def test_a_plan_serves_the_rows_that_its_tiles_suit():
    def call(rows):
        op, *inputs = product_of(lambda r: [spec(rows, 768), spec(768, 3072)], lambda r, y: [r.Gelu(y)])
        return op, words_of(op, inputs)

    plan = record(*call(8192), H100)

    assert [fits(plan, call(rows)[1]) for rows in (8000, 6304, 100_000, 1024, 200, 64)] == [True] * 3 + [False] * 3


def test_a_call_of_the_library_for_many_rows_does_not_serve_fewer():
    def call(rows):
        op, *inputs = product_of(lambda r: [spec(rows, 768), spec(768, 768)])
        return op, words_of(op, inputs)

    plan = record(*call(8192), H100)

    assert not plan.kernels
    assert [fits(plan, call(rows)[1]) for rows in (6304, 100_000, 400)] == [True, True, False]


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "tile"),
    [
        (128, 1024, 3072, Tile(1, 1)),
        (200, 768, 3072, Tile(1, 2)),
        (200, 3072, 768, Tile(1, 1, cluster=2)),
        (1024, 1024, 4096, Tile(2, 4)),
    ],
)
def test_tiles_shrink_until_they_fill_the_card(rows, inner, columns, tile):
    op, *inputs = product_of(lambda r: [spec(rows, inner), spec(inner, columns)], lambda r, y: [r.Gelu(y)])

    with mock.patch.object(products, "write_many_rows", wraps=products.write_many_rows) as write:
        record(op, words_of(op, inputs), H100)

    assert write.call_args.args[-1].tile == tile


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
