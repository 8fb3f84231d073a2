"""The compact set of calls that reaches every schedule."""

import pytest

from tests.soak import schedules
from tests.support.kernels import assert_matches_twin


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(len(schedules.calls())))
def test_every_schedule_is_right_on_a_gpu(number):
    assert_matches_twin("cuda", *schedules.calls()[number])
