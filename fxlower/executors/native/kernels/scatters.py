"""Kernels whose destinations are data. Each element has one owner, which applies its updates in their order."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import WIDE, Evaluator, Span
from fxlower.executors.native.codegen.function import Register, Variable
from fxlower.executors.native.expr.elements import Expr, Load, Position, literal
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Block, Worker, equal_part


@dataclass(frozen=True)
class Scatter(Kernel):
    """For each `outer`, `update` and `columns`: the value is merged into `out`, which lies at `place` of its axis."""

    outer: Var
    update: Var
    columns: tuple[Var, ...]
    width: Index
    """The width of all the columns."""
    place: Index
    places: Index
    out: Load
    merged: Expr

    @property
    def work(self) -> Index:
        return loop_work(self.outer.extent * self.update.extent * self.width, self.merged)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, outers = ev.fn, ev.index(self.outer.extent)
        is_by_row = self.place.variables.isdisjoint(self.columns) and self.width.constant != 1
        # Where there are too few outer steps, threads own ranges of places, or else of columns.
        parts = worker.threads.ceil_div(outers.max(1))
        parts = parts.min(ev.index(self.places) if is_by_row else ev.index(self.width).ceil_div(fn.isa.lanes))
        parts = fn.select(ev.index(self.places) > 0, fn.select(worker.work < tuning.LEAST_SHARED_WORK, 1, parts), 0)
        with (
            worker.tasks(outers * parts) as own,
            fn.loop(own.start, own.stop) as task,
            ev.bind({self.outer: task // parts}, [self.out.offset]),
        ):
            if is_by_row:
                self._merge_rows(ev, equal_part(ev.index(self.places), task % parts, parts))
            elif self.width == ONE:
                self._merge_line(ev)
            else:
                self._merge_elements(ev, equal_part(ev.index(self.width), task % parts, parts, fn.isa.lanes))

    def _merge_line(self, ev: Evaluator) -> None:
        """The places are found a vector at a time, which leaves little to do one by one."""
        fn, (place,), next_line = ev.fn, self.place.parts, self.out.offset.stride(self.outer) or ZERO
        listed = fn.allocate("i64", tuning.LISTED_UPDATES)
        with (
            ev.bind(dict.fromkeys(self.columns, fn.integer(0))),
            fn.blocks(0, ev.index(self.update.extent), tuning.LISTED_UPDATES) as (first, length),
        ):
            span = Span(self.update, first, first + length, -first)
            with ev.streaming(self.update), ev.vectors(span) as entry:
                (listed + entry).store(ev(Position(self.place)).splat(ev.lanes))
            with ev.steps(span) as entry, ev.bind({place: (listed + entry).load()}):
                ev.store(self.out, ev(self.merged))
                if next_line != ZERO:  # Its places are likely to be much the same.
                    (ev.address(self.out) + ev.index(next_line)).prefetch()

    def _merge_elements(self, ev: Evaluator, columns: Block) -> None:
        with (
            ev.whole_nest([self.update], []) as updates,
            ev.steps(updates),
            ev.nest(self.columns, columns.start, columns.stop, [self.out.offset, self.merged]) as span,
            ev.steps(span),
        ):
            ev.store(self.out, ev(self.merged))

    def _merge_rows(self, ev: Evaluator, owned: Block) -> None:
        """The thread's own updates are listed first, which takes no branch and shows which rows to fetch."""
        fn, terms = ev.fn, [self.out.offset, self.merged]
        listed = fn.allocate("i64", tuning.LISTED_UPDATES)
        with fn.blocks(0, ev.index(self.update.extent), tuning.LISTED_UPDATES) as (first, length):
            count = Variable(fn.integer(0))
            with fn.loop(first, first + length) as update, ev.bind({self.update: update}):
                (listed + count.get()).store(update)
                is_owned = (ev.index(self.place) - owned.start).compare("ult", owned.length)
                count.set(count.get() + is_owned.convert("zext", "i64"))
            with fn.loop(0, count.get()) as entry:
                upcoming = (listed + (entry + tuning.ROWS_AHEAD).min(count.get() - 1)).load()
                with ev.bind({self.update: upcoming}), ev.whole_nest(self.columns, []) as span, ev.vectors(span):
                    ev.prefetch(self.out, self.merged)
                with (
                    ev.bind({self.update: (listed + entry).load()}),
                    ev.whole_nest(self.columns, terms) as span,
                    ev.vectors(span) if self.out.offset.stride(self.columns[-1]) == ONE else ev.steps(span),
                ):
                    ev.store(self.out, ev(self.merged))


@dataclass(frozen=True)
class SegmentSums(Kernel):
    """`ops.SegmentSum`. A segment's sums stay in registers."""

    segment: Var
    row: Var
    column: Var
    edge: Var
    bound: Expr
    """The bound at each edge."""
    out: Load
    value: Expr

    @property
    def work(self) -> Index:
        return loop_work((self.row.extent + self.segment.extent) * self.column.extent, self.value)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, rows, width = ev.fn, ev.index(self.row.extent), ev.index(self.column.extent)
        lanes = fn.isa.lanes * (1 if self.column.extent.constant in range(fn.isa.lanes + 1) else WIDE)
        is_whole = (self.column.extent.constant or 1) % lanes == 0
        reached, passed = Variable(fn.integer(0)), Variable(fn.integer(0))

        def highest_until(last: Register) -> Register:
            with ev.steps(Span(self.edge, passed.get(), last + 1, fn.integer(0))):
                reached.set(reached.get().max(ev(self.bound).min(rows)))
            passed.set(last + 1)
            return reached.get()

        with worker.tasks(ev.index(self.segment.extent)) as own:
            with fn.when(own.start + 1 < passed.get()):  # The chunk is from an earlier share.
                for each in (reached, passed):
                    each.set(fn.integer(0))
            with fn.loop(own.start, own.stop) as segment, ev.bind({self.segment: segment}):
                start, stop = highest_until(segment), highest_until(segment + 1)
                with (
                    fn.blocks(0, width, lanes) as (first, count),
                    ev.vector(self.column, first, None if is_whole else fn.first_lanes(count, lanes), lanes),
                ):
                    total = Variable(ev(literal(0, self.value.dtype)).splat(lanes))
                    with fn.loop(start, stop) as row:
                        with ev.bind({self.row: (row + tuning.GATHERED_ROWS_AHEAD).min(rows - 1)}):
                            ev.prefetch(self.value)
                        with ev.bind({self.row: row}):
                            total.set(total.get() + ev(self.value))
                    ev.store(self.out, total.get())
