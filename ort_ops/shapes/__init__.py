"""Exact symbolic types, shapes and small contents for the values of a model."""

from ort_ops.shapes.inference import infer, refresh
from ort_ops.symbolic.facts import Facts

__all__ = ["Facts", "infer", "refresh"]
