"""Checks that need a GPU or minutes. Each returns one line that says what held, or raises."""
