"""Writes schedules as CUDA kernels: loops in kernels/*.cuh, and the thin glue that is generated."""
