"""The stored graphs beside stock ORT: the `models` subcommand."""
