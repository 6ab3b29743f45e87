"""A small typed builder of vector loops that writes LLVM IR as text.

Values know their element type and width, so arithmetic reads as Python: numbers become constants, and scalars are
splatted to meet vectors. Mutable variables are stack slots, which LLVM turns into registers.
"""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from fxlower.executors.native.codegen.isa import Isa

BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "half": 16,
    "bfloat": 16,
    "float": 32,
    "double": 64,
    "ptr": 64,
}
_FLOATS = {"half": "f16", "float": "f32", "double": "f64"}
_COMPARISONS = {"eq": "oeq", "ne": "une", "slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge"}

RegisterOrNumber: TypeAlias = "Register | int | float"
Integer: TypeAlias = "Register | int"


def spell(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _mangle(element: str, lanes: int) -> str:
    return ("" if lanes == 1 else f"v{lanes}") + _FLOATS.get(element, element)


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """A scalar or a vector in a register. Integer operators are signed, and `//` and `%` truncate."""

    fn: FunctionBuilder
    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return spell(self.element, self.lanes)

    @property
    def mangled(self) -> str:
        """The type, as the names of intrinsics spell it."""
        return _mangle(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is generated; use FunctionBuilder.when or select")

    def binary(self, opcode: str, other: RegisterOrNumber) -> Register:
        left, right = self.fn.unify(self, other)
        return self.fn.define(f"{opcode} {left}, {right.name}", left.element, left.lanes)

    def compare(self, predicate: str, other: RegisterOrNumber) -> Register:
        left, right = self.fn.unify(self, other)
        test = f"fcmp {_COMPARISONS[predicate]}" if self.is_float else f"icmp {predicate}"
        return self.fn.define(f"{test} {left}, {right.name}", "i1", left.lanes)

    def convert(self, opcode: str, element: str) -> Register:
        return self.fn.define(f"{opcode} {self} to {spell(element, self.lanes)}", element, self.lanes)

    def bitcast(self, element: str) -> Register:
        if element == self.element:
            return self
        lanes = self.lanes * BITS[self.element] // BITS[element]
        return self.fn.define(f"bitcast {self} to {spell(element, lanes)}", element, lanes)

    def splat(self, lanes: int) -> Register:
        if self.lanes == lanes:
            return self
        first = self.fn.define(f"insertelement {spell(self.element, lanes)} poison, {self}, i64 0", self.element, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        """Pick lanes of `self` followed by `other`."""
        order = self.fn.vector(picks, "i32")
        return self.fn.define(
            f"shufflevector {self}, {self if other is None else other}, {order}", self.element, len(picks)
        )

    def lane(self, position: int) -> Register:
        return self.fn.define(f"extractelement {self}, i64 {position}", self.element)

    def __add__(self, other: RegisterOrNumber) -> Register:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: RegisterOrNumber) -> Register:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: RegisterOrNumber) -> Register:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: RegisterOrNumber) -> Register:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: RegisterOrNumber) -> Register:
        return self.binary("sdiv", other)

    def __mod__(self, other: RegisterOrNumber) -> Register:
        return self.binary("srem", other)

    def __and__(self, other: RegisterOrNumber) -> Register:
        return self.binary("and", other)

    def __or__(self, other: RegisterOrNumber) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: RegisterOrNumber) -> Register:
        return self.binary("xor", other)

    def __lshift__(self, other: RegisterOrNumber) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: RegisterOrNumber) -> Register:
        return self.binary("ashr", other)

    def __rsub__(self, other: float) -> Register:
        return self.fn.constant(other, self.element) - self

    def __rtruediv__(self, other: float) -> Register:
        return self.fn.constant(other, self.element) / self

    def __neg__(self) -> Register:
        return self.fn.define(f"fneg {self}", self.element, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    def __lt__(self, other: RegisterOrNumber) -> Register:
        return self.compare("slt", other)

    def __le__(self, other: RegisterOrNumber) -> Register:
        return self.compare("sle", other)

    def __gt__(self, other: RegisterOrNumber) -> Register:
        return self.compare("sgt", other)

    def __ge__(self, other: RegisterOrNumber) -> Register:
        return self.compare("sge", other)

    def eq(self, other: RegisterOrNumber) -> Register:
        return self.compare("eq", other)

    def ne(self, other: RegisterOrNumber) -> Register:
        return self.compare("ne", other)

    def min(self, other: RegisterOrNumber) -> Register:
        """The smaller; `self` if either is NaN, which makes it one instruction."""
        return self.fn.select(self > other, other, self)

    def max(self, other: RegisterOrNumber) -> Register:
        """The larger; `self` if either is NaN, which makes it one instruction."""
        return self.fn.select(self < other, other, self)

    def ceil_div(self, other: Integer) -> Register:
        return (self + other - 1) // other

    def round_up(self, multiple: Integer) -> Register:
        return self.ceil_div(multiple) * multiple

    def fma(self, factor: RegisterOrNumber, addend: RegisterOrNumber) -> Register:
        return self.fn.intrinsic("fma", self, factor, addend)

    def pinned(self) -> Register:
        """The same vector, computed before any later load. LLVM otherwise loads early, and runs out of registers."""

        def pin(x: Register) -> Register:
            constraints = f"={self.fn.isa.vector_constraint},0,~{{memory}}"
            return self.fn.define(f'call {x.type} asm sideeffect "", "{constraints}"({x})', x.element, x.lanes)

        return by_register(pin, self)

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        return self.fn.call(f"llvm.vector.reduce.or.v{self.lanes}i1", "i1", [self])

    __radd__ = __add__
    __rmul__ = __mul__


def concatenate(vectors: Sequence[Register]) -> Register:
    """The lanes of equally wide vectors, one vector after another."""
    total = sum(vector.lanes for vector in vectors)
    while len(vectors) > 1:
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return vectors[0].shuffle(range(total))


def woven(vectors: Sequence[Register]) -> Register:
    """The first lane of each of equally wide vectors, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    return concatenate(vectors).shuffle([n % count * lanes + n // count for n in range(count * lanes)])


def by_register(function: Callable[..., Register], *vectors: Register) -> Register:
    """Applies what takes one register of each operand, where a vector of 32-bit words has several."""
    return in_pieces(function, vectors, vectors[0].fn.isa.register_bits // 32)


def in_pieces(function: Callable[..., Register], vectors: Sequence[Register], width: int) -> Register:
    """Applies what takes at most so many lanes of each operand."""
    if (lanes := vectors[0].lanes) <= width:
        return function(*vectors)
    starts = range(0, lanes, width)
    return concatenate([function(*(x.shuffle(range(start, start + width)) for x in vectors)) for start in starts])


@dataclass(frozen=True, eq=False, slots=True)
class Pointer:
    """The address of an element. Adding to it counts in elements, with 64-bit offsets."""

    address: Register
    element: str

    def __add__(self, offset: Integer) -> Pointer:
        fn = self.address.fn
        offset = fn.integer(offset)
        moved = fn.define(f"getelementptr {self.element}, {self.address}, {offset}", "ptr", offset.lanes)
        return Pointer(moved, self.element)

    def to(self, element: str) -> Pointer:
        return Pointer(self.address, element)

    def load(self, lanes: int = 1, mask: Register | None = None) -> Register:
        """Read consecutive elements. Lanes that are masked off are not touched, and give zero."""
        fn, kind = self.address.fn, spell(self.element, lanes)
        if mask is None:
            return fn.define(f"load {kind}, {self.address}, align 1", self.element, lanes)
        return fn.isa.masked_load(self, mask)

    def gather(self, mask: Register | None) -> Register:
        """Read through a vector of addresses, one by one. On many processors that beats the instruction for it."""
        fn, lanes = self.address.fn, self.address.lanes
        addresses, listed = self.address, fn.allocate("ptr", lanes)
        if mask is not None:
            (zero := fn.allocate(self.element, 1)).store(fn.constant(0, self.element))
            addresses = fn.select(mask, addresses, zero.address)
        fn.emit(f"store volatile {addresses}, {listed.address}")  # Or LLVM would extract each lane from the register.
        result = fn.constant(0, self.element, lanes)
        for lane in range(lanes):
            element = Pointer(fn.define(f"load volatile ptr, {(listed + lane).address}", "ptr"), self.element).load()
            result = fn.define(f"insertelement {result}, {element}, i64 {lane}", self.element, lanes)
        return result

    def store(self, value: Register, mask: Register | None = None) -> None:
        """Write consecutive elements. A mask may switch off only the last lanes."""
        fn = self.address.fn
        if value.element != self.element:
            raise TypeError(f"storing {value.type} through a pointer to {self.element}")
        if mask is None:
            fn.emit(f"store {value}, {self.address}, align 1")
        else:
            fn.isa.masked_store(self, value, mask)

    def store_in_parts(self, value: Register, mask: Register, is_partial: Register) -> None:
        """A masked store without the instruction for it."""
        fn = value.fn
        with fn.when(is_partial):
            self._store_first(
                value, fn.call(f"llvm.vector.reduce.add.v{mask.lanes}i64", "i64", [mask.convert("zext", "i64")])
            )
        with fn.when(~is_partial):
            self.store(value)

    def _store_first(self, value: Register, count: Register) -> None:
        """Fewer lanes than all, in one plain store for each bit of the count."""
        fn, place = self.address.fn, self
        while value.lanes > 2:
            half = 1 << (value.lanes - 1).bit_length() - 1
            low, high, taken = value.shuffle(range(half)), value.shuffle(range(half, 2 * half)), count & half
            with fn.when(taken.ne(0)):
                place.store(low)
            value, place = fn.select(taken.ne(0), high, low), place + taken
        with fn.when((count & 1).ne(0)):
            place.store(value.lane(0))

    def atomic_load(self) -> Register:
        return self.address.fn.define(f"load atomic i64, {self.address} acquire, align 8", "i64")

    def atomic_add(self, amount: Integer) -> Register:
        """Returns what was there before."""
        fn = self.address.fn
        return fn.define(f"atomicrmw add {self.address}, {fn.integer(amount)} acq_rel", "i64")

    def exchange_if(self, expected: Register, new: Register) -> Register:
        """Atomically. Returns whether it did."""
        fn = self.address.fn
        outcome = fn.define(f"cmpxchg {self.address}, {expected}, {new} acq_rel acquire", "{i64, i1}")
        return fn.define(f"extractvalue {outcome}, 1", "i1")

    def follow(self, element: str) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.to("ptr").load(), element)

    def prefetch(self, locality: int = 3) -> None:
        """Ask for a cache line. It never faults, so the address may lie outside any tensor."""
        fn = self.address.fn
        fn.call("llvm.prefetch.p0", "void", [self.address, *(fn.constant(n, "i32") for n in (0, locality, 1))])


class Variable:
    """A mutable local."""

    def __init__(self, initial: Register) -> None:
        self._lanes = initial.lanes
        self._slot = initial.fn.allocate(initial.element, initial.lanes, as_vector=True)
        self.set(initial)

    def get(self) -> Register:
        return self._slot.load(self._lanes)

    def set(self, value: Register) -> None:
        self._slot.store(value.splat(self._lanes))


class FunctionBuilder:
    """One function under construction, and the module that holds it."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.name = name
        self.isa = isa
        self._parameters: list[Register] = []
        self._declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self.callees: dict[str, Any] = {}
        """The routines that it calls, by symbol."""
        self.known: ChainMap[Hashable, Register] = ChainMap()
        """Values to use again. Those added in a branch or a loop are forgotten at its end."""

    def integer_parameter(self) -> Register:
        self._parameters.append(Register(self, self._fresh("%p"), "i64"))
        return self._parameters[-1]

    def integer_parameters(self, count: int) -> list[Register]:
        return [self.integer_parameter() for _ in range(count)]

    def pointer_parameter(self, element: str) -> Pointer:
        self._parameters.append(Register(self, self._fresh("%p"), "ptr"))
        return Pointer(self._parameters[-1], element)

    def module(self) -> str:
        header = f"define void @{self.name}({', '.join(map(str, self._parameters))}) nounwind {{"
        return "\n".join([*self._declarations.values(), header, *self._allocations, *self._lines, "  ret void", "}\n"])

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def define(self, instruction: str, element: str, lanes: int = 1) -> Register:
        value = Register(self, self._fresh("%v"), element, lanes)
        self.emit(f"{value.name} = {instruction}")
        return value

    def constant(self, number: float, element: str, lanes: int = 1) -> Register:
        text = _literal(number, element)
        return Register(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes)

    def vector(self, numbers: Sequence[float], element: str) -> Register:
        items = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
        return Register(self, f"<{items}>", element, len(numbers))

    def integer(self, number: Integer) -> Register:
        return number if isinstance(number, Register) else self.constant(number, "i64")

    def unify(self, *operands: RegisterOrNumber) -> list[Register]:
        """Give the operands one type: that of the widest value among them, or i64."""
        values = [operand for operand in operands if isinstance(operand, Register)]
        element = values[0].element if values else "i64"
        if any(value.element != element for value in values):
            raise TypeError(f"operands differ in type: {', '.join(value.type for value in values)}")
        lanes = max((value.lanes for value in values), default=1)
        return [x.splat(lanes) if isinstance(x, Register) else self.constant(x, element, lanes) for x in operands]

    def select(self, condition: Register, if_true: RegisterOrNumber, if_false: RegisterOrNumber) -> Register:
        yes, no = self.unify(if_true, if_false)
        lanes = max(condition.lanes, yes.lanes)
        return self.define(f"select {condition}, {yes.splat(lanes)}, {no.splat(lanes)}", yes.element, lanes)

    def choose(self, condition: Register, if_true: Pointer, if_false: Pointer) -> Pointer:
        return Pointer(self.select(condition, if_true.address, if_false.address), if_true.element)

    def first_lanes(self, count: Register, lanes: int | None = None) -> Register:
        """The mask of the first `count` lanes; all of them if it is larger."""
        lanes = lanes or self.isa.lanes
        return self.isa.first_lanes(count.min(lanes), lanes)

    def call(self, name: str, result: str, arguments: Sequence[Integer | Pointer], lanes: int = 1) -> Register:
        """Call a function by name, declaring it, or through the address in the register `name`."""
        values = [x.address if isinstance(x, Pointer) else self.integer(x) for x in arguments]
        if not name.startswith("%"):
            name = f"@{name}"
            self._declarations[name] = f"declare {spell(result, lanes)} {name}({', '.join(x.type for x in values)})"
        instruction = f"call {spell(result, lanes)} {name}({', '.join(map(str, values))})"
        if result == "void":
            self.emit(instruction)
            return Register(self, "poison", "void")
        return self.define(instruction, result, lanes)

    def intrinsic(self, name: str, *operands: RegisterOrNumber) -> Register:
        """An LLVM intrinsic whose operands and result share one type."""
        values = self.unify(*operands)
        element, lanes = values[0].element, values[0].lanes
        return self.call(f"llvm.{name}.{_mangle(element, lanes)}", element, values, lanes)

    def allocate(self, element: str, count: int, *, as_vector: bool = False) -> Pointer:
        """Stack memory that lasts for the whole call."""
        name = self._fresh("%s")
        kind = spell(element, count) if as_vector else f"[{count} x {element}], align 64"
        self._allocations.append(f"  {name} = alloca {kind}")
        return Pointer(Register(self, name, "ptr"), element)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self.known = self.known, self.known.new_child()
        yield
        self.known = outer

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        body, after = self._fresh("then"), self._fresh("endif")
        self.emit(f"br {condition}, label %{body}, label %{after}")
        self._lines.append(f"{body}:")
        with self.scope():
            yield
        self._jump(after)
        self._lines.append(f"{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        test, body, after = self._fresh("test"), self._fresh("loop"), self._fresh("done")
        self._jump(test)
        self._lines.append(f"{test}:")
        self.emit(f"br {condition()}, label %{body}, label %{after}")
        self._lines.append(f"{body}:")
        with self.scope():
            yield
        self._jump(test)
        self._lines.append(f"{after}:")

    @contextmanager
    def advance(self, start: Integer, stop: Integer) -> Iterator[Variable]:
        """Loop while a counter, which the body moves, is below `stop`."""
        counter = Variable(self.integer(start))
        with self.repeat_while(lambda: counter.get() < stop):
            yield counter

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Register]:
        if isinstance(step, Register):  # A size of 0 must not make it endless.
            step = step.max(1)
        with self.advance(start, stop) as counter:
            position = counter.get()
            yield position
            counter.set(position.binary("add nsw", step))

    @contextmanager
    def blocks(self, start: Integer, stop: Integer, size: Integer) -> Iterator[tuple[Register, Register]]:
        """Loop over (start, length) of blocks; the last may be short."""
        with self.loop(start, stop, size) as position:
            yield position, (self.integer(stop) - position).min(size)

    def _jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


def _literal(number: float, element: str) -> str:
    if element == "half":
        return "0xH" + struct.pack(">e", number).hex()
    if element in _FLOATS:  # LLVM spells a float as the double that equals it.
        exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
        return "0x" + struct.pack(">d", exact).hex()
    half_range = 1 << (BITS[element] - 1)
    return str((int(number) + half_range) % (2 * half_range) - half_range)
