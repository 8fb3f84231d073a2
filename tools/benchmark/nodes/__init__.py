"""One node at a time: the `kernels`, `sweep` and `sizes` subcommands."""
