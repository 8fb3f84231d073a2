"""Lets `python -m ort_ops.cli` stand for `ort-ops`."""

from ort_ops.cli import main

main()
