"""The fused attention kernels, beside the twin, which rounds each step as stock ONNX Runtime does."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest

from ort_ops.cuda import compiler
from ort_ops.plan.description import Description, variable
from ort_ops.plan.general import general_plans
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule import tuning
from ort_ops.schedule.card import H100, Card
from tests.support.attention import attention_of, normal, repeat_heads, split_heads
from tests.support.kernels import on_kernels, run_plans, words_of

HALF, BRAIN, SINGLE = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))
# Results are below 4, and the twin rounds scores and weights to 11 or 8 bits.
TOLERANCE = {HALF: 6e-3, SINGLE: 6e-3, BRAIN: 5e-2}
A100 = Card(80, 108, 40 << 30)


@pytest.fixture(autouse=True)
def _treat_small_calls_as_large(monkeypatch):
    monkeypatch.setattr(tuning, "WORTH_A_SURVEY", 1)
    monkeypatch.setattr(tuning, "SHORT_KEYS", 64)


class Layer:
    """Grouped heads that lie side by side in memory. Tests change the arrays before they run it."""

    def __init__(self, batch, queries, keys, *, heads=1, group=2, size=32, value_size=None, dtype=HALF):
        self.heads, self.group, self.size, self.dtype = heads, group, size, dtype
        self.q = normal((batch, queries, heads * group * size), dtype, 1)
        self.k = normal((batch, keys, heads * size), dtype, 2)
        self.v = normal((batch, keys, heads * (value_size or size)), dtype, 3)
        self.present = np.ones((batch, 1, 1, keys), bool)
        self.query_positions, self.key_positions = np.arange(keys - queries, keys)[:, None], np.arange(keys)

    def operands(self, r):
        sizes = [(x, x.shape[-1] // self.heads) for x in (self.k, self.v)]
        shared = (repeat_heads(r, split_heads(r, x, size), self.heads, self.group, size) for x, size in sizes)
        return split_heads(r, self.q, self.size), *shared

    def visible(self, r):
        return r.And(r.LessOrEqual(self.key_positions, self.query_positions), self.present)

    def causal(self, r, scores, low=None):
        low = ml_dtypes.finfo(self.dtype).min if low is None else low
        return r.Add(scores, r.Where(self.visible(r), self.dtype.type(0), self.dtype.type(low)))

    def build(self, scores=None, **options):
        op, *inputs = attention_of(self.operands, scores, scale=self.size**-0.5, **options)
        return dataclasses.replace(op, tf32=True), inputs


def on_a_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


def check(machine, op, inputs, card=H100, plans=None):
    """Returns the schedules of the plan that ran, and its first output."""
    plans = plans or [record(op, words_of(op, inputs), card)]
    number, (result, *others) = run_plans(machine, op, plans, inputs)
    wanted, *wanted_others = run_numpy(op, inputs)
    np.testing.assert_allclose(result.astype("f"), wanted.astype("f"), 0, TOLERANCE[result.dtype], strict=True)
    for got, expected in zip(others, wanted_others, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    return [kernel.name.rpartition("_")[0] for kernel in plans[number].kernels], result


@on_kernels
def test_a_causal_mask_with_padding_is_surveyed(machine):
    layer = Layer(2, 70, 270)
    layer.present[1, ..., 100:] = False

    assert check(machine, *layer.build(layer.causal, guarded=True))[0] == ["survey", "flash"]


@on_kernels
def test_rows_that_the_lowest_number_masks_wholly_see_every_key(machine):
    layer = Layer(2, 30, 270)
    layer.present[0, ..., :250] = layer.present[1] = False

    _, result = check(machine, *layer.build(layer.causal, guarded=True))

    np.testing.assert_allclose(result[1, 0, 0], layer.v[1].astype("f").mean(0), atol=1e-3)


@on_kernels
def test_a_mask_for_each_head_may_hold_the_lowest_float32(machine):
    layer, shown = Layer(1, 70, 130, dtype=SINGLE), np.ones((2, 70, 1), bool)
    shown[1, 3] = False

    _, result = check(machine, *layer.build(lambda r, x: r.Where(shown, x, np.finfo(SINGLE).min)))

    np.testing.assert_allclose(result[0, 3, 1], layer.v[0].mean(0), atol=1e-3)


@pytest.mark.parametrize(("machine", "guarded"), [("emulator", False), on_a_gpu(False), on_a_gpu(True)])
def test_rows_that_minus_infinity_masks_wholly_are_nan_unless_guarded(machine, guarded):
    layer = Layer(2, 30, 270)
    layer.present[0, ..., :260] = False

    _, result = check(machine, *layer.build(functools.partial(layer.causal, low=-np.inf), guarded=guarded))

    np.testing.assert_array_equal(result[0, :20], 0 if guarded else np.nan)


@on_kernels
@pytest.mark.parametrize(
    ("where", "value"), [("q", np.nan), ("k", np.nan), ("v", np.nan), ("v", np.inf), ("kv", np.nan)]
)
def test_a_nan_counts_even_behind_the_mask(machine, where, value):
    layer = Layer(2, 20, 270)
    layer.present[..., 100:] = False
    for name in where:
        getattr(layer, name)[1, -1, 3] = value

    _, result = check(machine, *layer.build(layer.causal, guarded=True))

    assert np.isnan(result).any() == ("v" in where)


@on_kernels
@pytest.mark.parametrize("jump", [3, 12, 200])
def test_later_keys_may_score_far_higher(machine, jump):
    layer = Layer(2, 20, 400)
    layer.q[:], layer.k[:] = 0, 0
    layer.q[..., ::32], layer.k[:, 150:, 0], layer.k[:, 300:, 0] = 4, jump, 2 * jump

    check(machine, *layer.build(layer.causal, guarded=True))


@on_kernels
def test_long_rows_take_several_windows_and_no_marks(machine, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_MARKED_KEYS", 1000)
    monkeypatch.setattr(tuning, "UNSHARED_KEYS", 5000)
    layer = Layer(2, 18, 2200)
    layer.present[..., 70:2000] = False

    check(machine, *layer.build(layer.causal, guarded=True))


@on_kernels
def test_a_cap_and_a_bias_for_each_head_go_with_a_selecting_mask(machine):
    layer = Layer(1, 50, 201, heads=2, size=80, value_size=40, dtype=BRAIN)
    bias = normal((4, 50, 201), BRAIN)

    def scores(r, product):
        capped = r.Mul(r.Tanh(r.Div(product, BRAIN.type(2))), BRAIN.type(2))
        return r.Where(layer.visible(r), r.Add(capped, bias), ml_dtypes.finfo(BRAIN).min)

    layer.present[..., :160] = False
    assert check(machine, *layer.build(scores))[0] == ["survey", "flash"]


@on_kernels
def test_other_cards_take_heads_of_any_size(machine):
    layer = Layer(1, 20, 70, size=20)

    assert check(machine, *layer.build(), card=A100)[0] == ["flash"]


def test_float32_is_exact_unless_tf32_is_allowed():
    op, inputs = Layer(1, 20, 150, dtype=SINGLE).build()
    plan = record(dataclasses.replace(op, tf32=False), words_of(op, inputs), H100)

    assert not any("flash" in kernel.name for kernel in plan.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [7, 16])
def test_many_short_sequences(length):
    layer = Layer(300, length, 3 * length)

    assert check("cuda", *layer.build(layer.causal, guarded=True))[0] == ["flash"]


def decoder(past, heads=2, size=32, dtype=HALF):
    layer = Layer(1, 1, 1, heads=heads, group=4, size=size, dtype=dtype)
    old_keys, old_values = (normal((1, heads, past, size), dtype, seed) for seed in (4, 5))
    mask = np.where(normal((1, 1, 1, past + 1)) < 1, 0, -65504).astype(dtype)

    cosines, sines = normal((2, size), dtype)

    def operands(r):
        new = split_heads(r, layer.k, size)
        low, high = r.Slice(new, [0], [size // 2], [3]), r.Slice(new, [size // 2], [size], [3])
        rotated = r.Sub(r.Mul(new, cosines), r.Mul(r.Concat(high, r.Neg(low), axis=3), sines))
        keys = r.Concat(old_keys, r.Add(rotated, sines), axis=2)
        values = r.Concat(old_values, split_heads(r, layer.v, size), axis=2)
        shared = (repeat_heads(r, each, heads, 4, size) for each in (keys, values))
        return split_heads(r, layer.q, size), *shared, keys, values

    op, *inputs = attention_of(operands, lambda r, x: r.Add(x, mask), scale=size**-0.5, guarded=True, written=2)
    return dataclasses.replace(op, tf32=True), inputs


def plans_for(op, inputs, free):
    """General plans, in which each size that `free` has a function for is that function of one variable."""
    length = variable(0, 100)
    dims = [None if x is None else [free[size](length) if size in free else size for size in x.shape] for x in inputs]
    return general_plans(op, [each and Description(x.dtype, tuple(each)) for x, each in zip(inputs, dims)], H100)  # noqa: B905


@on_kernels
def test_decoding_writes_the_cache_in_the_same_launch_at_any_length(machine):
    plans = plans_for(*decoder(77), {77: lambda n: n, 78: lambda n: n + 1})

    for past in (3, 1100):
        assert check(machine, *decoder(past), plans=plans)[0] == ["flash"]


@on_kernels
def test_one_general_plan_takes_any_length(machine):
    def built(queries, keys):
        layer = Layer(1, queries, keys, group=1)
        op, *inputs = attention_of(lambda r: [x[:, None] for x in (layer.q, layer.k, layer.v)], scale=0.2)
        return op, inputs

    plans = plans_for(*built(77, 99), {77: lambda _: variable(1, 77), 99: lambda n: n})

    for sizes in [(1, 1), (130, 67), (5, 0), (0, 5)]:
        assert check(machine, *built(*sizes), plans=plans)[0] == ["flash"]


@pytest.mark.parametrize("architecture", [80, 86, 90, 120])
@pytest.mark.parametrize("dtype", [HALF, SINGLE])
@pytest.mark.parametrize("queries", [1, 12, 300])
def test_every_head_size_fits_the_shared_memory(architecture, dtype, queries):
    card = Card(architecture, 48, 8 << 30)
    for size in (128, 256):
        op, inputs = Layer(1, queries, 300, size=size, dtype=dtype).build()
        launches = []
        machine = type("Machine", (), {"output": lambda *_: 256, "scratch": lambda *_: 256})()
        machine.launch = lambda _function, _blocks, _threads, shared_bytes, _words: launches.append(shared_bytes)  # noqa: B023
        plan = record(op, words := words_of(op, inputs), card)

        assert plan.replay(words, machine, plan.kernels)
        assert 0 < max(launches) <= card.shared_bytes


@on_kernels
def test_heads_that_fill_the_shared_memory_still_write_their_cache(machine):
    check(machine, *decoder(20, heads=1, size=256, dtype=SINGLE), card=Card(86, 82, 24 << 30))


@pytest.mark.gpu
def test_a_rotated_bfloat16_key_has_the_bits_of_separate_steps():
    check("cuda", *decoder(20, size=128, dtype=BRAIN))


def test_it_compiles_for_a_card_with_no_hopper_instructions():
    op, inputs = decoder(300)
    (kernel,) = record(op, words_of(op, inputs), Card(120, 48, 8 << 30)).kernels

    assert "__cluster_dims__" in kernel.source
    assert compiler.cubin(kernel.source, 120)


@on_kernels
def test_without_clusters_another_launch_merges_long_rows(machine):
    assert check(machine, *decoder(900, heads=1), card=A100)[0] == ["flash", "merge"]


@pytest.mark.gpu
@pytest.mark.parametrize("card", [H100, A100])
@pytest.mark.parametrize("queries", [1, 333])
@pytest.mark.parametrize(
    ("dtype", "size"), [(HALF, 16), (BRAIN, 48), (HALF, 64), (HALF, 96), (BRAIN, 128), (HALF, 256), (SINGLE, 64)]
)
def test_head_sizes_on_a_gpu(card, queries, dtype, size):
    layer = Layer(2, queries, 1100, heads=2, size=size, dtype=dtype)
    layer.present[1, ..., 600:] = False

    check("cuda", *layer.build(layer.causal, guarded=True), card=card)
