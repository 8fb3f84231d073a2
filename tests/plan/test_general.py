"""General plans. `python -m tools.soak general` takes many more random regions."""

import pytest

from tests.soak import general
from tests.support.kernels import on_kernels


def test_the_plans_of_random_regions_fit_every_valid_call_and_no_other():
    assert sum(general.check_region(seed) for seed in range(40, 56)) > 400


@on_kernels
@pytest.mark.parametrize("seed", [2, 3, 5])
def test_the_plans_of_a_random_region_give_the_twins_results(machine, seed):
    assert general.check_region(seed, machine) > 20
