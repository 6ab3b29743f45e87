"""Fourier transforms of rows in scratch memory, for a length that only the call knows.

Short rows are transposed into one strip. A long row is taken for a matrix, whose columns and then rows make strips.
A length with a large prime factor becomes Bluestein's convolution. A real signal of even length is taken for a complex
one of half that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from fxlower.executors.native.codegen.elementary import sine_and_cosine
from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.expr.index import Index
from fxlower.executors.native.micro.butterflies import PRIMES, ComplexVector, TransformStrip, divides
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares
from fxlower.ops.fourier import FourierKind

LONGEST_SHORT_ROW = 256


class Plan(NamedTuple):
    """How signals of one length are transformed, and where. Rows and tables hold pairs, and may be overrun a vector."""

    length: Register
    points: Register
    """The length of the complex transform."""
    padded: Register
    """The length of the convolution, or else `points`."""
    height: Register
    width: Register
    """The sides of the matrix. That of a short row has a height of 1."""
    pitch: Register
    """The words from one row to the next."""
    height_roots: Pointer
    width_roots: Pointer
    length_roots: Pointer
    chirp: Pointer
    response: Pointer
    """The transform of the chirp."""
    strip: Pointer
    spare_strip: Pointer
    strips: Pointer
    """The matrix between its two transforms."""
    twiddles: Pointer
    rows: Pointer
    spare_rows: Pointer

    @staticmethod
    def of(kind: FourierKind, length: Register, most_rows: Register, memory: Pointer) -> Plan:
        fn, lanes = length.fn, length.fn.isa.lanes
        points = fn.select((length & 1).eq(0), length >> 1, length) if kind in ("of_real", "to_real") else length
        padded = fn.select(_is_smooth(points), points, _smooth_above(2 * points - 1))
        is_short = padded <= LONGEST_SHORT_ROW
        height = fn.select(is_short, 1, _divisor_below_root(padded))
        width, row = padded // height, padded.round_up(lanes) + lanes
        strip, matrix = width.round_up(lanes) * lanes, height.round_up(lanes) * width.round_up(lanes)
        rows = row * fn.select(is_short, lanes, most_rows)
        places = []
        for count in (height, width, points + 1, points, padded, strip, strip, matrix, matrix, rows, rows):
            places.append(memory)
            memory += 2 * count.round_up(lanes)
        return Plan(length, points, padded, height, width, 2 * row, *places)

    @staticmethod
    def most_words(length: Index, long_rows: Index) -> Index:
        """A bound on the memory of a plan, for a vector of short rows or so many long ones.

        A convolution is at most 2.5 times as long as the signal, and a matrix 13 times as wide as it is high.
        """
        return (length * (long_rows * 5 + 11) + (1 << 17)) * 2

    def results(self, kind: FourierKind) -> Pointer:
        """Where `TransformRows` leaves what it has found."""
        return self.spare_rows if kind in ("of_real", "to_real") else self.rows

    @contextmanager
    def each_row(self, count: Register) -> Iterator[tuple[Pointer, Pointer]]:
        """A loop over so many rows: (the row, its spare)."""
        with count.fn.loop(0, count * self.pitch, self.pitch) as start:
            yield self.rows + start, self.spare_rows + start

    def exchanged(self) -> Plan:
        return self._replace(rows=self.spare_rows, spare_rows=self.rows)


@dataclass(frozen=True)
class _OnRows(Routine):
    element: str

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        kinds = get_type_hints(Plan).values()
        fields = (fn.pointer_parameter(self.element) if kind is Pointer else fn.integer_parameter() for kind in kinds)
        return Plan._make(fields), fn.integer_parameter()


@dataclass(frozen=True)
class FillTables(_OnRows):
    """Computes the roots of unity that a plan needs. It overwrites the first row."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return super().parameters(fn)[:1]

    def emit(self, fn: FunctionBuilder, plan: Plan) -> None:
        lanes, halved = fn.isa.lanes, fn.select(plan.points < plan.length, plan.points + 1, 0)
        for table, count, order in (
            (plan.height_roots, plan.height, plan.height),
            (plan.width_roots, plan.width, plan.width),
            (plan.length_roots, halved, plan.length),
        ):
            with _vectors(count) as (word, k):
                self._roots(k, order).store_pairs(table + word)
        with fn.when(plan.height > 1), _vectors(plan.height) as (word, k), fn.loop(0, plan.width) as j:
            self._roots(k * j, plan.padded).store(plan.twiddles + word * plan.width.round_up(lanes) + j * (2 * lanes))
        with fn.when(plan.points < plan.padded):
            self._fill_convolution(fn, plan)

    def _fill_convolution(self, fn: FunctionBuilder, plan: Plan) -> None:
        """Since 2jk is j*j + k*k - (k - j)**2, a transform is a convolution with a chirp."""
        with _vectors(plan.padded) as (word, k):
            distance = k.min(plan.padded - k)
            chirp = self._roots(distance * distance, 2 * plan.points)
            _zero_unless(distance < plan.points, chirp).store_pairs(plan.rows + word)
        with _vectors(plan.points) as (word, _):
            ComplexVector.load(plan.rows + word).store(plan.chirp + word)
        _TransformSmooth(self.element).call(fn, plan, 1)
        share = 1 / plan.padded.convert("sitofp", self.element)
        with _vectors(plan.padded) as (word, _):
            ComplexVector.load(plan.rows + word).scaled(share).store(plan.response + word)

    def _roots(self, exponents: Register, order: Register) -> ComplexVector:
        """exp(-2 pi i exponents / order). Whole turns are taken out before the angle is rounded."""
        share = 1 / order.convert("sitofp", "double")
        turns = exponents.convert("sitofp", "double").fma(share, 0.5).convert("fptosi", "i64")
        sine, cosine = sine_and_cosine((exponents - turns * order).convert("sitofp", "double") * (share * -math.tau))
        roots = ComplexVector(cosine, sine)
        return roots if self.element == "double" else roots.each(lambda part: part.convert("fptrunc", self.element))


@dataclass(frozen=True)
class TransformRows(_OnRows):
    """`ops.Fourier` of so many rows. An inverse transform is the forward one between two conjugations."""

    kind: FourierKind

    def emit(self, fn: FunctionBuilder, plan: Plan, count: Register) -> None:
        match self.kind:
            case "forward":
                self._forward(plan, count)
            case "inverse":
                _conjugate(plan, count, plan.points)
                self._forward(plan, count)
                _conjugate(plan, count, plan.points)
            case "of_real":
                self._of_real(fn, plan, count)
                _drop_imaginary_ends(plan.exchanged(), count)
            case "to_real":
                _conjugate(plan, count, (plan.length >> 1) + 1)
                _drop_imaginary_ends(plan, count)
                self._to_real(fn, plan, count)

    def _forward(self, plan: Plan, count: Register) -> None:
        _TransformComplex(self.element).call(count.fn, plan, count)

    def _of_real(self, fn: FunctionBuilder, plan: Plan, count: Register) -> None:
        with fn.when(plan.points < plan.length):
            self._forward(plan, count)
            with plan.each_row(count) as (row, _):
                (row + 2 * plan.points).store(row.load(2))
            _untangle(plan, count, 0.5)
        with fn.when(plan.points.eq(plan.length)):
            with plan.each_row(count) as (row, spare), _vectors(plan.length) as (word, _):
                real = (row + (word >> 1)).load(fn.isa.lanes)
                ComplexVector(real, fn.constant(0, self.element, real.lanes)).store_pairs(spare + word)
            self._forward(plan.exchanged(), count)

    def _to_real(self, fn: FunctionBuilder, plan: Plan, count: Register) -> None:
        with fn.when(plan.points < plan.length):
            _untangle(plan, count, 1)
            self._forward(plan.exchanged(), count)
            _conjugate(plan.exchanged(), count, plan.points)
        with fn.when(plan.points.eq(plan.length)):  # Each frequency but the first stands for its mirror image too.
            with plan.each_row(count) as (row, _), _vectors(plan.length) as (word, k):
                weights = fn.select(k > 0, fn.constant(2, self.element), 1)
                weighted = ComplexVector.load_pairs(row + word).scaled(weights)
                _zero_unless(k <= plan.length >> 1, weighted).store_pairs(row + word)
            self._forward(plan, count)
            with plan.each_row(count) as (row, spare), _vectors(plan.length) as (word, _):
                (spare + (word >> 1)).store(ComplexVector.load_pairs(row + word).real)


@dataclass(frozen=True)
class _TransformComplex(_OnRows):
    def emit(self, fn: FunctionBuilder, plan: Plan, count: Register) -> None:
        with fn.when(plan.points < plan.padded):
            with plan.each_row(count) as (row, _), _vectors(plan.padded) as (word, k):
                chirped = ComplexVector.load_pairs(row + word) * ComplexVector.load_pairs(plan.chirp + word)
                _zero_unless(k < plan.points, chirped.conjugate()).store_pairs(row + word)
            _TransformSmooth(self.element).call(fn, plan, count)
            with plan.each_row(count) as (row, _), _vectors(plan.padded) as (word, _):
                filtered = ComplexVector.load_pairs(row + word) * ComplexVector.load_pairs(plan.response + word)
                filtered.conjugate().store_pairs(row + word)
        _TransformSmooth(self.element).call(fn, plan, count)
        with fn.when(plan.points < plan.padded), plan.each_row(count) as (row, _), _vectors(plan.points) as (word, _):
            (ComplexVector.load_pairs(row + word) * ComplexVector.load_pairs(plan.chirp + word)).store_pairs(row + word)


@dataclass(frozen=True)
class _TransformSmooth(_OnRows):
    """Transforms rows of `padded` points in place."""

    def emit(self, fn: FunctionBuilder, plan: Plan, count: Register) -> None:
        lanes = fn.isa.lanes
        with fn.when(plan.height.eq(1)):
            rows, strip = Squares(plan.rows, plan.pitch, lanes), Squares(plan.strip, lanes, lanes * lanes)
            squares = (2 * plan.width).ceil_div(lanes)
            TransposeSquares(self.element).call(fn, rows, strip, squares)
            TransformStrip(self.element).call(fn, plan.strip, plan.spare_strip, plan.width_roots, plan.width)
            TransposeSquares(self.element).call(fn, strip, rows, squares)
        with fn.when(plan.height > 1), plan.each_row(count) as (row, _):
            self._columns_of_matrix(fn, plan, row)
            self._rows_of_matrix(fn, plan, row)

    def _columns_of_matrix(self, fn: FunctionBuilder, plan: Plan, matrix: Pointer) -> None:
        lanes, point = fn.isa.lanes, 2 * fn.isa.lanes
        with fn.loop(0, plan.width, lanes) as left:
            with fn.loop(0, plan.height) as j:
                ComplexVector.load_pairs(matrix + 2 * (j * plan.width + left)).store(plan.strip + j * point)
            TransformStrip(self.element).call(fn, plan.strip, plan.spare_strip, plan.height_roots, plan.height)
            for part in (0, lanes):
                source = Squares(plan.strip + part, point, point * lanes)
                out = Squares(plan.strips + left * point + part, point, point * plan.width.round_up(lanes))
                TransposeSquares(self.element).call(fn, source, out, plan.height.ceil_div(lanes))

    def _rows_of_matrix(self, fn: FunctionBuilder, plan: Plan, out: Pointer) -> None:
        """The last strip goes first, since its spare lanes land on the first one's results."""
        lanes, point = fn.isa.lanes, 2 * fn.isa.lanes
        with fn.loop(0, plan.height, lanes) as passed:
            top = plan.height.round_up(lanes) - lanes - passed
            strip, twiddles = (each + 2 * top * plan.width.round_up(lanes) for each in (plan.strips, plan.twiddles))
            with fn.loop(0, plan.width * point, point) as word:
                (ComplexVector.load(strip + word) * ComplexVector.load(twiddles + word)).store(strip + word)
            TransformStrip(self.element).call(fn, strip, plan.spare_strip, plan.width_roots, plan.width)
            with fn.loop(0, plan.width) as k:
                ComplexVector.load(strip + k * point).store_pairs(out + 2 * (k * plan.height + top))


@contextmanager
def _vectors(points: Register) -> Iterator[tuple[Register, Register]]:
    """A loop over whole vectors of pairs: (the place of the first word, each lane's point)."""
    fn = points.fn
    with fn.loop(0, points, fn.isa.lanes) as first:
        yield 2 * first, fn.vector(range(fn.isa.lanes), "i64") + first


def _zero_unless(condition: Register, z: ComplexVector) -> ComplexVector:
    return z.each(lambda part: condition.fn.select(condition, part, 0))


def _conjugate(plan: Plan, count: Register, points: Register) -> None:
    with plan.each_row(count) as (row, _), _vectors(points) as (word, _):
        ComplexVector.load_pairs(row + word).conjugate().store_pairs(row + word)


def _drop_imaginary_ends(plan: Plan, count: Register) -> None:
    """A frequency that is its own mirror image is real. Rounding errors would decide the sign of its angle."""
    fn = count.fn
    with plan.each_row(count) as (row, _):
        for word in (1, fn.select(plan.points < plan.length, plan.length + 1, 1)):
            (row + word).store(fn.constant(0, row.element))


def _untangle(plan: Plan, count: Register, scale: float) -> None:
    """From the spectrum of a real signal taken in pairs to its own, in the spare rows. With conjugates, back again."""
    backwards = range(count.fn.isa.lanes)[::-1]
    with plan.each_row(count) as (row, spare), _vectors(plan.points + 1) as (word, _):
        own = ComplexVector.load_pairs(row + word)
        opposite = ComplexVector.load_pairs(row + (2 * (plan.points - backwards[0]) - word))
        image = opposite.each(lambda part: part.shuffle(backwards)).conjugate()
        odd = ((own - image) * ComplexVector.load_pairs(plan.length_roots + word)).over_i()
        (own + image + odd).scaled(scale).store_pairs(spare + word)


def _is_smooth(number: Register) -> Register:
    rest = Variable(number.max(1))
    for prime in PRIMES:
        with number.fn.repeat_while(functools.partial(divides, prime, rest)):
            rest.set(rest.get() // prime)
    return rest.get().eq(1)


def _smooth_above(least: Register) -> Register:
    """A power of two times a number up to 8."""
    with least.fn.advance(1, least.ceil_div(8)) as unit:
        unit.set(2 * unit.get())
    return least.round_up(unit.get())


def _divisor_below_root(number: Register) -> Register:
    fn, found = number.fn, Variable(number.fn.integer(1))
    root = fn.intrinsic("sqrt", number.convert("sitofp", "double")).convert("fptosi", "i64")
    with fn.loop(2, root + 1) as each, fn.when((number % each).eq(0)):
        found.set(each)
    return found.get()
