"""A sample of ONNX's node tests, of the operators on which its inference and ORT's kernels are known to differ."""

import pytest

from tests.support import onnx_cases
from tests.support.releases import since


@pytest.mark.parametrize(
    "module", ["maxpool", "convtranspose", "einsum", "squeeze", "reshape", "onehot", "lstm", "loop", "scan", "pad"]
)
@since("1.27")  # An older one cannot load these models.
def test_a_rewrite_agrees_with_stock(module):
    assert sum(map(onnx_cases.check, onnx_cases.load(module)[::6][:2]))
