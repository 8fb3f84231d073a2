"""`python -m tools.soak malformed` does the same on many more nodes."""

import pytest

from tools.soak import malformed


@pytest.mark.parametrize("first_seed", [0, 400])
def test_a_random_node_gets_an_error_or_one_answer_everywhere(first_seed):
    malformed.check(400, first_seed)
