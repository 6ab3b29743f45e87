"""What the loader and the generated code agree on.

A call fills a *table* of 64-bit words: the header below, a *section* with the kernels' arguments, and then a part for
each thread. A batch has a section for each request, and one more for the launches that serve them all.
The *program* is fixed: for each launch the words from `CODE` on, and then its arguments' places in the table.
A zero ends it.
"""

LINE_WORDS = 8
"""A word that threads write has a cache line to itself, wherever the table starts."""

JOINED, DONE = 0, LINE_WORDS
"""Counters: of the threads that have begun, and of the tasks that are finished."""
FLOAT_MODE, PROGRAM, FIRST_LAUNCH, THREADS, SHARED, THREAD_PARTS, THREAD_WORDS = range(
    2 * LINE_WORDS, 2 * LINE_WORDS + 7
)
HEADER_WORDS = THREAD_WORDS + 1

FAILED_TIME, FAILED_LAUNCH, SIZES = range(3)
"""The words of a section.

For its first check that failed: how many launches came before it, and where it is in the program.
"""

CODE, FLAGS, NEXT, JUMP, SECTION, ARGUMENTS = range(6)
"""The words of a launch.

They hold its code's address, its flags, where the program goes on, as usual and after a jump, and its section.
"""

CLAIMED, SCRATCH = LINE_WORDS, 2 * LINE_WORDS
"""The words of a thread's part: the counter of its share of the tasks, and then its scratch buffers' addresses."""

WAITS, IS_CHECK, UPDATES_INPUT = 1, 2, 4
"""Flags of a launch. Either of the last two has it skipped once a check has failed."""

# A team's mailbox.
CALLS, TABLE, GATE, MAILBOX_WORDS = 0, 1, LINE_WORDS, 2 * LINE_WORDS
"""The gate counts the helpers inside, and is negative while no more may enter."""
CLOSED = -(1 << 32)
