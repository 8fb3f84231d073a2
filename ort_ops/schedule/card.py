"""What a schedule may know of the GPU that it is for."""

from typing import NamedTuple

from ort_ops.indexmap.sizes import Size, is_literal, prefer

THREADS = 256  # Of a block, unless its kernel says otherwise.
WARP = 32
WARPS = THREADS // WARP
VECTOR_BYTES = 16
SECTOR_BYTES = 32

_SHARED_KILOBYTES = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    memory_bytes: int

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return 1024 * _SHARED_KILOBYTES.get(self.architecture, 99)


# For work that has no GPU at hand.
H100 = Card(90, 132, 80 << 30)


def aligned(size_bytes: int, *sizes: Size) -> bool:
    """Whether all these addresses or byte counts are known to be multiples of `size_bytes`."""
    return all(is_literal(size, 0) or prefer(size % size_bytes == 0) for size in sizes)
