"""Turns a model of native nodes into its form for the extensions route, and back."""

from ort_ops.passes.extensions.wrapping import to_extensions, to_native

__all__ = ["to_extensions", "to_native"]
