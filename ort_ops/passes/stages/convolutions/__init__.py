"""Turns convolutions into channels-last stages and products.

`lay_out` writes standard nodes only, and weights as nodes on initializers, which ONNX Runtime folds as it loads.
`make_stages` then takes each convolution, with the Transposes that it stands between, and the steps after it.
"""

from ort_ops.passes.stages.convolutions.layout import lay_out
from ort_ops.passes.stages.convolutions.staging import make_stages

__all__ = ["lay_out", "make_stages"]
