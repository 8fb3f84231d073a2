"""Fixed costs: the `overheads` and `custom` subcommands."""
