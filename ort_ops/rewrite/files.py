"""`save`, which writes a rewritten or restored model with its external data."""

from ort_ops.storage.files import save

__all__ = ["save"]
