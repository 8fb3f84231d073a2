"""The C bridge of the native route, and its Python side."""
