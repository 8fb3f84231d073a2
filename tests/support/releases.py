"""What the tests must not ask of an older ONNX Runtime."""

import pytest

from ort_ops import stock_ort


def since(release):
    """Marks a test of what ONNX Runtime has had since then."""
    return pytest.mark.skipif(not stock_ort.is_at_least(release), reason=f"it needs ONNX Runtime {release}")


OLD_ORT = not stock_ort.is_at_least("1.32")
"""Its kernels give wrong shapes for some empty tensors, refuse them, or crash on them."""
