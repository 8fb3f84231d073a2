"""What the tests must not ask of an older ONNX Runtime."""

import onnxruntime
from packaging.version import Version

OLD_ORT = Version(onnxruntime.__version__) < Version("1.32")
"""Its kernels give wrong shapes for some empty tensors, refuse them, or crash on them."""
