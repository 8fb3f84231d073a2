"""Schedules: values that say how each output is computed, and the choice among them. `codegen` writes their code."""
