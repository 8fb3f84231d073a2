"""The `ort-ops` command."""

from ort_ops.cli.commands import main

__all__ = ["main"]
