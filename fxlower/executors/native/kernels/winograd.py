"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 products for a tile of four outputs instead of 36.

The channels come last, so tiles are the rows of the products and filters the columns:

    for each group and block of tiles, and for each block of filters that is this thread's:
        transform the inputs, unless that has been done
        multiply; filters that are not frozen are transformed on the way, a block of channels at a time
        transform the sums, and run the epilogue
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator, Span
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Expr, Load, split_folds
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Block, Blocks, Worker, equal_part, packed_blocks
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import PackedBlock, Rows, Sums, Unit
from fxlower.executors.native.micro.table import widening
from fxlower.executors.native.micro.winograd import (
    CHANNELS,
    FILTER_PLANE_DEPTH,
    FILTERS,
    PRODUCTS,
    TAPS,
    TILES,
    TransformFilters,
    transformed_inputs,
    transformed_sums,
)

_STAGGER = MOST_LANES
"""Words between rows and between planes, which would otherwise share cache sets."""
_SUMS_PLANE = TILES * FILTERS + _STAGGER
_TILES_IN_A_PIECE = 4


@dataclass(frozen=True)
class Windows:
    """A 3x3 convolution to [image, y, x, filter]. A group's channels and filters are whole vectors."""

    image: Var
    y: Var
    x: Var
    filter: Var
    group: Var
    channel: Var
    """Runs over the channels of a group."""
    padded_y: Var
    padded_x: Var
    y_dilation: int
    x_dilation: int
    """A tile's pixels lie as far apart as the taps."""
    element: Expr
    """An element of the padded input; zero anywhere outside it."""
    weights: Expr
    """The load of the first weight."""
    transform: TransformFilters | None
    """Transforms the weights. None if they are transformed already, as [vector of filters][16][channel][lane]."""


@dataclass(frozen=True)
class Winograd(Kernel):
    conv: Windows
    out: Load
    value: Expr

    @staticmethod
    def of(isa: Isa, conv: Windows, out: Load, value: Expr) -> Winograd:
        return Winograd(conv, out, split_folds(value))

    @property
    def work(self) -> Index:
        conv = self.conv
        return conv.image.extent * conv.y.extent * conv.x.extent * conv.filter.extent * (self._channels * PRODUCTS // 4)

    @property
    def _channels(self) -> int:
        assert self.conv.channel.extent.constant is not None
        return self.conv.channel.extent.constant

    @property
    def _input_plane(self) -> int:
        return TILES * (self._channels + _STAGGER) + _STAGGER

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        filters = PRODUCTS * FILTER_PLANE_DEPTH * FILTERS * bool(self.conv.transform)
        return self.shared_bytes, number(4 * PRODUCTS * _SUMS_PLANE), number(4 * filters)

    @property
    def shared_bytes(self) -> Index:
        """A block of transformed inputs."""
        return number(4 * PRODUCTS * self._input_plane)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, (own_inputs, sums, filters), (down, across) = ev.fn, ev.fn.isa.lanes, worker.scratch, self._grid(ev)
        all_tiles, groups = ev.index(self.conv.image.extent) * down * across, ev.index(self.conv.group.extent)
        units = ev.index(self.conv.filter.extent) // lanes // groups
        wanted = worker.threads.ceil_div(units * groups)  # So that each thread has a task.
        parts = all_tiles.ceil_div(TILES).max(wanted.min(all_tiles))
        blocks = Blocks(
            length=groups * parts,
            pieces=fn.integer(TILES // _TILES_IN_A_PIECE),
            units=units,
            most_units=FILTERS // lanes,
            step=FILTERS // lanes,
            words=ev.index(self.shared_bytes) >> 2,
            can_be_kept=fn.constant(1, "i1"),
        )
        held = Variable(fn.integer(-1))
        with packed_blocks(worker, blocks, own_inputs) as task, ev.bind({self.conv.group: task.number // parts}):
            tiles = equal_part(all_tiles, task.number % parts, parts)
            vectors = Block(ev.index(self.conv.group.index) * units + task.to_compute.start, task.to_compute.length)
            self._transform_inputs(ev, tiles.start, task.to_pack.scaled(_TILES_IN_A_PIECE, tiles.length), task.memory)
            with fn.when(vectors.length > 0):
                left = Rows(task.memory, fn.integer(self._channels + _STAGGER), fn.integer(1), tiles.length)
                if self.conv.transform:
                    self._multiply_transforming(ev, self.conv.transform, left, vectors, sums, filters, held)
                else:
                    self._multiply_transformed(ev, left, vectors, sums)
                self._store(ev, tiles, vectors, sums)

    def _grid(self, ev: Evaluator) -> tuple[Register, Register]:
        """The tiles down and across an image."""

        def tiles(axis: Var, dilation: int) -> Register:
            extent = ev.index(axis.extent)
            return extent // (2 * dilation) * dilation + (extent % (2 * dilation)).min(dilation)

        return tiles(self.conv.y, self.conv.y_dilation), tiles(self.conv.x, self.conv.x_dilation)

    @contextmanager
    def _at(self, ev: Evaluator, tile: Register) -> Iterator[tuple[Register, Register]]:
        """Binds the tile's image, and gives its top left pixel."""
        down, across = self._grid(ev)
        with ev.bind({self.conv.image: tile // across // down}):
            y, x = tile // across % down, tile % across
            yield y * 2 - y % self.conv.y_dilation, x * 2 - x % self.conv.x_dilation

    def _transform_inputs(self, ev: Evaluator, first: Register, tiles: Block, out: Pointer) -> None:
        fn, conv = ev.fn, self.conv

        def element(y: int, x: int) -> Register:
            with ev.bind({conv.padded_y: top + y * conv.y_dilation, conv.padded_x: left + x * conv.x_dilation}):
                return ev(conv.element).splat(ev.lanes)

        with (
            fn.loop(tiles.start, tiles.stop) as tile,
            self._at(ev, first + tile) as (top, left),
            ev.streaming(conv.padded_x),
            ev.whole_nest([conv.channel], []) as channels,
            ev.vectors(channels) as channel,
        ):
            for n, value in transformed_inputs([[element(y, x) for x in range(4)] for y in range(4)]):
                (out + tile * (self._channels + _STAGGER) + channel + n * self._input_plane).store(value)

    def _weights(self, ev: Evaluator) -> Pointer:
        assert isinstance(self.conv.weights, Load)
        return ev.address(self.conv.weights)

    def _multiply_transformed(self, ev: Evaluator, left: Rows, vectors: Block, sums: Pointer) -> None:
        fn, lanes, plane = ev.fn, ev.fn.isa.lanes, self._channels * ev.fn.isa.lanes
        strips, depth = self._weights(ev) + vectors.start * (PRODUCTS * plane), fn.integer(self._channels)

        def announce(ahead: Lookahead, product: Register) -> None:
            following = strips + fn.select(product < PRODUCTS - 1, product + 1, vectors.length * PRODUCTS) * plane
            with fn.loop(0, vectors.length) as vector:
                ahead.add(following + vector * (PRODUCTS * plane), fn.integer(4 * plane))

        right = PackedBlock(strips, fn.integer(lanes), depth * PRODUCTS, vectors.length, depth)
        self._multiply(left, right, Sums(sums, fn.integer(FILTERS), fn.integer(0)), announce)

    def _multiply_transforming(
        self,
        ev: Evaluator,
        transform: TransformFilters,
        left: Rows,
        vectors: Block,
        sums: Pointer,
        filters: Pointer,
        held: Variable,
    ) -> None:
        fn, lanes, all_channels = ev.fn, ev.fn.isa.lanes, self._channels
        room, stride, share = PRODUCTS * FILTER_PLANE_DEPTH, all_channels * TAPS, FILTERS // PRODUCTS
        channel_stride, runs = (1, TAPS) if transform.has_channels_last else (TAPS, 1)
        with fn.blocks(0, all_channels, CHANNELS) as (channel, depth):
            first = self._weights(ev) + vectors.start * (lanes * stride) + channel * channel_stride
            needed = (vectors.start * lanes + vectors.length) * all_channels + channel
            with fn.when(held.get().ne(needed)), fn.loop(0, vectors.length) as n:
                transform.call(
                    fn, first + n * (lanes * stride), stride, all_channels, depth, filters + n * (room * lanes)
                )
            held.set(needed)
            to_next_filters = vectors.length * (lanes * stride) - channel * channel_stride
            upcoming = first + fn.select(channel + depth < all_channels, depth * channel_stride, to_next_filters)

            def announce(ahead: Lookahead, product: Register) -> None:
                with fn.loop(product * share, (product + 1) * share) as row, fn.loop(0, runs) as run:
                    ahead.add(upcoming + row * stride + run * all_channels, depth * (4 * channel_stride))

            right = PackedBlock(filters, fn.integer(lanes), fn.integer(room), vectors.length, depth)
            out = Sums(sums, fn.integer(FILTERS), channel)
            self._multiply(left._replace(start=left.start + channel), right, out, announce)

    def _multiply(
        self, left: Rows, right: PackedBlock, sums: Sums, announce: Callable[[Lookahead, Register], None]
    ) -> None:
        """The operands are those of the first product. Each product fetches a share of later weights."""
        fn = left.length.fn
        with fn.loop(0, PRODUCTS) as n:
            announce(ahead := Lookahead(fn), n)
            MultiplyBlock(widening(fn.isa), Unit.DEPTH, in_strips=True).call(
                fn,
                left._replace(start=left.start + n * self._input_plane),
                right._replace(start=right.start + n * (right.panel_depth // PRODUCTS) * fn.isa.lanes),
                sums._replace(start=sums.start + n * _SUMS_PLANE),
                ahead.wanted(),
            )

    def _store(self, ev: Evaluator, tiles: Block, vectors: Block, sums: Pointer) -> None:
        fn, conv, lanes = ev.fn, self.conv, ev.fn.isa.lanes
        pixels, filters = fn.allocate("float", 4 * FILTERS), Block(vectors.start * lanes, vectors.length * lanes)
        with fn.loop(0, tiles.length) as tile, self._at(ev, tiles.start + tile) as (top, left):
            with fn.loop(0, filters.length, lanes) as first:
                own = sums + tile * FILTERS + first
                square = [[(own + (4 * y + x) * _SUMS_PLANE).load(lanes) for x in range(4)] for y in range(4)]
                for n, value in transformed_sums(square):
                    (pixels + first + n * FILTERS).store(value)
            with (
                fn.loop(0, fn.select(top + conv.y_dilation < ev.index(conv.y.extent), 2, 1)) as y,
                fn.loop(0, fn.select(left + conv.x_dilation < ev.index(conv.x.extent), 2, 1)) as x,
                ev.bind({conv.y: top + y * conv.y_dilation, conv.x: left + x * conv.x_dilation}),
                ev.streaming(conv.x),
                ev.vectors(Span(conv.filter, filters.start, filters.stop, -filters.start)) as first,
            ):
                ev.finish(self.out, self.value, (pixels + (y * 2 + x) * FILTERS + first).load(lanes))
