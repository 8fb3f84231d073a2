"""What a plan may know of the GPU that it is for."""

from typing import NamedTuple


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    memory_bytes: int


# For work that has no GPU at hand.
H100 = Card(90, 132, 80 << 30)
