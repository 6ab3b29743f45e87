"""The fast Fourier transform of a strip, in which each lane holds a signal of its own.

A point of a strip is a vector of real parts, and then one of imaginary parts. The passes are Stockham's, which need no
reordering.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import (
    FunctionBuilder,
    Pointer,
    Register,
    RegisterOrNumber,
    Variable,
    woven,
)
from fxlower.executors.native.codegen.routine import Routine

PRIMES = 2, 3, 5, 7, 11, 13
"""The factors that a strip's length may have."""
_RADICES = 8, 4, *PRIMES


@dataclass(frozen=True)
class ComplexVector:
    real: Register
    imag: Register

    @staticmethod
    def load(place: Pointer) -> ComplexVector:
        """A point of a strip."""
        lanes = place.address.fn.isa.lanes
        return ComplexVector(place.load(lanes), (place + lanes).load(lanes))

    def store(self, place: Pointer) -> None:
        place.store(self.real)
        (place + self.real.lanes).store(self.imag)

    @staticmethod
    def load_pairs(place: Pointer) -> ComplexVector:
        """Consecutive numbers, whose two parts lie together."""
        words = 2 * place.address.fn.isa.lanes
        pairs = place.load(words)
        return ComplexVector(pairs.shuffle(range(0, words, 2)), pairs.shuffle(range(1, words, 2)))

    def store_pairs(self, place: Pointer) -> None:
        place.store(woven([self.real, self.imag]))

    def each(self, function: Callable[[Register], Register]) -> ComplexVector:
        return ComplexVector(function(self.real), function(self.imag))

    def conjugate(self) -> ComplexVector:
        return ComplexVector(self.real, 0 - self.imag)  # A negative zero would turn an angle of pi around.

    def over_i(self) -> ComplexVector:
        return ComplexVector(self.imag, -self.real)

    def scaled(self, factor: RegisterOrNumber) -> ComplexVector:
        return self.each(lambda part: part * factor)

    def plus_scaled(self, other: ComplexVector, factor: float) -> ComplexVector:
        return ComplexVector(other.real.fma(factor, self.real), other.imag.fma(factor, self.imag))

    def __add__(self, other: ComplexVector) -> ComplexVector:
        return ComplexVector(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: ComplexVector) -> ComplexVector:
        return ComplexVector(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: ComplexVector | complex) -> ComplexVector:
        real, imag = other.real, other.imag
        return ComplexVector(self.real.fma(real, -(self.imag * imag)), self.real.fma(imag, self.imag * real))


@dataclass(frozen=True)
class TransformStrip(Routine):
    """Transforms a strip in place. `roots` has the pairs of exp(-2 pi i k / length), and `spare` is as long."""

    element: str

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return *(fn.pointer_parameter(self.element) for _ in range(3)), fn.integer_parameter()

    def emit(self, fn: FunctionBuilder, strip: Pointer, spare: Pointer, roots: Pointer, length: Register) -> None:
        rest, done, current = Variable(length), Variable(fn.integer(1)), Variable(strip.address)
        for radix in _RADICES:
            with fn.repeat_while(functools.partial(divides, radix, rest)):
                rest.set(rest.get() // radix)
                source = Pointer(current.get(), self.element)
                # The last pass writes just where it reads, so it can work in place.
                out = fn.choose(source.address.eq(strip.address) & (rest.get() > 1), spare, strip)
                _Pass(self.element, radix).call(fn, source, out, roots, rest.get(), done.get())
                current.set(out.address)
                done.set(done.get() * radix)


@dataclass(frozen=True)
class _Pass(Routine):
    """Turns `count` interleaved transforms into `radix` times as many, each of `length` points."""

    element: str
    radix: int

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return *(fn.pointer_parameter(self.element) for _ in range(3)), *fn.integer_parameters(2)

    def emit(
        self, fn: FunctionBuilder, source: Pointer, out: Pointer, roots: Pointer, length: Register, count: Register
    ) -> None:
        point, radix = 2 * fn.isa.lanes, self.radix
        pitch = count * point
        with fn.loop(0, length) as step, fn.loop(0, pitch, point) as own:
            given = [ComplexVector.load(source + (step * pitch + own) + pitch * length * n) for n in range(radix)]
            for n, found in enumerate(_butterfly(given)):
                root = roots + step * count * (2 * n)
                turned = found * ComplexVector(root.load(), (root + 1).load()) if n else found
                turned.store(out + (step * pitch * radix + own) + pitch * n)


def divides(factor: int, number: Variable) -> Register:
    return (number.get() % factor).eq(0)


def _butterfly(points: Sequence[ComplexVector]) -> list[ComplexVector]:
    """The transform of a few points, in registers."""
    if (length := len(points)) % 2:
        return _odd_butterfly(points)
    evens, odds = _butterfly(points[::2]), _butterfly(points[1::2])
    for k in range(1, len(odds)):
        odds[k] = odds[k].over_i() if 4 * k == length else odds[k] * cmath.exp(-2j * math.pi * k / length)
    return [*map(operator.add, evens, odds), *map(operator.sub, evens, odds)]


def _odd_butterfly(points: Sequence[ComplexVector]) -> list[ComplexVector]:
    """Opposite points meet the same cosine and opposite sines, and so do opposite frequencies."""
    length, half = len(points), range(1, len(points) // 2 + 1)
    sums, differences = ([combine(points[j], points[-j]) for j in half] for combine in (operator.add, operator.sub))
    found = [functools.reduce(operator.add, sums, points[0])] * length
    for k in half:
        angles = [2 * math.pi * (j * k % length) / length for j in half]
        even, odd = points[0], differences[0].scaled(math.sin(angles[0]))
        for each, angle in zip(sums, angles, strict=True):
            even = even.plus_scaled(each, math.cos(angle))
        for each, angle in zip(differences[1:], angles[1:], strict=True):
            odd = odd.plus_scaled(each, math.sin(angle))
        found[k], found[-k] = even + odd.over_i(), even - odd.over_i()
    return found
