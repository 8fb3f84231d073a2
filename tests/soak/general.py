"""General plans must fit every valid call of a random region, give the twin's results, and fit no invalid call."""

import math

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.sizes import ARITHMETIC, Code
from ort_ops.ops.base import HostValue
from ort_ops.plan.description import Description, variable
from ort_ops.plan.general import general_plans
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.soak.plans import Shapes, check_damaged_sizes
from tests.soak.programs import TooLarge, random_call
from tests.support.kernels import run_plans, words_of

_VARIANTS = 30


def check(size, first_seed=0, machine="emulator"):
    calls = 0
    for seed in range(first_seed, first_seed + size):
        try:
            calls += check_region(seed, machine)
        except Exception as error:
            error.add_note(f"The region's seed is {seed}.")
            raise
    return f"general plans of {size} random regions gave the twin's results in {calls} calls"


def described(op, calls, proven=True):
    """What all the calls have in common, or only their types and ranks. The first call has the typical values."""
    symbols = {}

    def dim(values, is_word):
        if not proven:
            symbols[len(symbols)] = variable(len(symbols), values[0] if is_word else max(values[0], 1), is_word)
            return symbols[len(symbols) - 1]
        if len(set(values)) == 1:
            return values[0]
        factor = math.gcd(*values)
        key = tuple(value // factor for value in values)
        return factor * symbols.setdefault(key, variable(len(symbols), key[0] or int(not is_word), min(key) < 0))

    def describe(position, arrays):
        if position not in op.host_inputs:
            return Description(
                arrays[0].dtype, tuple(dim(each, False) for each in zip(*(x.shape for x in arrays), strict=True))
            )
        words = zip(*(HostValue.of(x).words for x in arrays), strict=True)
        return Description(arrays[0].dtype, arrays[0].shape, tuple(dim(each, True) for each in words))

    return [None if each[0] is None else describe(n, each) for n, each in enumerate(zip(*calls, strict=True))]


def assert_within_int64(plan, words):
    """Python's integers take what would fail the plan in the bridge."""
    values = []
    for code, literal, registers in plan.instructions:
        operands = [values[register] for register in registers]
        if code in ARITHMETIC:
            assert operands[0] > 0 or code not in (Code.LOG2_CEILING, Code.RECIPROCAL)
            values.append(ARITHMETIC[code](*operands))
        else:
            values.append(words[literal] if code is Code.WORD else literal if code is Code.CONSTANT else 0)
        assert -(2**63) <= values[-1] < 2**63


def check_region(seed, machine=None):
    """Without a machine nothing is compiled, and only the outputs' shapes are checked."""
    op, calls = None, []
    for variant in range(_VARIANTS):
        try:
            op, inputs = random_call(seed, variant)
            calls.append(inputs)
        except (TooLarge, InvalidInput):
            continue
    if not calls:
        return 0
    check_calls(op, calls, general_plans(op, described(op, calls, proven=seed % 2), H100), machine)
    # Two calls have much in common by chance, which gives descriptions with constants, multiples and equal sizes.
    check_calls(op, calls[-2:], general_plans(op, described(op, calls[-2:]), H100), machine)
    return len(calls)


def check_calls(op, calls, plans, machine):
    """Checks every plan that fits a call, and returns the place of the first for each."""
    places = []
    for number, inputs in enumerate(calls):
        expected, words, dry = run_numpy(op, inputs), words_of(op, inputs), Shapes()
        fitting = [plan for plan in plans if dry.fits(plan, words)]
        assert plans[-1] in fitting, f"the last general plan does not fit {words}"
        places.append(plans.index(fitting[0]))
        for plan in fitting:
            assert_within_int64(plan, words)
            check_damaged_sizes(op, inputs, plan, np.random.default_rng(number))
            if machine:
                for got, wanted in zip(run_plans(machine, op, [plan], inputs)[1], expected, strict=True):
                    if "Softmax" in op.program:  # Its sums run in another order. The others add whole numbers.
                        np.testing.assert_allclose(got, wanted, 1e-5, strict=True)
                    else:
                        np.testing.assert_array_equal(got, wanted, strict=True)
        if "WhereIndex" not in op.program:
            assert dry.outputs == {position: (each.dtype, each.shape) for position, each in enumerate(expected)}
    return places
