"""Tensors as maps from an output index to a scalar expression, and the sizes that those maps are built from."""
