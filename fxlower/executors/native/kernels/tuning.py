"""The numbers that were found by measuring, and that decide only speed. Those of a tile are in its descriptor.

Work is counted in multiply-adds of a GEMM, of which a core does some tens in a nanosecond.
"""

from fxlower.executors.native.codegen.isa import Isa

# Work.
ELEMENT_WORK = 4
"""The cost of one operation on one element, in a loop."""
FOURIER_WORK = 48
"""The cost of each point of a Fourier transform."""
STREAMING_WORK = 8
"""The cost of bringing in one element of a product's broadcast operand."""

# Threads.
LEAST_WORK_TO_WAKE = 1 << 19
"""A whole run with less stays on the caller's thread."""
LEAST_SHARED_WORK = 1 << 17
"""A phase with less runs on one thread, since meeting the others costs more than their help saves."""
LEAST_CHUNK_WORK = 1 << 18
MOST_CHUNK_WORK = 1 << 26
YIELDS_PER_SECOND = 675
"""A thread offers its core between chunks, since if it lost it inside one, the others would wait for a time slice.

The time between two offers is a little less than such a slice. Each offer forfeits the rest of one.
"""
SPINS_BEFORE_YIELDING = 1 << 12
SPINS_BEFORE_SLEEPING = 1 << 14
"""How long a helper with nothing to do keeps spinning. It outlasts the Python between two calls."""

# Loops.
LOOP_TASK_ELEMENTS = 64
PATCH_SIDE = 64
"""The side of the patches in which a transposition uses up each page and cache line that it touches."""
MOST_CROSSED_LOADS = 4
SHORTEST_CROSSED_AXIS = 8
SQUARES_AHEAD = 4
SHORTEST_VECTOR_SEGMENT = 3
MOST_SEGMENT_TERMS = 512
"""The most terms of a row's pieces together, each of which repeats what is done with its elements."""
SHORTEST_WIDE_LOOP = 256
LONGEST_LONE_ROW = 1 << 15
"""The softmax of a longer row, if it is the only one, is expanded so that threads can share it."""

# Scatters and sorts.
LISTED_UPDATES = 256
GATHERED_ROWS_AHEAD = 16
FILTER_WORK, SORT_WORK = 16, 512
"""The cost of filtering each element, and of sorting each one that is wanted."""
FEWEST_IN_GROUP = 8
"""With fewer elements for each wanted one, a filter would keep too many."""
LONGEST_COUNTED_SORT = 8
"""The longest line that is sorted by counting, in vectors."""

# GEMM and GEMV.
TASK_ROWS = 16
CHUNK_ROWS = 48
"""Rows of a result that are finished at a time: whole tiles and whole vectors, and few enough to stay in L1."""
MOST_PENDING_ROWS = 16 * CHUNK_ROWS
"""Rows whose partial sums are kept between blocks of the depth."""
MOST_BLOCK_COLUMNS = 128
MOST_PANEL_WORDS = 1 << 17
MOST_KEPT_DEPTH = 1 << 13
"""Up to this depth, a block's panels are kept whole for all the tasks that use them."""
PACKING_TASK_DEPTH = 64
SHALLOWEST_BLOCK = 128
SHALLOWEST_REMAINDER = 64
GEMV_ROWS = 64 * CHUNK_ROWS
_L1_COLUMN_BYTES = 24 << 10
FEWEST_STREAMED_ROWS = 12
"""With fewer rows, packing the other operand would be most of the work."""
STAGED_WORDS = 256
LONGEST_PACKED_WINDOW = 512
ROWS_AHEAD = 8
DEEPEST_STAGED_BLOCK = 512
IMAGE_ROWS_AHEAD = 2
GROUP_TASKS_FOR_EACH_THREAD = 16

# Products with prepacked weights.
PREPACKED_ROWS = 6 * CHUNK_ROWS
PREPACKED_COLUMNS = 64
DEEPEST_PREPACKED_BLOCK = 1024
STREAMED_COLUMNS = 256
FEWEST_CACHE_WAYS = 8
FEWEST_RESIDENT_ROWS = 48
"""With fewer rows, even weights that fit in the cache must be fetched ahead."""
INDIRECT_RUN_WORDS = range(8, DEEPEST_PREPACKED_BLOCK // 2 + 1)
"""A convolution with fewer channels, or more, has its windows copied."""


def panel_words(isa: Isa) -> int:
    """A block of panels takes half of L2."""
    return min(isa.l2_bytes // 8, MOST_PANEL_WORDS)


def most_remainder_columns(isa: Isa) -> int:
    """Up to this many columns past the last whole vector are quicker as dot products."""
    return isa.lanes * 3 // 8


def most_dotted_columns(isa: Isa, column_bytes: int) -> int:
    """Up to this many columns are quicker as dot products: more if they stay in L1, and none if they are short."""
    if column_bytes < 4 * SHALLOWEST_REMAINDER:
        return 0
    return min(max(_L1_COLUMN_BYTES // column_bytes, most_remainder_columns(isa)), isa.lanes * 3 // 4)


# Attention.
KEY_BLOCK = 128
QUERY_BLOCK = 64
KEYS_AT_ONCE = 4
"""An exponential is one long chain of dependent steps, so several are interleaved."""
MOST_SEPARATE_QUERIES = 8
"""Up to this many queries are quicker with the keys in the lanes of a vector."""
FEWEST_UNHURRIED_QUERIES = 32
"""With fewer queries, keys and values come too slowly from memory unless they are fetched ahead."""
MOST_WIDE_KEYS = 32
"""With no more keys, rounding the values to bfloat16 costs what it saves."""
FEWEST_SPLIT_KEYS = 256
TASKS_FOR_EACH_THREAD = 4
"""Keys are split until there are this many."""

# Convolutions and pools.
MOST_STENCIL_PIXELS = 8
FEWEST_PLAIN_FILTERS = 4
"""The fewest filters of a group, for a dtype without a microkernel to be worth packing."""
FEWEST_PIXELS_ALONE = 48
TALLEST_DEPTHWISE_WINDOW = 64
LONGEST_DEPTHWISE_STRIDE = 16
MOST_DEPTHWISE_ROWS = 8
FEWEST_DEPTHWISE_LANES = 8
FEWEST_BAND_ROWS = 24
FEWEST_POOLED_COLUMNS = 7
TALLEST_POOLED_WINDOW = 16

# Fusion.
MOST_REPEATED_COST = 1
"""Operations that are computed again at each read rather than stored."""
SHORTEST_TAKEN_ROW = 8
"""Taking shorter ones is a gather."""
MOST_FORMULA_COST = 8
"""Operations on a weight that a product does on the way, rather than have it stored."""
MOST_FUSED_PARTS = 12
"""A longer concatenation takes a kernel for each part, which equal parts share."""
FARTHEST_FIXED_START = 16
"""A load that starts further in takes that as an argument, so that the steps of an unrolled loop share a kernel."""
DEEPEST_FUSION = 32
MOST_INLINED = 256
"""With `DEEPEST_FUSION`, this bounds the size of one kernel, and with it recursion and LLVM's time."""

EARLY_LEVELS, LARGEST_EARLY_RESULT, EARLY_BYTES = 2, 16 << 10, 1 << 20
"""The limits of the launches that are moved to the start of a run. Their results stay live, and leave the cache."""
