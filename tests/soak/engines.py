"""Random models run as engines, from threads, over sizes that recur, grow and are new. Memory stays flat."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from ort_ops import stock_ort
from ort_ops.cuda import preparation
from tests.soak import memory
from tests.support import emulated, engines, models

_THREADS = 3


def random_model(seed):
    """Each value is [n, m] or, if `turned`, [m, n], and holds small whole numbers, so that every result is exact."""
    pick, scope, lines = random.Random(seed), [("x", False)], []
    for y in (f"v{number}" for number in range(pick.randint(4, 14))):
        x, turned = pick.choice(scope[-3:])
        like = pick.choice([name for name, its in scope if its == turned])
        axis, measured = pick.choice(["zero", "one"]), pick.choice(scope)
        sizes = f"{y}a = Shape<end = 1>({measured[0]}) {y}b = Shape<start = 1>({measured[0]})"
        text, turned = pick.choice(
            [
                (f"{y}r = ReduceMax({x}, {axis}) {y}t = Sub({like}, {y}r)", turned),
                (f"{y}r = ReduceSum({x}, {axis}) {y}t = Add({x}, {y}r)", turned),
                (f"{y}r = Squeeze({axis}) {y}t = CumSum({x}, {y}r)", turned),
                (f"{y}t = Transpose({x})", not turned),
                (f"{y}a = Transpose({x}) {y}b = MatMul({like}, {y}a) {y}t = MatMul({y}b, {x})", turned),
                (f"{y}a = Add({x}, {like}) {y}t = Shrink({y}a)", turned),  # It stays stock.
                (f"{y}a = NonZero({x}) {y}b = Size({y}a) {y}c = Cast<to = 1>({y}b) {y}t = Sub({x}, {y}c)", turned),
                (f"{sizes} {y}s = Concat<axis = 0>({y}b, {y}a) {y} = Reshape({x}, {y}s)", not measured[1]),
                (f"{y}a = Concat<axis = 0>({x}, {like}) {y}t = Slice({y}a, one, far, zero, two)", turned),
            ]
        )
        lines.append(text if "Reshape" in text else f"{text} {y} = Mod<fmod = 1>({y}t, seven)")
        scope.append((y, turned))
    outputs = dict([*pick.sample(scope[1:], 2), scope[-1]])
    declared = ", ".join(f"float[{'m, n' if turned else 'n, m'}] {name}" for name, turned in outputs.items())
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {999}, float seven = {7}"
    return models.parse(f"g (float[n, m] x) => ({declared}) <{constants}> {{ {' '.join(lines)} }}")


def check_model(seed, providers, runs):
    """Returns the number of its engines."""
    model = random_model(seed)
    session = engines.session_of(model, providers, specialise=providers != models.CPU)
    stock = models.plain_session(model, optimise=False)

    def work(thread):
        draw = np.random.default_rng([seed, thread])
        for turn in range(runs):
            shape = [(5, 8), (2 + turn % 30, 4), tuple(draw.integers(1, 17, 2))][(thread + turn // 20) % 3]
            feeds = {"x": draw.integers(-3, 4, shape).astype(np.float32)}
            for got, wanted in zip(session.run(None, feeds), stock.run(None, feeds), strict=True):
                np.testing.assert_array_equal(got, wanted, f"seed {seed}, shape {shape}", strict=True)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))
    return len(session.report.engines)


def check(size, device):
    """On the CPU, the engines run on the twins."""
    with emulated.providers_of("cuda" if device == "cuda" else "emulator") as providers:
        if device == "cpu":
            with (
                mock.patch("ort_ops.runtime.nodes.gpu_for", lambda node: None),
                mock.patch.object(preparation, "prepare", lambda *_: preparation.Prepared()),
            ):
                count = sum(check_model(seed, providers, 2) for seed in range(size))
        else:
            count = sum(check_model(seed, providers, 60 if device == "cuda" else 3) for seed in range(size))
    assert count >= size // 2
    return f"{size} random models, with {count} engines, gave stock's results on {device}"


def check_memory(size, device):
    """One run in fifty fails."""
    model = engines.model_of(engines.CHAIN.replace("[n, m] x", "[n, m] x, float[j] w").replace("(c, x)", "(c, w)"))
    with emulated.providers_of("cuda" if device == "cuda" else "emulator") as providers:
        session = engines.session_of(model, providers)
        shapes = [(1 + turn * 7 % 200, 1 + turn % 13) for turn in range(min(size // 4, 3000))]

        def run(turn):
            shape = shapes[turn // 3 % len(shapes)] if turn else (200, 13)
            feeds = {"x": np.ones(shape, np.float32), "w": np.ones(shape[1] + 2 * (turn % 50 == 49), np.float32)}
            if turn % 50 == 49 and shape[1] > 1:
                with pytest.raises(stock_ort.ERRORS, match="do not broadcast"):
                    session.run(None, feeds)
            else:
                session.run(None, feeds)

        return f"on {device}, {size} runs of {len(set(shapes))} shapes: {memory.flat(run, size, size // 2, device)}"
