"""Generated matrix products of few rows, against the twin."""

import random
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ort_ops.codegen import few_rows
from ort_ops.cuda import compiler
from ort_ops.indexmap.sizes import pinned
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100, Card
from ort_ops.schedule.product_tiles import RowTiling, TensorTiling
from tests.support.kernels import on_kernels, run_kernels, run_plans, schedules, words_of
from tests.support.products import assert_close, normal, product_of

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


def with_weights(op, *inputs, activations):
    places = tuple(n for n, x in enumerate(inputs) if x is not None and not any(x is each for each in activations))
    return replace(op, weights=places), *inputs


def layer(steps, rows, inner, columns, dtype=F16, transposed=False, **attributes):
    """Products with the named steps around them. A layer norm's result is an output too."""
    steps = steps.split()

    def short(shape, seed, scale=1.0):
        """Numbers that TensorFloat-32 holds exactly."""
        return normal(shape, F16, seed, scale).astype(dtype)

    x, residual = short((1, rows, inner), 1), short((1, rows, columns[0]), 2)
    weights = [short((n, inner) if transposed else (inner, n), 3 + k, inner**-0.5) for k, n in enumerate(columns)]
    gain, shift, biases = short((inner,), 7), short((inner,), 8), [short((n,), 9) for n in columns]

    def before(r):
        left = x
        if "rms" in steps:
            left = r.RMSNormalization(x, gain, axis=-1, epsilon=1e-5)
        if "norm" in steps:
            left = r.LayerNormalization(x, gain, shift, axis=-1, epsilon=1e-5)
        rights = [r.Transpose(each, perm=(1, 0)) if transposed else each for each in weights]
        return left, *rights, *biases, residual, left

    def after(r, *values):
        products, (*added, skipped, left) = values[: len(columns)], values[len(columns) :]
        if "bias" in steps:
            products = [r.Add(each, bias) for each, bias in zip(products, added, strict=True)]
        if "gelu" in steps:
            products = [r.Gelu(each) for each in products]
        if "gate" in steps:
            products = [r.Mul(r.Sigmoid(gate), up) for gate, up in zip(products[::2], products[1::2], strict=True)]
        if "residual" in steps:
            products = [r.Add(products[0], skipped)]
        return *products, *[left] * ("norm" in steps)

    return with_weights(*product_of(before, after, len(columns), **attributes), activations=[x, residual])


def generated(op, *inputs, card=H100):
    plan = record(op, words_of(op, inputs), card)
    return [kernel.name.rpartition("_")[0] for kernel in plan.kernels if "products" in kernel.name]


def assert_right(machine, op, *inputs, skew=0):
    assert_close(run_kernels(machine, op, inputs, skew), run_numpy(op, inputs))


@on_kernels
@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("row", layer("rms", 1, 520, [40, 16, 24])),
        ("row", layer("rms gate", 2, 200, [22, 22, 10, 10], BF16)),
        ("row", layer("residual", 1, 2200, [72], scale=0.25)),
        ("row", layer("norm bias", 7, 101, [37], F32)),
        ("row", layer("gelu", 1, 600, [37], transposed=True)),
        ("tile", layer("norm bias", 20, 200, [40, 8])),
        ("tile", layer("bias residual", 67, 1000, [24], BF16)),
        ("tile", layer("norm bias gelu", 250, 72, [24])),
        ("tile", layer("bias gelu", 9, 100, [20], F32, tf32=True)),
    ],
)
def test_layers(machine, kernel, case):
    assert generated(*case) == [f"{kernel}_products"]
    assert_right(machine, *case)


def rows_by(*fields):
    return lambda card, product: RowTiling(product, pinned(product.rows), *fields)


def tiles_by(*fields):
    return lambda card, product: TensorTiling(product, *fields)


@on_kernels
@pytest.mark.parametrize(
    ("tiling", "case"),
    [
        (rows_by(64, 2, 4, 3, True), layer("rms gate", 3, 200, [72, 72])),
        (rows_by(16, 1, 4, 2, False), layer("norm", 5, 602, [21], transposed=True)),
        (tiles_by(32, 48, 4, 4, 2, False, 2), layer("norm bias", 40, 1288, [56])),
        (tiles_by(16, 32, 1, 4, 2, True, 4), layer("norm gate", 19, 232, [40, 40], BF16, transposed=True)),
        (tiles_by(8, 16, 2, 4, 3, False, 2), layer("residual", 9, 580, [21], F32, transposed=True, tf32=True)),
    ],
)
def test_tilings_of_larger_products(machine, tiling, case):
    """These go round their rings, and end within a step, a tile and a cluster."""
    op, *inputs = case
    with mock.patch.object(few_rows, "tiling_for", tiling):
        plan = record(op, words_of(op, inputs), H100)
    assert_close(run_plans(machine, op, [plan], inputs)[1], run_numpy(op, inputs))


@on_kernels
@pytest.mark.parametrize("rows", [1, 12])
def test_an_infinity_stays_in_its_row_and_column(machine, rows):
    x, w = np.abs(normal((rows, 40))) + F16(1), np.abs(normal((40, 24))) + F16(1)
    x[0, -1] = w[-1, -1] = np.inf
    op, *inputs = with_weights(*product_of(lambda r: (x, w)), activations=[x])
    assert generated(op, *inputs)
    assert_right(machine, op, *inputs)


@on_kernels
def test_a_reduction_across_rows_gets_kernels_of_its_own(machine):
    x, w = normal((4, 64)), normal((64, 16))
    case = with_weights(*product_of(lambda r: (r.Softmax(x, axis=0), w)), activations=[x])
    assert schedules(*case)[-1] == "tile_products" and len(schedules(*case)) > 1
    assert_right(machine, *case)


@on_kernels
def test_a_row_too_long_for_registers(machine):
    assert_right(machine, *layer("rms", 1, 8208, [8]))
    assert_right(machine, *layer("", 1, 8208, [8]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(seed):
    """Large enough for the tilings that models get."""
    pick = random.Random(seed).choice
    steps = f"{pick(['', 'rms', 'norm'])} {pick(['', 'bias'])} {(last := pick(['', 'gelu', 'gate', 'residual']))}"
    width = pick([8, 576, 768, 1000, 3072, 5000])
    columns = {"gate": [width] * 2, "residual": [width]}.get(last, [width, 200, 64])
    sizes = pick([1, 1, 2, 7, 16, 33, 64]), pick([72, 576, 768, 2056, 4096]), columns
    assert_right("cuda", *layer(steps, *sizes, pick([F16, BF16]), pick([False, True])))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [65, 129, 197, 256, 300])
def test_an_encoders_layers_on_both_sides_of_the_kernels_ranges(rows):
    for steps, inner, columns in [("norm bias", 384, [384] * 3), ("bias gelu", 768, [3072]), ("residual", 3072, [768])]:
        assert_right("cuda", *layer(steps, rows, inner, columns))
    assert_right("cuda", *layer("bias", rows, 128, [384] * 3, F32, tf32=True))


@on_kernels
def test_slices_of_the_factors_are_read_in_place(machine):
    x, w = normal((5, 3, 64)), normal((64, 96))
    factors = lambda r: (r.Slice(x, [1], [2], [1]), r.Slice(w, [32], [64], [1]))  # noqa: E731
    case = with_weights(*product_of(factors), activations=[x])
    assert schedules(*case) == ["tile_products"]
    assert_right(machine, *case)


def test_what_is_left_to_others():
    x, w = normal((16, 16)), normal((16, 16))

    def product(after, activations=(x,)):
        return with_weights(*product_of(lambda r: (x, w), after), activations=activations)

    assert generated(*product(lambda r, y: [r.Relu(y)]))
    assert not generated(*product(lambda r, y: [r.Relu(y)], activations=[x, w]))
    assert not generated(*product(lambda r, y: [r.Transpose(y, perm=(1, 0))]))
    assert not generated(*product(lambda r, y: [r.Softmax(y, axis=-1)]))
    assert not generated(*layer("", 1000, 64, [64]))
    assert not generated(*layer("", 200, 1024, [1024] * 3))  # Short tiles of many_rows.cuh are faster.
    assert generated(*layer("", 96, 1024, [1024, 1024, 1020], transposed=True))  # They cannot run this.
    assert not generated(*layer("", 16, 64, [64], F32, tf32=False))
    assert not generated(*layer("", 16, 64, [64]), card=Card(75, 40, 16 << 30))


@pytest.mark.parametrize("card", [Card(75, 40, 16 << 30), Card(80, 108, 40 << 30), Card(120, 170, 32 << 30)])
@pytest.mark.parametrize("rows", [1, 8])
def test_other_cards(card, rows):
    op, *inputs = layer("residual", rows, 1536, [768])
    (kernel,) = record(op, words_of(op, inputs), card).kernels
    assert compiler.cubin(kernel.source, card.architecture)
