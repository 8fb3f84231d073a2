"""Operators that users write in Python."""
