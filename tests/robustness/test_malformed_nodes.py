"""`python -m tools.soak malformed` does the same on many more nodes."""

import pytest

from tests.soak import malformed
from tests.support import models


@pytest.mark.parametrize("first_seed", [0, 250])
def test_a_random_node_gets_an_error_or_one_answer_everywhere(first_seed):
    malformed.check(250, first_seed)


def test_a_tensor_is_not_taken_for_an_empty_list(device):
    text = "g (float[N] x) => (float[M] y) { y = ort_ops.Tile<repeats = int64[1] {2}>(x) }"
    with pytest.raises(Exception, match="the attribute 'repeats' is a tensor"):
        models.Library(device).session(models.parse(text, imports=', "ort_ops" : 1'))
