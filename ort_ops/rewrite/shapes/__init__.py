"""Exact symbolic types, shapes and small contents for the values of a model."""

from ort_ops.rewrite.shapes.facts import Facts
from ort_ops.rewrite.shapes.inference import infer, refresh

__all__ = ["Facts", "infer", "refresh"]
