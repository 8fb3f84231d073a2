"""Attention as a stage: expansions of the operators that hide it, and the pass that finds it by its structure."""
