"""Seeded mixtures of types, sizes, masks, caches and corners. Each needs its own kernels, so only a GPU runs them."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest

from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule import tuning
from ort_ops.schedule.card import H100, Card
from tests.support.attention import attention_of, normal, repeat_heads
from tests.support.kernels import run_plans, words_of

MASKS = ("none", "causal", "window", "select", "cap", "bias", "padding", "dense")


def masked(r, scores, kind, present, heads, queries, low):
    keys, number = np.arange(present.shape[-1]), type(low)
    rows = np.arange(len(keys) - queries, len(keys))[:, None]
    if kind == "none":
        return scores
    if kind in ("padding", "dense"):
        return r.Add(scores, np.where(present & (keys <= rows) if kind == "dense" else present, 0, low).astype(number))
    shown = r.And(r.LessOrEqual(keys, rows), present)
    if kind == "select":
        return r.Where(shown, scores, low)
    if kind == "cap":
        scores = r.Mul(r.Tanh(r.Div(scores, number(3))), number(3))
    mask = r.Where(r.And(shown, r.Greater(keys, rows - 70)) if kind == "window" else shown, number(0), low)
    return r.Add(scores, r.Add(normal((heads, queries, len(keys)), number), mask) if kind == "bias" else mask)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_attention_agrees_with_its_twin(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(tuning, "WORTH_A_SURVEY", pick([1, 1, 1 << 20]))
    number = pick([np.float16, np.float16, ml_dtypes.bfloat16, np.float32])
    size = pick([16, 26, 40, 64, 80, 96, 128, 192, 256])
    sizes, batch, heads, group = (size, pick([size, size, 24, 136])), pick([1, 2]), pick([1, 3]), pick([1, 3, 4])
    queries, past = pick([1, 1, 5, 67, 300]), pick([0, 62, 517, 4500])
    q = normal((batch, heads * group, queries, size), number)
    new = [normal((batch, heads, queries, each), number, 1 + n) for n, each in enumerate(sizes)]
    old = [normal((batch, heads, past, each), number, 3 + n) for n, each in enumerate(sizes)]
    pick([q, *new, *[np.empty((1, 1, 1, 2))] * 3])[-1, 0, -1, 1] = np.nan
    present = np.ones((batch, 1, 1, past + queries), bool)
    present[-1, ..., pick([slice(past + queries // 2), slice(past // 2 + 1, None)])] = False
    mask = pick(MASKS), present, heads * group, queries, pick([ml_dtypes.finfo(number).min, number(-np.inf)])

    def operands(r):
        r.Identity(q)
        kept = [r.Concat(*parts, axis=2) for parts in zip(old, new, strict=True)]
        return q, *(repeat_heads(r, x, heads, group, each) for x, each in zip(kept, sizes, strict=True)), *kept

    options = {"scale": size**-0.5, "guarded": pick([False, True]), "written": pick([0, 1, 2, 2])}
    op, *inputs = attention_of(operands, lambda r, scores: masked(r, scores, *mask), **options)
    op = dataclasses.replace(op, tf32=True)
    call = op, words_of(op, inputs), pick([H100, H100, Card(86, 82, 1 << 34)])
    plan = record(*call, choices={key: pick(each) for key, each in record(*call).candidates.items()})

    _, results = run_plans("cuda", op, [plan], inputs)

    assert any(kernel.name.startswith("flash") for kernel in plan.kernels)
    # The twin rounds scores and weights, to 8 bits in bfloat16 and else to 11. The caches are copies.
    tolerances = [8e-2 if number is ml_dtypes.bfloat16 else 1e-2, 0, 0]
    for result, wanted, tolerance in zip(results, run_numpy(op, inputs), tolerances, strict=False):
        np.testing.assert_allclose(result.astype("f"), wanted.astype("f"), 0, tolerance, strict=True)
