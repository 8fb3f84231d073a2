"""A plan that is recorded on one shape must be right on every other shape that its guards let through."""

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.plan import signature
from ort_ops.plan.recording import record
from ort_ops.plan.signature import TensorSpec
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.soak.programs import TooLarge, random_call
from tests.support import emulator

_VARIANTS = 60
_REPLAYS = 8


def check(size, first_seed=0):
    replays = 0
    for seed in range(first_seed, first_seed + size):
        try:
            replays += check_region(seed)
        except Exception as error:
            error.add_note(f"The region's seed is {seed}.")
            raise
    return f"{size} random regions gave the twin's results in {replays} replays on other shapes"


class Shapes:
    """A machine that launches nothing, so it shows what a plan accepts without compiling it."""

    def __init__(self):
        self.outputs = {}

    def fits(self, plan, words):
        return plan.replay(words, self, plan.kernels)

    def output(self, position, dtype, shape):
        # The bridge cannot allocate an output again with another shape after a guard has failed.
        assert self.outputs.setdefault(position, (dtype, shape)) == (dtype, shape)
        return signature.ALIGNED_ADDRESS

    def scratch(self, size_bytes=0):
        return signature.ALIGNED_ADDRESS

    mailbox = scratch

    def launch(self, *launch):
        pass

    call = launch

    def wait(self):
        return 0, 0


def check_region(seed):
    groups, op = {}, None
    for variant in range(_VARIANTS):
        try:
            op, inputs = random_call(seed, variant)
        except (TooLarge, InvalidInput):
            continue
        words, machine = words_of(op, inputs), Shapes()
        plan = next((plan for plan in groups if machine.fits(plan, words)), None) or record(op, words, H100)
        groups.setdefault(plan, []).append(inputs)
        check_damaged_sizes(op, inputs, plan, np.random.default_rng([seed, variant]))
    # Compiling is most of the time, so only the plans that fit the most inputs are run.
    filled = [group for plan, group in groups.items() if plan.kernels and len(group) > 1]
    return sum(_check_replays(op, group[: 1 + _REPLAYS]) for group in sorted(filled, key=len)[-2:])


def words_of(op, inputs):
    specs = [x if x is None or n in op.host_inputs else TensorSpec(x.dtype, x.shape) for n, x in enumerate(inputs)]
    return signature.words_of(specs)


def check_damaged_sizes(op, inputs, plan, random):
    """With one size changed, the plan either declines or gives the shapes that the twin gives."""
    position = random.choice([n for n, x in enumerate(inputs) if x is not None])
    x = inputs[position].copy()
    if position in op.host_inputs:
        x.flat[random.integers(x.size)] ^= random.choice([-4, -1, 1, 2, 4])
    else:
        shape = list(x.shape)
        shape[random.integers(x.ndim)] = random.choice([0, 1, 2, 4, 5])
        x = np.zeros(shape, x.dtype)
    damaged, machine = [*inputs[:position], x, *inputs[position + 1 :]], Shapes()
    if not machine.fits(plan, words_of(op, damaged)):
        return
    try:
        expected = run_numpy(op, damaged)
    except InvalidInput as error:
        assert "gather index" in str(error), f"a plan accepts what the twin refuses: {error}"
    else:
        waits = "WhereIndex" in op.program
        assert waits or machine.outputs == {n: (each.dtype, each.shape) for n, each in enumerate(expected)}


def _check_replays(op, group):
    plan, replays = None, 0
    for inputs in group:
        machine = emulator.Run()
        try:
            words = emulator.signature_of(op, inputs)
            if plan is None:
                plan = machine._record(op, words)
            elif machine.replay(plan, words):
                replays += 1
            else:
                continue  # A guard on the count of hits, which the dry run did not have.
            for position, expected in enumerate(run_numpy(op, inputs)):
                np.testing.assert_array_equal(machine.outputs[position].numpy(), expected, strict=True)
        finally:
            machine.gpu.library.emulator_free_all()
    return replays
