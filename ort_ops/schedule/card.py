"""What a schedule may know of the GPU that it is for."""

from typing import NamedTuple

from ort_ops.indexmap.sizes import Size, is_literal, prefer

# As in memory.cuh.
THREADS = 256
WARP = 32
WARPS = THREADS // WARP
VECTOR_BYTES = 16
SECTOR_BYTES = 32


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    memory_bytes: int


# For work that has no GPU at hand.
H100 = Card(90, 132, 80 << 30)


def aligned(size_bytes: int, *sizes: Size) -> bool:
    """Whether all these addresses or byte counts are known to be multiples of `size_bytes`."""
    return all(is_literal(size, 0) or prefer(size % size_bytes == 0) for size in sizes)
