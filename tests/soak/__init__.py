"""Checks that the suite runs briefly, and `python -m tools.soak` at length."""
