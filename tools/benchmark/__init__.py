"""The GPU benchmarks: `python -m tools.benchmark --help`."""
