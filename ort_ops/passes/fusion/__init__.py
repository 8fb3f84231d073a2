"""Finds the regions of a model that can run as one kernel, and replaces each by a Fused node."""

from ort_ops.passes.fusion.ort_patterns import left_to_ort, quantised_products
from ort_ops.passes.fusion.pipeline import fuse

__all__ = ["fuse", "left_to_ort", "quantised_products"]
