"""Puts one of the five operators in the place of a standard node: whether it can, whether it gains, and the edit."""
