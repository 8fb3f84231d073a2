"""The numbers and rules of thumb behind the choice of nodes and regions. They change speed, and never a result.

Time is counted in bytes: what an H100's memory, at about 3 TB/s, would move meanwhile.
"""

import math

import onnx_ir as ir

from ort_ops.codegen.kernel import MAX_ARGUMENTS
from ort_ops.shapes import Facts

# A launch, or a stock node, takes about 4 µs.
LAUNCH_BYTES = 12_000_000
INSTRUCTIONS_PER_BYTE = 10
# The price of a byte that one kernel reads again, and so finds in a cache.
CACHED_READ = 0.4
# A thread handles about this many neighbours, and computes once what they share.
LANES = 4
# The extra instructions that a read across the last axis is charged.
STRIDED_READ_INSTRUCTIONS = 40
# A step this cheap that only widens one tensor is computed by its readers, so that the narrow tensor is stored.
TRIVIAL_INSTRUCTIONS = 3
# A shared value that is computed from this many times its own bytes is written as a second output.
WORTH_KEEPING_RATIO = 1.5

# Each index at which a region reads a value computes it again.
MAX_PATHS = 4
MAX_STEPS = 64
# A window repeats the steps before it for each of its elements.
MAX_UNROLLED_STEPS = 256
# The inputs of a Concat, or the outputs of a Split.
MAX_PARTS = 16
MAX_OUTPUTS = 8
MAX_RANK = 8
# Inputs in memory. Each index at which one is read takes up to three arguments an axis: a stride and a divisor's two.
MAX_INPUTS = MAX_ARGUMENTS // (MAX_PATHS * MAX_RANK * 3)

# Below this size only the launch matters: no kernel beats another, and no lifetime counts.
SMALL_BYTES = 256 << 10
# Regions that share no input are launched together only up to this size, as all their tensors then live at once.
UNRELATED_MERGE_BYTES = 16 << 20
# Inlining a value keeps its larger inputs alive instead. Beyond this many bytes, that may last for only so many
# stock kernels.
MAX_HOLD_BYTES = 1 << 20
MAX_HOLD_KERNELS = 6
# Bounds on the search for a merge, which keep the pass linear.
MAX_MERGE_READERS = 32
MAX_MERGE_DISTANCE = 256

# How often a region computes each element of a row that no block holds: for the mean, the variance and the result.
SWEEPS = 3


def read_bytes(reads: float, count: int, bytes_each: float) -> float:
    """The price of `reads` reads, by one kernel, of a tensor of `count` elements."""
    return (min(reads, count) + max(reads - count, 0) * CACHED_READ) * bytes_each


def item_bytes(facts: Facts, value: ir.Value | None) -> float:
    dtype = facts[value].dtype
    return 0 if dtype is None or dtype == ir.DataType.STRING else dtype.itemsize


def value_bytes(facts: Facts, value: ir.Value | None) -> int:
    """At the typical sizes."""
    return int(math.prod(facts[value].guess or ()) * item_bytes(facts, value))
