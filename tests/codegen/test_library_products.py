"""Products through cuBLASLt, or the emulator's stand-in for it."""

import ctypes
import functools
import random
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ort_ops.codegen import products
from ort_ops.indexmap.sizes import Code
from ort_ops.plan.recording import record
from ort_ops.runtime.bridge.library import library
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.support import emulator
from tests.support.kernels import on_kernels, run_kernels, words_of
from tests.support.products import assert_close, library_counts, normal, product_of

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


@pytest.fixture(autouse=True)
def only_the_library():
    with (
        mock.patch.object(products, "write_few_rows", return_value=False),
        mock.patch.object(products, "many_rows", return_value=None),
    ):
        yield


@pytest.fixture
def counts():
    return library_counts()


def work(op, *inputs):
    """In order, C for each call of the library and K for each kernel."""
    letters = {Code.CALL: "C", Code.LAUNCH: "K"}
    return "".join(letters.get(each.code, "") for each in record(op, words_of(op, inputs), H100).instructions)


def check(machine, op, *inputs, skew=0):
    assert_close(run_kernels(machine, op, inputs, skew), run_numpy(op, inputs))
    return work(op, *inputs)


@on_kernels
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40, 64), (64, 48)),
        ((2, 35, 33), (33, 7)),
        ((3, 5, 16), (3, 16, 9)),
        ((5, 16), (2, 3, 16, 8)),
        ((2, 3, 1, 16), (2, 3, 16, 1)),
        ((4, 1), (1, 6)),
        ((17,), (2, 17, 5)),
        ((2, 3, 17), (17,)),
        ((17,), (17,)),
        ((3, 0), (0, 5)),
        ((0, 4), (4, 5)),
        ((0, 3, 4), (0, 4, 5)),
        ((3, 4), (4, 0)),
    ],
)
def test_plain_products_take_one_call(machine, dtype, left, right):
    a, b = normal(left, dtype), normal(right, dtype, seed=1)

    assert check(machine, *product_of(lambda r: [a, b])) == "C"


@on_kernels
@pytest.mark.parametrize("skew", [1, 2, 4])
def test_factors_need_no_alignment(machine, skew):
    a, b, bias = normal((40, 64)), normal((64, 48)), normal((48,))

    check(machine, *product_of(lambda r: [a, b]), skew=skew)
    check(machine, *product_of(lambda r: [a, b, bias], lambda r, y, bias: [r.Add(y, bias)]), skew=skew)


def transposed(r, x, *perm):
    return r.Transpose(x, perm=perm)


FACTORS = {
    "both transposed": ((16, 9), (7, 16), lambda r, a, b: [transposed(r, a, 1, 0), transposed(r, b, 1, 0)], "C"),
    "heads": (
        (1, 9, 3, 8),
        (1, 5, 3, 8),
        lambda r, a, b: [transposed(r, a, 0, 2, 1, 3), transposed(r, b, 0, 2, 3, 1)],
        "C",
    ),
    "two batch strides": ((2, 9, 3, 8), (2, 3, 8, 5), lambda r, a, b: [transposed(r, a, 0, 2, 1, 3), b], "KC"),
    "partly broadcast": ((2, 1, 4, 8), (3, 8, 5), lambda r, a, b: [a, b], "KC"),
    "columns": ((9, 40), (16, 8), lambda r, a, b: [r.Slice(a, [3], [19], [1]), b], "C"),
    "every other row": ((9, 16), (16, 8), lambda r, a, b: [r.Slice(a, [1], [9], [0], [2]), b], "C"),
    "every other column": ((9, 32), (16, 8), lambda r, a, b: [r.Slice(a, [0], [32], [1], [2]), b], "KC"),
    "rows backwards": ((9, 16), (16, 8), lambda r, a, b: [r.Slice(a, [-1], [-99], [0], [-1]), b], "KC"),
    "batch backwards": ((3, 4, 8), (3, 8, 5), lambda r, a, b: [r.Slice(a, [-1], [-99], [0], [-1]), b], "KC"),
    "repeated row": ((1, 16), (16, 8), lambda r, a, b: [r.Expand(a, [5, 16]), b], "KC"),
    "computed": ((9, 16), (16, 8), lambda r, a, b: [r.Neg(a), r.Abs(b)], "KC"),
}


@on_kernels
@pytest.mark.parametrize("case", FACTORS)
def test_a_factor_is_written_out_only_if_strides_cannot_give_it(machine, case):
    left, right, before, expected = FACTORS[case]
    a, b = normal(left), normal(right, seed=1)

    assert check(machine, *product_of(lambda r: before(r, a, b))) == expected


EPILOGUES = {
    "bias": (lambda r, y, bias, x, n: r.Add(bias, y), "C"),
    "residual": (lambda r, y, bias, x, n: r.Add(x, y), "C"),
    "all": (lambda r, y, bias, x, n: r.Sub(r.Add(r.Mul(y, n(0.5)), bias), r.Div(x, n(4))), "C"),
    "reshaped": (lambda r, y, bias, x, n: r.Reshape(r.Add(y, bias), [18, 4, 6]), "C"),
    "relu": (lambda r, y, bias, x, n: r.Relu(r.Add(r.Add(y, bias), x)), "CK"),
    "scaled bias": (lambda r, y, bias, x, n: r.Mul(r.Add(y, bias), n(2)), "CK"),
    "two residuals": (lambda r, y, bias, x, n: r.Add(r.Add(y, x), x), "CK"),
    "twice": (lambda r, y, bias, x, n: r.Sub(y, y), "CK"),
    "times zero": (lambda r, y, bias, x, n: r.Add(y, r.Mul(x, n(0))), "CK"),
    "number": (lambda r, y, bias, x, n: r.Add(y, n(3)), "CK"),
    "erf": (lambda r, y, bias, x, n: r.Gelu(r.Add(y, bias)), "CK"),
    "after the activation": (lambda r, y, bias, x, n: r.Add(r.FastGelu(y), x), "CK"),
    "rounded to integers": (lambda r, y, bias, x, n: r.Cast(r.Cast(y, to=6), to=10), "CK"),
    "transposed": (lambda r, y, bias, x, n: transposed(r, y, 1, 0, 2), "CK"),
}


@on_kernels
@pytest.mark.parametrize("case", EPILOGUES)
def test_the_library_runs_the_epilogues_that_it_has(machine, case):
    after, expected = EPILOGUES[case]
    a, b, bias, x = normal((2, 9, 16)).round(), normal((16, 24)).round(), normal((24,)), normal((2, 9, 24))
    a[0, 1, 2], x[1, 2, 3], x[1, 3, 4] = np.nan, np.nan, np.inf

    op = product_of(lambda r: [a, b, bias, x], lambda r, *given: [after(r, *given, F16)])

    assert check(machine, *op) == expected


@on_kernels
@pytest.mark.parametrize(("dtype", "expected"), [(F16, "C"), (BF16, "C"), (F32, "CK")])
def test_tanh_gelu_is_the_librarys_for_16_bits(machine, dtype, expected):
    a, b, bias = normal((40, 16), dtype), normal((16, 24), dtype), normal((24,), dtype)
    a[3, 3] = np.nan

    for after in (lambda r, y, c: [r.FastGelu(y, c)], lambda r, y, c: [r.Gelu(r.Add(y, c), approximate="tanh")]):
        assert check(machine, *product_of(lambda r: [a, b, bias], after)) == expected


@on_kernels
def test_a_rounding_of_float32_to_float16_is_kept(machine):
    a, b = normal((9, 16), F32), normal((16, 24), F32)

    op, *inputs = product_of(lambda r: [a, b], lambda r, y: [r.Cast(r.Cast(y, to=10), to=1)])

    (y,) = run_kernels(machine, op, inputs)
    np.testing.assert_array_equal(y, y.astype(F16))


@on_kernels
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(
    ("batch", "rows", "inner", "columns"), [(1, 1, 7, 3), (3, 5, 9, 1), (2, 33, 1, 5), (2, 70, 64, 72)]
)
def test_a_bias_and_a_residual_at_odd_sizes(machine, dtype, batch, rows, inner, columns):
    a, b = normal((batch, rows, inner), dtype), normal((batch, inner, columns), dtype, seed=1)
    bias, x = normal((columns,), dtype), normal((rows, columns), dtype, seed=2)

    op = product_of(lambda r: [a, b, bias, x], lambda r, y, bias, x: [r.Add(r.Add(y, bias), x)], scale=0.5)

    assert check(machine, *op) == ("CK" if columns == 1 else "C")


@on_kernels
def test_a_sum_of_no_terms_still_gets_its_bias(machine):
    a, b, bias = normal((3, 0)), normal((0, 8)), normal((8,))

    assert check(machine, *product_of(lambda r: [a, b, bias], lambda r, y, bias: [r.Add(y, bias)])) == "CK"


@on_kernels
def test_a_norm_that_is_an_output_too_is_written_once(machine):
    x, scale, bias = normal((2, 9, 32)), normal((32,)), normal((16,))
    weights = [normal((32, columns), seed=seed) for seed, columns in enumerate([16, 8, 8])]

    def before(r):
        normed = r.LayerNormalization(x, scale)
        return [normed, *weights, bias, normed]

    op, *inputs = product_of(before, lambda r, q, k, v, bias, normed: [r.Add(q, bias), k, v, normed], count=3)

    assert check(machine, op, *inputs) == "KCCC"
    plan = record(op, words_of(op, inputs), H100)
    assert sum(each.code is Code.SCRATCH for each in plan.instructions) == 1  # The library's workspace.


@on_kernels
def test_an_output_of_two_products_takes_a_kernel(machine):
    x, gate, up = normal((9, 32)), normal((32, 16), scale=0.2), normal((32, 16), seed=1, scale=0.2)

    assert check(machine, *product_of(lambda r: [x, gate, up], lambda r, a, b: [r.Add(a, b), a], count=2)) == "CCK"


@on_kernels
@pytest.mark.parametrize(("tf32", "size"), [(False, 256), (True, 256), (True, 16)])
def test_float32_is_rounded_to_tf32_only_if_that_is_allowed_and_pays(machine, tf32, size):
    a, b = np.full((256, size), 1 + 2**-15, F32), np.eye(size, dtype=F32)

    op, *inputs = product_of(lambda r: [a, b], tf32=tf32)

    np.testing.assert_array_equal(run_kernels(machine, op, inputs)[0], 1 if tf32 and size > 16 else a)


@on_kernels
def test_long_sums_are_in_float32(machine):
    a, b = np.ones((8, 32768), F16), np.full((32768, 8), 64, F16)
    b[16384:], b[0] = -64, 65  # Any partial sum in float16 would overflow.

    op, *inputs = product_of(lambda r: [a, b])

    np.testing.assert_array_equal(run_kernels(machine, op, inputs)[0], 1)


@pytest.mark.parametrize(("machine", "count"), [("emulator", 40), pytest.param("cuda", 400, marks=pytest.mark.gpu)])
def test_the_library_has_an_algorithm_for_every_form(machine, count):
    for seed in range(count):
        assert check(machine, *random_product(random.Random(seed))) == "C", seed


def random_product(rng):
    dtype, batch = rng.choice([F16, BF16, F32]), rng.choice([1, 1, 3])
    rows, inner, columns = (rng.choice([least, 2, 7, 8, 12, 33, 64, 130]) for least in (1, 1, 3))
    swaps, batches = [rng.random() < 0.5 for _ in range(2)], rng.choice([(batch, batch), (1, batch)])
    shapes = [(rows, inner), (inner, columns)]
    factors = [normal((batches[n], *shapes[n][:: -1 if swaps[n] else 1]), dtype, n) for n in range(2)]
    addends = [normal((columns,), dtype, 2), normal((rng.choice([1, batch]), rows, columns), dtype, 3)]
    addends, gelu = [each for each in addends if rng.random() < 0.6], dtype != F32 and rng.random() < 0.4

    def before(r):
        return [transposed(r, x, 0, 2, 1) if swap else x for x, swap in zip(factors, swaps, strict=True)] + addends

    def after(r, *terms):
        total = functools.reduce(r.Add, terms)
        return [r.FastGelu(total) if gelu else total]

    return product_of(before, after)


@pytest.mark.gpu
def test_a_batch_larger_than_a_grids_axis():
    a, b, bias = normal((70_000, 2, 3)), normal((70_000, 3, 4)), normal((4,))

    assert check("cuda", *product_of(lambda r: [a, b, bias], lambda r, y, bias: [r.Add(y, bias)])) == "C"


def run_rows(rows, columns, **attributes):
    op, *inputs = product_of(lambda r: [normal((rows, 8)), normal((8, columns))], **attributes)
    assert_close(run_kernels("emulator", op, inputs), run_numpy(op, inputs))


def time_anew(rows, columns, timed=True):
    library().bridge_warm_libraries(True)
    try:
        run_rows(rows, columns, timed=timed)
    finally:
        library().bridge_warm_libraries(False)


def test_the_heuristics_are_asked_once_for_a_range_of_rows(counts):
    before = counts.heuristics

    for rows in range(257, 321):
        run_rows(rows, 104)

    assert counts.heuristics - before == 2


@pytest.mark.parametrize(
    ("columns", "known", "rows", "timed", "lender"),
    [
        (144, [1024, 4096], 300, True, 1024),
        (152, [256, 512], 300, True, 512),
        (160, [256, 4096], 300, True, 256),
        (168, [1024], 3, True, 1024),
        (176, [128], 300, True, 320),
        (184, [20], 21, True, 21),
        (192, [1024], 300, False, 320),
    ],
)
def test_which_range_a_new_one_takes_its_first_algorithm_from(counts, columns, known, rows, timed, lender):
    for each in known:
        run_rows(each, columns)

    run_rows(rows, columns, timed=timed)

    assert counts.last_rows == lender


def test_a_loan_ends_once_the_thread_has_run_the_ranges_own_algorithm(counts):
    run_rows(1024, 200)
    run_rows(700, 200, timed=True)
    assert counts.last_rows == 1024

    time_anew(3, 208, timed=False)  # It waits for the thread.
    run_rows(700, 200, timed=True)

    assert counts.last_rows == counts.last_background_rows == 704


def test_an_algorithm_that_the_library_refuses_is_not_borrowed(counts, monkeypatch):
    run_rows(512, 224), run_rows(1024, 224)
    monkeypatch.setattr(counts, "rigid_rows", 512)

    run_rows(300, 224, timed=True)

    assert counts.last_rows == 1024


def test_a_capture_borrows_nothing(counts, monkeypatch):
    run_rows(1024, 232)
    start = emulator.Run.__init__
    monkeypatch.setattr(emulator.Run, "__init__", lambda run: start(run) or setattr(run, "stream", 1))
    monkeypatch.setattr(ctypes.c_int.in_dll(emulator.gpu().library, "capturing"), "value", 1)

    run_rows(300, 232, timed=True)

    assert counts.last_rows == 320


def test_warming_borrows_nothing(counts):
    run_rows(1024, 216)

    time_anew(300, 216)

    assert counts.last_rows == 320


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_borrowed_algorithms_are_right_at_any_rows(seed):
    rng = random.Random(seed)
    dtype, inner, columns = [F16, BF16, F32][seed % 3], rng.choice([72, 769, 4096]), rng.choice([8, 251, 1024])
    weight, bias = normal((columns, inner) if seed % 2 else (inner, columns), dtype), normal((columns,), dtype)

    def case(rows):
        x, residual = normal((rows, inner), dtype, 1), normal((rows, columns), dtype, 2)
        return product_of(
            lambda r: [x, transposed(r, weight, 1, 0) if seed % 2 else weight, bias, residual],
            lambda r, *terms: [functools.reduce(r.Add, terms)],
            timed=True,
        )

    for rows in [1100, 2, 33, 2047, 130, 7, 61, 500]:
        assert check("cuda", *case(rows)) == "C"


@pytest.mark.parametrize(("timed", "columns", "expected"), [(True, 112, 2), (False, 120, 0)])
def test_warming_adopts_the_fastest_algorithm_where_timing_is_allowed(counts, timed, columns, expected):
    counts.slow_algorithms = 0b011
    try:
        time_anew(3, columns, timed)
    finally:
        counts.slow_algorithms = 0

    run_rows(3, columns, timed=timed)

    assert counts.last_algorithm == expected


def test_timing_is_tried_again_once_the_card_is_quiet(counts):
    disturbed = ctypes.c_long.in_dll(emulator.gpu().library, "disturbed_timings")
    disturbed.value, counts.slow_algorithms = 41, 0b011  # The first attempt takes 10 rounds of 4 timings.
    try:
        time_anew(3, 128)
        deadline = time.monotonic() + 60
        while disturbed.value and time.monotonic() < deadline:
            time.sleep(0.01)
        time_anew(3, 136)  # Jobs run one at a time.
        run_rows(3, 128, timed=True)
    finally:
        disturbed.value = counts.slow_algorithms = 0

    assert counts.last_algorithm == 2


def test_a_process_and_its_forked_child_end_while_timings_wait():
    program = """if True:
        import ctypes, os, sys
        from ort_ops.runtime.bridge.library import library
        from tests.support import emulator
        from tests.support.products import normal, product_of

        ctypes.c_long.in_dll(emulator.gpu().library, "disturbed_timings").value = 10**6
        library().bridge_warm_libraries(True)
        for rows in range(200, 208):
            op, *inputs = product_of(lambda r: [normal((rows, 8), "f4"), normal((8, 8), "f4")], timed=True)
            emulator.run(op, inputs)
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        library().bridge_warm_libraries(False)
        library().bridge_stop_timing()
        os._exit(0)  # ONNX Runtime's own exit handlers hang in a child.
    """

    subprocess.run([sys.executable, "-c", program], check=True, timeout=60, cwd=Path(__file__).parents[2])
