import pytest

from tests.soak import threads


def test_every_run_gets_its_own_result_or_error(device, route):
    threads.check_route(120, device, route)


@pytest.mark.parametrize("device", ["emulator"])
def test_threads_record_and_replay_plans_at_once(device):
    threads.check_route(24, device, "native")
