"""Turns index maps into CUDA kernels: schedules in kernels/*.cuh, and the thin glue that is generated."""
