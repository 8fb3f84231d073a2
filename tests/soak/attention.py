"""Calls that reach every kernel of attention. Unlike the other schedules, these depend on the card, and they round."""

import dataclasses

import numpy as np

from ort_ops.plan.recording import record
from ort_ops.schedule.card import Card
from tests.support.attention import attention_of
from tests.support.kernels import words_of

NAMES = ("flash", "merge", "survey")


def _call(queries, keys, size, dtype):
    arrays = [np.empty((1, 2, length, size), dtype) for length in (queries, keys, keys)]
    shown = np.ones((queries, keys), bool)
    op, *inputs = attention_of(lambda r: arrays, lambda r, x: r.Where(shown, x, dtype(-np.inf)), guarded=True)
    return dataclasses.replace(op, tf32=True), inputs


def kernels(architecture):
    calls = [_call(2000, 2000, 64, np.float16), _call(1, 500, 128, np.float16), _call(1, 9000, 256, np.float32)]
    plans = (record(op, words_of(op, inputs), Card(architecture, 48, 8 << 30)) for op, inputs in calls)
    return {kernel.source for plan in plans for kernel in plan.kernels}
