"""`python -m tools.soak plans` does the same on many more regions."""

import pytest

from ort_ops.errors import DeviceError
from ort_ops.indexmap.sizes import Traced, value_of
from tests.soak import large, plans


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_is_right_on_every_shape_that_it_accepts(seed):
    assert plans.check_region(seed) > 0


def test_the_checks_of_large_tensors_pass_on_small_ones(device):
    large.check(1_200_000, device)


def test_a_planted_weak_guard_is_caught(monkeypatch):
    def equal_without_a_guard(size, other):
        return isinstance(other, int | Traced) and size.value == value_of(other)

    monkeypatch.setattr(Traced, "__eq__", equal_without_a_guard)
    with pytest.raises((AssertionError, DeviceError)):
        plans.check_region(1)
