"""With no Python to fall back on, every valid call must have a plan, and every other its message."""

import tempfile
from pathlib import Path

import numpy as np

from ort_ops.errors import InvalidInput, NeedsPython
from ort_ops.indexmap.sizes import ARITHMETIC, Code
from ort_ops.plan.complete import HOLE, complete
from ort_ops.plan.recording import record
from ort_ops.schedule.card import H100
from tests.soak import engines, general
from tests.soak.plans import Shapes, words_of
from tests.soak.programs import TooLarge, random_call
from tests.support import compiled, models

_GUARDS = {
    Code.EXPECT_EQUAL: int.__eq__,
    Code.EXPECT_UNEQUAL: int.__ne__,
    Code.EXPECT_LESS: int.__lt__,
    Code.EXPECT_NOT_LESS: int.__ge__,
}


def check_regions(size, first_seed=0):
    counts = np.zeros(3, int)
    for seed in range(first_seed, first_seed + size):
        try:
            counts += _check_region(seed)
        except Exception as error:
            error.add_note(f"The region's seed is {seed}.")
            raise
    valid, refused, alike = counts
    assert valid and 2 * alike > refused
    return f"{size} random regions had a plan for {valid} calls, and refused {refused}, {alike} in Python's very words"


def _check_region(seed):
    calls, random = [], np.random.default_rng(seed)
    for variant in range(12):
        try:
            op, inputs = random_call(seed, variant)
            calls.append(inputs)
        except (TooLarge, InvalidInput):
            continue
    try:
        plans, as_described, refusals = complete(op, general.described(op, calls, False), H100) if calls else [()] * 3
    except NeedsPython:
        return 0, 0, 0
    counts = [0, 0, 0]
    for words in (words_of(op, each) for inputs in calls for each in (inputs, _damaged(op, inputs, random))):
        assert Shapes().fits(as_described, words)
        fits = any(Shapes().fits(plan, words) for plan in plans)
        message = next(filled for each in refusals if (filled := _message(each, words)) is not None)
        try:
            record(op, words, H100)
        except InvalidInput as error:
            # Of two faults in one step, a trace for any size may meet the other first.
            assert not fits and message.split(",")[0] == str(error).split(",")[0], (words, message, str(error))
            counts[2] += message == str(error)
        else:
            assert fits and not message, (words, message)
        counts[not fits] += 1
    return counts


def _damaged(op, inputs, random):
    position = random.choice([n for n, x in enumerate(inputs) if x is not None and x.ndim])
    x = inputs[position].copy()
    if position in op.host_inputs:
        x.flat[random.integers(x.size)] ^= random.choice([-4, -1, 1, 2, 4])
    else:
        shape = list(x.shape)
        shape[random.integers(x.ndim)] = random.choice([0, 1, 2, 4, 5])
        x = np.zeros(shape, x.dtype)
    return [*inputs[:position], x, *inputs[position + 1 :]]


def _message(refusal, words):
    """None if a guard fails. The GPU answers zero."""
    values = []
    for code, literal, registers in refusal.plan.instructions:
        operands = [values[register] for register in registers]
        if code in _GUARDS and not _GUARDS[code](*operands):
            return None
        value = literal if code is Code.CONSTANT else int(words[literal]) if code is Code.WORD else 0
        values.append(ARITHMETIC[code](*operands) if code in ARITHMETIC else value)
    texts = refusal.message.split(HOLE)
    return "".join(f"{text}{number}" for text, number in zip(texts, [*operands, ""], strict=True))


def check_models(size, device):
    """By the library, and by the bodies alone."""
    machine = "cuda" if device == "cuda" else "emulator"
    for seed in range(size):
        model, draw = engines.random_model(seed), np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as scratch:
            compiled.compiled(model, folder := Path(scratch, "out"), machine, specialise=seed % 4 == 3)
            sessions = compiled.session_on(machine, folder), models.plain_session(folder / "model.onnx")
        stock = models.plain_session(model, optimise=False)
        for shape in [(5, 8), (1, 1), (1, 16), (16, 1), *draw.integers(1, 17, (4, 2))]:
            feeds = {"x": draw.integers(-3, 4, shape).astype(np.float32)}
            for session in sessions:
                for got, wanted in zip(session.run(None, feeds), stock.run(None, feeds), strict=True):
                    np.testing.assert_array_equal(got, wanted, f"seed {seed}, shape {shape}", strict=True)
    return f"{size} random models gave stock's results from their compiled folders, on the {machine}"
