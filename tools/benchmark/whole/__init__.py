"""Full-size models under varied traffic, and their start-up: the `whole` subcommand."""
