"""What every benchmark shares: worker processes, CUDA sessions, clocks and the report."""
