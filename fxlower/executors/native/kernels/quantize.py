"""`ops.Quantize`. A row is evaluated, through any norm that is fused in, and then rotated and rounded in cache."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator, RowMemory, halved, horizontal
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.dialect import ROUNDER, Rotate, WithSums
from fxlower.executors.native.expr.elements import CachedRow, Expr, Load, split_axis, split_folds, substitute
from fxlower.executors.native.expr.index import Index, Var, number, variable
from fxlower.executors.native.expr.terms import Term, find
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Worker
from fxlower.ir import DType
from fxlower.ops.quantized import BLOCK, COARSE, LARGEST_FLOAT, RESIDUAL_GAIN, SCALE_OF_PEAK, Quantize, QuantizeTwice
from fxlower.ops.weight_formats import BIAS, LARGEST

_OPERATIONS = 16


class Rounding(NamedTuple):
    """Where one rounding of a row goes."""

    codes: Load
    scale: Load
    """For `Rotate`, those two take the rotated row and its peak."""
    sum: Load | None
    """For `WithSums`."""


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    row: Var
    axes: tuple[Var, ...]
    """The variables along a row."""
    depth: int
    value: Expr
    roundings: tuple[Rounding, ...]
    """`QuantizeTwice` has a second one, of the residuals."""

    @staticmethod
    def of(var: Var, value: Expr, length: Index, op: Quantize) -> QuantizeRows:
        """`value` is the operand's element at each offset `var`."""
        depth, count = length.constant, var.extent.exact_quotient(length)
        assert depth is not None
        assert count is not None
        (row, line), (along, position) = variable("row", count), variable("k", length)
        axes, (value,) = split_axis(along, [split_folds(substitute(value, var, line * length + position))])
        dtype = DType.F32 if isinstance(op, Rotate) else DType.I8
        times = 2 if isinstance(op.op if isinstance(op, WithSums) else op, QuantizeTwice) else 1
        roundings = (
            Rounding(
                Load(2 * n, dtype, line * (depth + -depth % BLOCK)),
                Load(2 * n + 1, DType.F32, line),
                Load(2 * times + n, DType.I32, line) if isinstance(op, WithSums) else None,
            )
            for n in range(times)
        )
        return QuantizeRows(row, axes, depth, value.widened(), tuple(roundings))

    @property
    def _padded(self) -> int:
        return self.depth + -self.depth % BLOCK

    @property
    def work(self) -> Index:
        points = self.row.extent * self.depth
        return loop_work(points, self.value) + points * (_OPERATIONS * tuning.ELEMENT_WORK)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return number(4 * self._padded), *(row.bytes for row in find(CachedRow, [self.value]))

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, (staged, *cached) = ev.fn, ev.fn.isa.lanes, worker.scratch
        buffers = zip(find(CachedRow, [self.value]), cached, strict=True)
        memory: dict[Term, Register] = {RowMemory(row): buffer.address for row, buffer in buffers}
        with (
            worker.tasks(ev.index(self.row.extent)) as own,
            ev.bind(memory),
            fn.loop(own.start, own.stop) as row,
            ev.bind({self.row: row}, [self.value]),
        ):
            codes, scale, _ = self.roundings[0]
            is_rounded = codes.dtype is DType.I8
            staged = staged if is_rounded else ev.address(codes)
            with fn.loop(self.depth // lanes * lanes, self._padded, lanes) as k:
                (staged + k).store(fn.constant(0, "float", lanes))
            with ev.nest(self.axes, 0, self.depth, [self.value]) as span, ev.vectors(span) as k:
                ev.write(staged + k, ev(self.value))
            peak = self._rotate(staged)
            ev.address(scale).store(peak * SCALE_OF_PEAK if is_rounded else peak)
            if is_rounded:
                self._round(ev, staged, peak)

    def _round(self, ev: Evaluator, row: Pointer, peak: Register) -> None:
        factor, (first, *others) = (LARGEST / peak).min(LARGEST_FLOAT), self.roundings
        self._store(ev, first, lambda k: (row + k).load(BLOCK) * factor)
        for second in others:
            self._round_residuals(ev, second, row, factor, peak * SCALE_OF_PEAK)

    def _round_residuals(self, ev: Evaluator, out: Rounding, row: Pointer, factor: Register, scale: Register) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        coarse = Variable(fn.constant(0, "i32", lanes))
        with fn.loop(0, self._padded, BLOCK) as k:
            sizes = (fn.intrinsic("fabs", (row + k + n).load(lanes) * factor) for n in range(0, BLOCK, lanes))
            coarse.set(sum(((each < COARSE).convert("zext", "i32") for each in sizes), coarse.get()))
        is_lost = horizontal(coarse.get(), operator.add) * 2 > self._padded
        ev.address(out.scale).store(fn.select(is_lost, scale * (1 / RESIDUAL_GAIN), 0))

        def residuals(k: Register) -> Register:
            scaled = (row + k).load(BLOCK) * factor
            return (scaled - (scaled + ROUNDER - ROUNDER)) * RESIDUAL_GAIN

        with fn.when(is_lost):
            self._store(ev, out, residuals)
        with fn.when(~is_lost):
            self._store(ev, out, lambda k: fn.constant(0, "float", BLOCK))

    def _store(self, ev: Evaluator, out: Rounding, block_at: Callable[[Register], Register]) -> None:
        """Rounds a row that is in units of its codes."""
        fn, lanes = ev.fn, ev.fn.isa.lanes
        total = Variable(fn.constant(0, "i32", lanes))
        with fn.loop(0, self._padded, BLOCK) as k:
            words = (block_at(k) + ROUNDER).bitcast("i32")
            (ev.address(out.codes) + k).store(words.convert("trunc", "i8"))
            total.set(total.get() + halved(words, operator.add, lanes))
        if out.sum is not None:
            rounders = fn.constant(ROUNDER, "float").bitcast("i32") * self._padded
            ev.address(out.sum).store((horizontal(total.get(), operator.add) - rounders) * BIAS)

    def _rotate(self, row: Pointer) -> Register:
        """Rotates a row in place. Returns the largest magnitude, which is taken of the bits, so that NaN wins."""
        fn = row.address.fn
        lanes, larger = fn.isa.lanes, functools.partial(fn.intrinsic, "umax")
        peak = Variable(fn.constant(0, "i32", lanes))
        with fn.loop(0, self._padded, BLOCK) as k:
            places = [row + k + n for n in range(0, BLOCK, lanes)]
            vectors = _hadamard([place.load(lanes) for place in places])
            for place, vector in zip(places, vectors, strict=True):
                place.store(vector)
            peak.set(functools.reduce(larger, [each.bitcast("i32") & 0x7FFFFFFF for each in vectors], peak.get()))
        return horizontal(peak.get(), larger).bitcast("float")


def _hadamard(vectors: list[Register]) -> list[Register]:
    """Butterflies: first between lanes, and then between vectors."""
    lanes = vectors[0].lanes
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        signs = vectors[0].fn.vector([-1 if lane & bit else 1 for lane in range(lanes)], "float")
        vectors = [each.fma(signs, each.shuffle([lane ^ bit for lane in range(lanes)])) for each in vectors]
    for bit in (1 << n for n in range(len(vectors).bit_length() - 1)):
        vectors = [vectors[n ^ bit] - each if n & bit else each + vectors[n ^ bit] for n, each in enumerate(vectors)]
    return vectors
