"""`python -m tools.soak plans` does the same on many more regions."""

import pytest

from tools.soak import large, plans


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_is_right_on_every_shape_that_it_accepts(seed):
    assert plans.check_region(seed) > 0


def test_the_checks_of_large_tensors_pass_on_small_ones(device):
    large.check(1_200_000, device)
