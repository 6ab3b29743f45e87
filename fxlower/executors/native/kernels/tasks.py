"""How threads share a kernel.

A kernel is phases of tasks. All the tasks of a run are numbered in order, and each phase is cut into a share for each
thread. A thread takes chunks of its own share from that share's atomic counter, and then chunks of the others'. So
a thread that is slow, late or missing holds up nobody, while the rest find their data in their own caches.
Nothing waits for threads, only for tasks. A task's result must not depend on the chunk that it falls in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxlower.executors.native.codegen.function import FunctionBuilder, Integer, Pointer, Register, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.expr.terms import Term
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.loader import table as layout

DEEPEST_LOOPS = 4


@dataclass(frozen=True)
class Block:
    """A range of an axis."""

    start: Register
    length: Register

    @property
    def stop(self) -> Register:
        return self.start + self.length

    def after(self, skipped: Integer) -> Block:
        return Block(self.start + skipped, self.length - skipped)

    def scaled(self, unit: Integer, limit: Register) -> Block:
        """The same range in finer units, of which there are only `limit`."""
        return Block(self.start * unit, (self.stop * unit).min(limit) - self.start * unit)

    def within(self, other: Block) -> Block:
        """What the two have in common. Its length is negative if that is nothing."""
        start = self.start.max(other.start)
        return Block(start, self.stop.min(other.stop) - start)


class State(NamedTuple):
    """What a thread keeps through a run: each is the address of a word on its stack."""

    table: Pointer
    number: Pointer
    phase_start: Pointer
    phase_stop: Pointer
    task_work: Pointer
    step: Pointer
    shares_tried: Pointer
    chunk_start: Pointer
    chunk_stop: Pointer
    unreported: Pointer
    """Finished tasks that are not yet counted as done. Each count moves a cache line between cores, so they are few."""
    last_yield: Pointer
    failed: Pointer
    jumps: Pointer
    rounds_left: Pointer
    """The rounds that are left in the outermost loop. A word for each deeper loop follows."""

    @staticmethod
    def at(address: Pointer) -> State:
        return State(*(address + at for at in range(len(State._fields))))

    @property
    def header(self) -> Pointer:
        return self.table.follow("i64")

    @property
    def threads(self) -> Register:
        return (self.header + layout.THREADS).load()

    def report(self) -> None:
        with self.table.address.fn.when(self.unreported.load() > 0):
            (self.header + layout.DONE).atomic_add(self.unreported.load())
            self.unreported.store(self.table.address.fn.integer(0))

    def count_first_threads_tasks(self, count: Integer) -> None:
        """Counts what the first thread has just done alone as a phase. Every thread calls this."""
        number = self.number.load()
        self.phase_stop.store(self.phase_stop.load() + count)
        self.unreported.store(self.unreported.load() + number.fn.select(number.eq(0), count, 0))

    def part_of(self, thread: Register) -> Pointer:
        header = self.header
        return header + (header + layout.THREAD_PARTS).load() + thread * (header + layout.THREAD_WORDS).load()


@dataclass(frozen=True)
class Worker:
    """One thread's view of a kernel."""

    state: State
    work: Register
    """An estimate for the whole kernel."""
    scratch: Sequence[Pointer]
    """The buffers that the kernel asked for, which are this thread's own."""
    is_unshared: bool
    size_words: Mapping[Term, Pointer]
    """Where the table holds each of the kernel's sizes."""

    @property
    def threads(self) -> Register:
        return self.state.threads

    @property
    def shared(self) -> Pointer:
        """Memory that all threads see. Pass a barrier before writing to it, since an earlier kernel may be reading."""
        return (self.state.header + layout.SHARED).follow("float")

    def barrier(self) -> None:
        """Wait until every task so far is done."""
        Barrier().call(self.work.fn, self.state.table)

    def fail(self) -> None:
        self.state.failed.store(self.work.fn.integer(1))

    @contextmanager
    def tasks(self, count: Register, *, step: Integer = 1, work: Register | None = None) -> Iterator[Block]:
        """A phase: the body gets chunks of its tasks. They end at multiples of `step`, or else with a share."""
        fn, state = count.fn, self.state
        if self.is_unshared:  # Others wait for it meanwhile, so it is spared the calls that deal out chunks.
            with fn.when(state.number.load().eq(0) & (count > 0)):
                yield Block(fn.integer(0), count)
            state.count_first_threads_tasks(count)
            return
        BeginPhase().call(fn, state.table, count, self.work if work is None else work, step)

        def has_chunk() -> Register:
            NextChunk().call(fn, state.table)
            return state.chunk_start.load() < state.chunk_stop.load()

        with fn.repeat_while(has_chunk):
            yield Block(state.chunk_start.load(), state.chunk_stop.load() - state.chunk_start.load())

    @contextmanager
    def ranges(self, total: Register, unit: Integer) -> Iterator[Block]:
        """A phase whose tasks are `unit` steps of an axis."""
        with self.tasks(total.ceil_div(total.fn.integer(unit).max(1))) as chunk:
            yield chunk.scaled(unit, total)


@contextmanager
def even_blocks(units: Block, per_batch: Register, longest: Integer) -> Iterator[tuple[Register, Block]]:
    """Cut a range of all batches' units into even blocks, each within a batch: (batch, its units)."""
    with per_batch.fn.advance(units.start, units.stop) as position:
        unit = position.get() % per_batch
        remaining = (units.stop - position.get()).min(per_batch - unit)
        taken = remaining.ceil_div(remaining.ceil_div(longest))
        yield position.get() // per_batch, Block(unit, taken)
        position.set(position.get() + taken)


def equal_part(total: Register, part: Register, parts: Register, granule: Integer = 1) -> Block:
    """One of several equal parts, cut at multiples of `granule`."""
    granules = total.ceil_div(granule)
    start, stop = ((granules * each // parts * granule).min(total) for each in (part, part + 1))
    return Block(start, stop - start)


class Blocks(NamedTuple):
    """An operand that is packed a block at a time, after which each block serves several tasks."""

    length: Register
    pieces: Register
    """The number of pieces in which a block can be packed."""
    units: Register
    """The tasks that use a block."""
    most_units: Integer
    """The most units that the body can take at a time."""
    step: Integer
    words: Register
    """The words of a packed block."""
    can_be_kept: Register


class BlockTask(NamedTuple):
    number: Register
    memory: Pointer
    to_pack: Block
    to_compute: Block
    """Either may be empty."""
    is_kept: Register
    """Whether other tasks will use the packed block."""


@contextmanager
def packed_blocks(worker: Worker, blocks: Blocks, own_memory: Pointer) -> Iterator[BlockTask]:
    """Shares out the packing.

    With a block for every two threads, each packs those that it meets, which costs less than reading another's cache.
    With fewer, all pack them together first.
    """
    fn = worker.work.fn
    is_shared = (blocks.length * 2 < worker.threads) & blocks.can_be_kept & (worker.work >= tuning.LEAST_SHARED_WORK)
    held = Variable(fn.integer(-1))
    with fn.loop(fn.select(is_shared, 0, 1), 2) as phase:  # A loop, so that the body is generated once.
        is_packing = phase.eq(0)
        with fn.when(is_shared):
            worker.barrier()
        each, work = fn.select(is_packing, blocks.pieces, blocks.units), worker.work >> fn.select(is_packing, 4, 0)
        with (
            worker.tasks(blocks.length * each, step=fn.select(is_packing, 1, blocks.step), work=work) as chunk,
            even_blocks(chunk, each, blocks.most_units) as (number, own),
        ):
            missing = fn.select(is_shared | held.get().eq(number), 0, blocks.pieces)
            to_pack = Block(fn.select(is_packing, own.start, 0), fn.select(is_packing, own.length, missing))
            is_kept = is_shared | blocks.can_be_kept & (own.length < blocks.units)
            memory = fn.choose(is_shared, worker.shared + number * blocks.words, own_memory)
            yield BlockTask(number, memory, to_pack, Block(own.start, fn.select(is_packing, 0, own.length)), is_kept)
            held.set(fn.select(is_kept, number, -1))


def wait_while(fn: FunctionBuilder, condition: Callable[[], Register]) -> None:
    """Waits while the condition holds.

    It spins, as the wait is usually short, but gives the core up in case the awaited thread has none.
    """
    spins = Variable(fn.integer(0))
    with fn.repeat_while(condition):
        fn.isa.pause(fn)
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > tuning.SPINS_BEFORE_YIELDING):
            fn.call("yield_thread", "i32", [])


def _offer_core(fn: FunctionBuilder, state: State) -> None:
    with fn.when(fn.isa.ticks(fn) - state.last_yield.load() > fn.isa.ticks_per_second(fn) // tuning.YIELDS_PER_SECOND):
        state.report()  # Or the others would wait for these tasks until this thread has a core again.
        fn.call("yield_thread", "i32", [])
        state.last_yield.store(fn.isa.ticks(fn))


@dataclass(frozen=True)
class Barrier(Routine):
    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (fn.pointer_parameter("i64"),)

    def emit(self, fn: FunctionBuilder, address: Pointer) -> None:
        state = State.at(address)
        state.report()
        done, begun = state.header + layout.DONE, state.phase_stop.load()
        wait_while(fn, lambda: done.atomic_load() < begun)


@dataclass(frozen=True)
class BeginPhase(Routine):
    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("i64"), *fn.integer_parameters(3)

    def emit(self, fn: FunctionBuilder, address: Pointer, count: Register, work: Register, step: Register) -> None:
        state = State.at(address)
        state.phase_start.store(state.phase_stop.load())
        state.phase_stop.store(state.phase_stop.load() + count)
        state.task_work.store((work // count.max(1)).max(1))
        is_shared = (state.threads > 1) & (count > 1) & (work >= tuning.LEAST_SHARED_WORK)
        state.step.store(fn.select(is_shared, step, 0))
        for word in (state.shares_tried, state.chunk_start, state.chunk_stop):
            word.store(fn.integer(0))


@dataclass(frozen=True)
class NextChunk(Routine):
    """Takes the thread's chunk for finished, and claims another. That is empty if the phase has no more."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (fn.pointer_parameter("i64"),)

    def emit(self, fn: FunctionBuilder, address: Pointer) -> None:
        state = State.at(address)
        self._finish(fn, state)
        count, tried = state.phase_stop.load() - state.phase_start.load(), state.shares_tried
        with fn.when(state.step.load().eq(0)):  # The phase is not shared: the first thread takes it whole.
            state.chunk_stop.store(fn.select((state.number.load() | tried.load()).eq(0), count, 0))
            tried.store(state.threads)
        with fn.repeat_while(lambda: (tried.load() < state.threads) & state.chunk_stop.load().eq(0)):
            self._claim(fn, state, count, (state.number.load() + tried.load()) % state.threads)

    def _finish(self, fn: FunctionBuilder, state: State) -> None:
        finished = state.chunk_stop.load() - state.chunk_start.load()
        with fn.when(finished > 0):
            state.unreported.store(state.unreported.load() + finished)
            with fn.when(state.threads > 1):
                _offer_core(fn, state)
        for word in (state.chunk_start, state.chunk_stop):
            word.store(fn.integer(0))

    def _claim(self, fn: FunctionBuilder, state: State, count: Register, owner: Register) -> None:
        """Half of what is left of the share, so that chunks are few, and the last ones small."""
        base, task_work, share = (
            state.phase_start.load(),
            state.task_work.load(),
            equal_part(count, owner, state.threads),
        )
        counter = state.part_of(owner) + layout.CLAIMED
        claimed = counter.atomic_load()
        start = (claimed - base).max(share.start)  # A counter only grows, so no phase need reset it.
        least, most = (
            fn.integer(work).ceil_div(task_work) for work in (tuning.LEAST_CHUNK_WORK, tuning.MOST_CHUNK_WORK)
        )
        stop = (start + ((share.stop - start) >> 1).min(most).max(least)).round_up(state.step.load()).min(share.stop)
        with fn.when(start >= share.stop):
            state.report()
            is_over = (state.header + layout.DONE).atomic_load() >= state.phase_stop.load()
            state.shares_tried.store(fn.select(is_over, state.threads, state.shares_tried.load() + 1))
        with fn.when(start < share.stop), fn.when(counter.exchange_if(claimed, base + stop)):
            state.chunk_start.store(start)
            state.chunk_stop.store(stop)
