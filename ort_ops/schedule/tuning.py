"""The numbers behind the default schedules. They change speed, and never a result. They were fitted on an H200."""

from ort_ops.schedule.card import THREADS, Card

_FITTED_MULTIPROCESSORS = 132

# What fills that card. `filling` scales them to another.
ENOUGH_THREADS = 1 << 16  # Of a reduction across memory.
ENOUGH_ROWS = 2048  # A long row gets one block. With fewer rows, they are cut into pieces.
ENOUGH_WARPS = 8192  # Of a periodic copy, which takes fewer steps a warp to have them.
ENOUGH_BLOCKS = 1056  # Of a compaction.


def filling(card: Card, fitted: int) -> int:
    return max(fitted * card.multiprocessors // _FITTED_MULTIPROCESSORS, 1)


# Pointwise work.
VECTOR_ITEMS = (2, 4, 1)  # Vectors a thread. Two beat four by 1 to 3%, and eight by up to 6%.
WORTH_NARROWER_VECTORS = 1 << 20  # Below this many elements, they gain too little to pay for compiling them.
MOST_UNROLLED_NODES = 768  # A longer kernel takes seconds to compile, and is bound by its arithmetic anyway.
FAR_REPEAT_BYTES = 8 << 20  # An input this large has left the L2 cache when it is repeated, unless blocks interleave.
# A transposed tile fits in the registers at 8 by 8 with so few loads, and at 4 by 4 with so few nodes.
LOADS_OF_A_LARGE_TILE = 2
NODES_OF_A_MEDIUM_TILE = 128

# Reductions along memory.
ROW_ELEMENTS = (16, 32, 64)  # How many a thread may hold, least first. More would spill out of its registers.
LONGEST_HELD_ROW = ROW_ELEMENTS[-1] * THREADS
WORTH_A_CLOSER_FIT = 1 << 22  # Below this many elements, another kernel gains too little to pay for compiling it.
NARROW_ROW_ITEMS = (16, 8, 24)  # The most single elements that a thread holds of a row that is fitted exactly.
RARELY_SWEPT_ELEMENTS = 4  # A sweep of 16 takes three times as long to compile.
PIECES = (8192, 4096, 16384)  # Elements in a piece of a long row.

# Reductions across memory.
COLUMN_ITEMS = 4
SHORTEST_PART = 32  # Columns a thread. This many keep the partial results small beside the input,
LONGEST_PART = 1024  # and this few keep a sum's rounding errors small.

# Running sums. These are estimates from the bytes that must be in flight, and were not fitted.
ENOUGH_SCAN_THREADS = 1 << 17
SCAN_ITEMS = (4, 8)  # Vectors a thread in one sweep. Single elements take the second.
SCAN_COLUMNS = 8  # That a warp has side by side: a cache line of vectors, or a sector of single elements.
FEWEST_SCAN_PIECES = 4
UNCUT_SCAN_SWEEPS = 8  # These take about as long as a second launch.

# Bands.
FEW_BANDS = 64  # The table of more overflows the cache that arguments are read through.
NARROW_BAND_BYTES = 128  # Bands narrower on average waste too much of each sector when they are read directly.
NARROW_PACKED_BAND_BYTES = 32  # Staging costs more for each byte when it has to pack them.
LONGEST_STAGED_ROW_BYTES = 8192
STAGE_BYTES = 16384
BANDS_OF_A_SMALL_STAGE = 16  # Each band costs its set-up once a tile, so more bands get a larger one.
LARGE_STAGE_BYTES = 41984
DEALT_BAND_UNITS = 24  # Bands of more units on average are copied or spliced faster.
DEALT_STAGE_BYTES = (20480, 36864, 57344)  # These were fitted on an H100.
DIRECT_SHARE_BYTES = 4096  # A tile gives each band about this much, so that few warps have a partly filled chunk.
DIRECT_VECTORS, DIRECT_WORDS = 4, 8  # Items a thread, of 16 bytes and of fewer.

# Strided copies. Items a thread, and the most steps for three axes, by pattern and unit. More steps cost locality in
# memory, and save set-up, of which more axes need more.
PERIODIC_WORK = {("Shuffled", 1): (1, 8), ("Gathered", 1): (4, 24), ("Gathered", 2): (8, 6), ("Gathered", 4): (8, 4)}
LONG_RUN_BYTES = 1024  # Plain vectors copy such runs of words faster.
STRETCH = 16384  # A periodic copy leaves its fast path once in this many elements, at the least.
SPLICED_ITEMS = (2, 1, 4)
SMALLEST_SPLICED_BYTES = 32768  # A spliced copy leaves its fast path at both ends of its input, so too often in less.

# OneHot and WhereIndex.
INDEX_ITEMS = 4
NEAR_TILES = 64  # That run together along the columns, and complete each other's sectors while those are cached.
HITS_A_BLOCK = 2048  # A sparse span is so little work that a block takes several, until it has about this many hits.

# Attention.
LARGEST_GROUP = 128  # Of the heads of queries that are found to share their keys.
FEW_ATTENTION_ROWS = 32  # For one head of keys. So few leave warps idle, unless those share the keys.
UNSHARED_KEYS = 768  # One block is through these in about the time of the launch that would join several.
MOST_KEY_SHARES = 64
WORTH_A_SURVEY = 1 << 20  # Scores. With fewer, computing the mask for each takes less time than another launch.
MOST_MARKED_KEYS = 8192  # Marks take memory for every query and key. Longer rows have few tiles that would use them.
EVEN_KEYS = 512  # With so few, it matters more that blocks which share them run together than which come first.
SECTION_BYTES = 16 << 20  # Keys and values that stay in the L2 cache together.
SHORT_KEYS = 256  # With so few, and few rows, latency is all that counts.
CLUSTERED_KEYS = 4096  # More are worth more blocks than a cluster has, and a launch to join them.

# Matrix products of few rows, fitted on an H100.
MOST_PLAIN_ROWS = 8  # For the ordinary cores. Tensor cores are faster from two rows, where they can be used.
PLAIN_BLOCKS = 1.4  # For each multiprocessor. Tiles are the widest that give so many.
PLAIN_LOADS = 8, 16  # That a thread has in flight: usually, and where that is all it has to read.
TENSOR_ROWS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)  # A tiling is chosen for each of these ranges.
NORM_THREADS = 128
HELD_STEPS = 64  # Times rows. With more, each block takes longer over the prologue than a launch of its own does.
RING_BYTES = 128 << 10  # Of weights on their way to one multiprocessor.
SUMS_OF_A_PAIRED_BLOCK = 1024  # With more, two blocks do not fit in the registers.
# Costs, in bytes that a multiprocessor could move meanwhile, and as factors.
CLUSTER_COST, WAVE_COST, CALL_COST = 30_000, 100_000, 210_000
SHORT_TILES_COST = 210_000  # Above it, many_rows.cuh or cuBLASLt is faster, where the former can run.
PAIRED_COST, CROWDED_COST, LIBRARY_BYTE_COST = 1.1, 1.25, 1.45

# Matrix products of many rows, fitted on an H100. A block's time for a stage, by its panels of columns; for handing a
# panel to the epilogue; and for its start and its last epilogue.
STAGE_NANOSECONDS = {4: 700, 3: 525, 2: 420}
PANEL_NANOSECONDS = 300
MANY_ROWS_START_NANOSECONDS = 4000
# The same in cuBLASLt: the terms that a multiprocessor sums, what storing a sum costs in terms, and a pass after it.
LIBRARY_TERMS_A_NANOSECOND, LIBRARY_STORE_TERMS = 2700, 100
LAUNCH_NANOSECONDS = 2500
HALVES_A_NANOSECOND = 1500
PLAUSIBLE_COST = 1.15  # Times the least estimate. Such a choice is worth timing.

# Those whose largest tiles would not fill the card, fitted on an H200. They are short, so latency counts, and the clock
# stays high. A stage by its teams and panels, unless the L2 cache's rate for each multiprocessor is the limit.
LONE_STAGE_NANOSECONDS = {(1, 1): 135, (1, 2): 160, (1, 3): 215, (2, 2): 285, (2, 3): 425, (2, 4): 570}
L2_BYTES_A_NANOSECOND = 80
WAVE_NANOSECONDS = 2300
# The same in cuBLASLt. A call also takes a nanosecond for each term of a sum, up to a depth, and its weights cost as
# much as so many more rows.
LONE_CALL_NANOSECONDS, LIBRARY_UNCUT_DEPTH = 3500, 4096
LONE_TERMS_A_NANOSECOND, LIBRARY_WEIGHT_ROWS = 3600, 80
PASS_NANOSECONDS, CACHED_HALVES_A_NANOSECOND = 1500, 2400
