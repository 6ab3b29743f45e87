"""Writes the loops over index variables, and the code for an expression inside them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.arithmetic import MEMORY, REGISTER
from fxlower.executors.native.codegen.function import BITS, FunctionBuilder, Integer, Pointer, Register, Variable, woven
from fxlower.executors.native.codegen.isa import CACHE_LINE
from fxlower.executors.native.codegen.lookups import look_up
from fxlower.executors.native.expr.elements import (
    LONGEST_SHUFFLED_STRIDE,
    SHUFFLED_STRIDES,
    Accumulator,
    Apply,
    CachedRow,
    Expr,
    Fold,
    Guard,
    Literal,
    Load,
    Position,
    Recall,
    Within,
    contiguity,
    literal,
    substitute,
)
from fxlower.executors.native.expr.index import ONE, Atom, Division, Index, Lookup, Quotient, Var, product
from fxlower.executors.native.expr.terms import Term, find, walk
from fxlower.ir import DType
from fxlower.ops import identity

Combine = Callable[[Register, Register], Register]
COMBINERS = {"sum": "add", "prod": "mul", "min": "minimum", "max": "maximum"}
_LONGEST_F32_SUM = 128
"""After so many terms in each lane, an f32 sum is added to a total in f64."""
WIDE = 4
"""Registers in a wide vector, which gives a reduction independent accumulators and longer runs of memory."""
_SHORTEST_WIDE_FOLD = 256
_MOST_WIDE_OPERATIONS = 8
"""A longer body hides the latency of one accumulator by itself."""
_BYTES_AHEAD = 2048
_ROWS_AHEAD = 8
_LONGEST_ROW_IN_L1 = 1 << 14
_FAR = 1 << 30


@dataclass(frozen=True)
class Span:
    """A run of consecutive steps along the innermost axis of a nest."""

    axis: Var
    start: Register
    stop: Register
    origin: Register
    """Where step 0 of this run lies in the flattened nest."""


class Evaluator:
    """Evaluates terms, each once in a scope.

    Inside a vector loop, what depends on that loop's variable is a vector and the rest stays scalar. The variable
    itself is known by its value in the first lane.
    """

    def __init__(self, fn: FunctionBuilder, buffers: Sequence[Pointer], known: Mapping[Term, Register]) -> None:
        self.fn = fn
        self.lanes = 1
        self.mask: Register | None = None
        self._buffers = buffers
        fn.known.update(known.items())
        self._vector_axis: Var | None = None
        self._streamed: Var | None = None
        self._descending: Var | None = None

    @contextmanager
    def streaming(self, outermost: Var) -> Iterator[None]:
        """Tensors that move on with this axis are fetched ahead where hardware would not: if masked, or down rows."""
        self._streamed = outermost
        yield
        self._streamed = None

    @contextmanager
    def descending(self, axis: Var | None) -> Iterator[None]:
        """A streaming loop goes down the rows of this axis, and not along them."""
        outer, self._descending = self._descending, axis
        yield
        self._descending = outer

    def fetch_ahead(self, first: Pointer, offset: Index, stride: int = 1) -> None:
        if self.mask is None and stride == 1 and self._descending is None:
            return
        streamed, itemsize = self._streamed, BITS[first.element] // 8
        moving = (atom for atom in offset.parts if streamed in atom.variables and not isinstance(atom, Lookup))
        if streamed is None or not (streamed.extent == ONE or any(moving)):
            return
        ahead = self.fn.integer(_BYTES_AHEAD)
        if self._descending and (pitch := offset.stride(self._descending)) and not pitch.variables:
            ahead = ahead.max(self.index(pitch) * (_ROWS_AHEAD * itemsize))
        for line in range(0, stride * self.lanes * itemsize, CACHE_LINE):
            (first.to("i8") + ahead + line).prefetch()

    @contextmanager
    def bind(self, values: Mapping[Term, Register], hoisting: Sequence[Term] = ()) -> Iterator[None]:
        """A scope in which the terms have these values. It starts with all of `hoisting` that can now be computed."""
        with self.fn.scope():
            self.fn.known.update(values.items())
            self.hoist(hoisting)
            yield

    @contextmanager
    def nest(self, axes: Sequence[Var], start: Integer, stop: Integer, hoisting: Sequence[Term]) -> Iterator[Span]:
        """Cover a range of the flattened axes: this loops over all but the last, of which the body gets a span."""
        start, stop = self.fn.integer(start), self.fn.integer(stop)
        with ExitStack() as stack:
            stack.enter_context(self.fn.when(start < stop))
            stack.enter_context(self.bind({}, hoisting))
            ranges = [(start, stop)]
            for axis in reversed(axes[1:]):
                extent = self.index(axis.extent)
                ranges.append((ranges[-1][0] // extent, ranges[-1][1].ceil_div(extent)))
            span = Span(axes[0], *ranges.pop(), self.fn.integer(0))
            for axis in axes[1:]:
                step = stack.enter_context(self.steps(span, hoisting))
                (first, last), extent = ranges.pop(), self.index(axis.extent)
                origin = step * extent
                span = Span(axis, (first - origin).max(0), (last - origin).min(extent), origin)
            yield span

    @contextmanager
    def whole_nest(self, axes: Sequence[Var], hoisting: Sequence[Term]) -> Iterator[Span]:
        spans = [Span(axis, self.fn.integer(0), self.index(axis.extent), self.fn.integer(0)) for axis in axes]
        with ExitStack() as stack:
            stack.enter_context(self.bind({}, hoisting))
            for span in spans[:-1]:
                stack.enter_context(self.steps(span, hoisting))
            yield spans[-1]

    @contextmanager
    def steps(self, span: Span, hoisting: Sequence[Term] = ()) -> Iterator[Register]:
        """A scalar loop. It yields the place in the flattened nest."""
        with self.fn.loop(span.start, span.stop) as step, self.bind({span.axis: step}, hoisting):
            yield span.origin + step

    @contextmanager
    def vectors(
        self, span: Span, *, aligned: bool = True, wide: bool = False, whole: bool = False
    ) -> Iterator[Register]:
        """A vector loop with a masked tail, unless it is `whole`. `aligned`: the nest is cut at whole vectors."""
        lanes, extent = self.fn.isa.lanes * (WIDE if wide else 1), span.axis.extent.constant
        is_full = whole or (aligned and extent is not None and extent % lanes == 0)
        with (
            self.fn.loop(span.start, span.stop, lanes) as step,
            self.vector(span.axis, step, None if is_full else self.fn.first_lanes(span.stop - step, lanes), lanes),
        ):
            yield span.origin + step

    @contextmanager
    def vector(self, axis: Var, first: Register, mask: Register | None, lanes: int | None = None) -> Iterator[None]:
        """A scope in which the lanes hold consecutive steps of an axis."""
        outer = self._vector_axis, self.mask, self.lanes
        with self.bind({axis: first}):
            self._vector_axis, self.mask, self.lanes = axis, mask, lanes or self.fn.isa.lanes
            yield
        self._vector_axis, self.mask, self.lanes = outer

    def point(self, axes: Sequence[Var], offset: Register) -> dict[Term, Register]:
        """The value of each axis at a place in their flattened nest."""
        found: dict[Term, Register] = {}
        for axis in reversed(axes):
            found[axis], offset = offset % self.index(axis.extent), offset // self.index(axis.extent)
        return found

    def address(self, place: Load) -> Pointer:
        """The address of the first lane."""
        return self._buffers[place.buffer].to(MEMORY[place.dtype]) + self.index(place.offset)

    def prefetch(self, *exprs: Expr) -> None:
        """Ask for the memory that a vector of each would load, unless it is scattered.

        An index that is data is read for this, so the variables that it depends on must be in range.
        """
        guarded = {load for load in find(Load, find(Guard, exprs)) if find(Lookup, [load])}
        for load in (load for load in find(Load, exprs) if load not in guarded):
            stride = None if any(map(self._varies, find(Lookup, [load]))) else self._stride(load.offset)
            if stride is not None and stride <= LONGEST_SHUFFLED_STRIDE:
                for offset in range(0, stride * self.lanes * load.dtype.itemsize, CACHE_LINE):
                    (self.address(load).to("i8") + offset).prefetch(locality=2)

    def prefetch_later(self, expr: Expr, axis: Var, distance: int) -> None:
        """`prefetch`, at a later step that may be out of range."""
        loads = (load for load in find(Load, [expr]) if not find(Lookup, [load]))
        self.prefetch(*(substitute(load, axis, axis.index + distance) for load in loads))

    def store(self, place: Load, value: Register) -> None:
        self.fetch_ahead(self.address(place), place.offset)
        self.write(self.address(place), value)

    def store_woven(self, place: Load, values: Sequence[Register]) -> None:
        """Store each lane's values next to each other."""
        mask = None if self.mask is None else woven([self.mask] * len(values))
        self.fetch_ahead(self.address(place), place.offset, len(values))
        self.address(place).store(arithmetic.in_memory(woven([each.splat(self.lanes) for each in values])), mask)

    def finish(self, place: Load, epilogue: Expr, sums: Register) -> None:
        """Store an epilogue's value for these results of its product."""
        with self.bind({each: sums.bitcast(REGISTER[each.dtype]) for each in find(Accumulator, [epilogue])}):
            self.store(place, self(epilogue))

    def write(self, address: Pointer, value: Register) -> None:
        """Store to consecutive elements, under the loop's mask."""
        address.store(arithmetic.in_memory(value).splat(self.lanes), self.mask)

    def index(self, index: Index) -> Register:
        """The index's value in the first lane."""
        if index not in self.fn.known:
            self.fn.known[index] = self._polynomial(index, self._atom)
        return self.fn.known[index]

    def __call__(self, expr: Expr) -> Register:
        if expr not in self.fn.known:
            self.fn.known[expr] = self._evaluate(expr)
        return self.fn.known[expr]

    def _varies(self, term: Term) -> bool:
        return self._vector_axis in term.variables

    def hoist(self, terms: Sequence[Term]) -> None:
        """Compute the parts of the terms whose variables are all bound, ahead of a loop over the others."""
        seen: set[Term] = set()
        pending = [(term, False) for term in terms]
        while pending:
            term, guarded = pending.pop()
            if term in seen or term in self.fn.known:
                continue
            seen.add(term)
            is_ready = all(var in self.fn.known for var in term.variables)
            if is_ready and not (guarded and any(isinstance(part, Load) for part in walk(term))):
                self._materialize(term)
            else:
                pending += [(part, guarded or (isinstance(term, Guard) and n > 0)) for n, part in enumerate(term.parts)]

    def _materialize(self, term: Term) -> None:
        if isinstance(term, Expr):
            self(term)
        elif isinstance(term, CachedRow):
            self._row(term)
        elif isinstance(term, Atom):
            self._atom(term)
        elif isinstance(term, Index) and not self._varies(term):
            self.index(term)

    def _polynomial(self, index: Index, atom: Callable[[Atom], Register]) -> Register:
        terms = [
            functools.reduce(operator.mul, map(atom, monomial), self.fn.integer(times))
            # Adding the innermost variables last leaves LLVM a loop-invariant sum to move out.
            for monomial, times in sorted(index.terms.items(), key=lambda term: any(map(self._varies, term[0])))
        ]
        return functools.reduce(operator.add, terms, self.fn.integer(0))

    def _index_lanes(self, index: Index) -> Register:
        def atom(factor: Atom) -> Register:
            if factor == self._vector_axis:
                return self.fn.known[factor] + self.fn.vector(range(self.lanes), "i64")
            return self._atom(factor)

        return self._polynomial(index, atom) if self._varies(index) else self.index(index)

    def _atom(self, atom: Atom) -> Register:
        if atom not in self.fn.known:
            if isinstance(atom, Lookup):
                assert isinstance(atom.source, Expr)
                self.fn.known[atom] = self(atom.source).min(self.index(atom.extent) - 1).max(0)
            else:
                assert isinstance(atom, Division), f"{atom} is not bound"
                self.fn.known[atom] = self._divide(atom)
        return self.fn.known[atom]

    def _divide(self, division: Division) -> Register:
        dividend, divisor = self._index_lanes(division.dividend), self.index(division.divisor).max(1)
        if not division.dividend.non_negative:
            quotient = self.fn.select(dividend < 0, dividend - divisor + 1, dividend) // divisor
        else:
            quotient = dividend.binary("udiv", divisor)
        return quotient if isinstance(division, Quotient) else dividend - quotient * divisor

    def _evaluate(self, expr: Expr) -> Register:
        match expr:
            case Literal():
                bits = self.fn.constant(expr.bits, "i1" if expr.dtype is DType.BOOL else f"i{8 * expr.dtype.itemsize}")
                return bits if bits.element == REGISTER[expr.dtype] else bits.bitcast(REGISTER[expr.dtype])
            case Load():
                value = self._load(self._buffers[expr.buffer].to(MEMORY[expr.dtype]), expr.offset)
                return value.ne(0) if expr.dtype is DType.BOOL else value
            case Recall():
                self._fetch_row_ahead(expr.row, self._row(expr.row) + self.index(expr.index))
                return self._load(self._row(expr.row), expr.index)
            case Position():
                return self._index_lanes(expr.index)
            case Within():
                return self._within(expr)
            case Apply():
                return arithmetic.apply(expr.function, expr.operands[0].dtype, expr.dtype, *map(self, expr.operands))
            case Guard():
                return self._guard(expr)
        assert isinstance(expr, Fold), f"{expr} has no value here"
        return self._fold(expr)

    def _stride(self, index: Index) -> int | None:
        assert self._vector_axis is not None
        stride = index.stride(self._vector_axis)
        return None if stride is None else stride.constant

    def _load(self, base: Pointer, offset: Index) -> Register:
        if not self._varies(offset):
            return (base + self.index(offset)).load()
        lanes, mask = self.lanes, self.mask
        if (stride := self._stride(offset)) in SHUFFLED_STRIDES:
            self.fetch_ahead(base + self.index(offset), offset, abs(stride or 1))
        match stride:
            case 1:
                return (base + self.index(offset)).load(lanes, mask)
            case -1:
                backwards = range(lanes - 1, -1, -1)
                mask = None if mask is None else mask.shuffle(backwards)
                return (base + (self.index(offset) - (lanes - 1))).load(lanes, mask).shuffle(backwards)
            case int(stride) if 1 < stride <= LONGEST_SHUFFLED_STRIDE:
                mask = self.fn.constant(1, "i1", lanes) if mask is None else mask
                spread = [lanes if n % stride else n // stride for n in range(lanes << (stride - 1).bit_length())]
                wanted = mask.shuffle([min(lane, lanes) for lane in spread], self.fn.constant(0, "i1", lanes))
                return (base + self.index(offset)).load(len(spread), wanted).shuffle(range(0, stride * lanes, stride))
        places = self._index_lanes(offset)
        if stride is not None:
            return (base + places).gather(mask)
        self.fetch_ahead(base + places.lane(0), offset)
        return look_up(base, places, mask)

    def _within(self, test: Within) -> Register:
        extent = self.index(test.extent)
        stride = self._stride(test.index) if self._varies(test) else None
        if stride is None or abs(stride) * self.lanes > _FAR // 2:
            return self._index_lanes(test.index).compare("ult", extent)
        # The lanes lie close together, so their distances from the first compare in 32 bits.
        first = self.index(test.index)
        steps = self.fn.vector([stride * lane for lane in range(self.lanes)], "i32")
        if test.extent.constant is not None and test.extent.constant < _FAR // 2:
            return (steps + _saturated(first)).compare("ult", extent.convert("trunc", "i32"))
        return (steps >= _saturated(-first)) & (steps < _saturated(extent - first))

    def _guard(self, guard: Guard) -> Register:
        condition, outer_mask = self(guard.condition), self.mask
        lanes = self.lanes if self._varies(guard) else 1
        if condition.lanes > 1 and isinstance(guard.otherwise, Literal) and self._is_safe_under_mask(guard.then):
            with self.bind({}):
                self.mask = condition if outer_mask is None else outer_mask & condition
                inside = self(guard.then)
            self.mask = outer_mask
            return self.fn.select(condition, inside, self(guard.otherwise))
        result = Variable(self.fn.constant(0, REGISTER[guard.dtype], lanes))
        for chosen, side in ((condition, guard.then), (~condition, guard.otherwise)):
            if condition.lanes > 1:
                self.mask = chosen = chosen if outer_mask is None else outer_mask & chosen
            with self.fn.when(chosen.any()), self.bind({}):
                result.set(self.fn.select(chosen, self(side), result.get()) if chosen.lanes > 1 else self(side))
        self.mask = outer_mask
        return result.get()

    def _is_safe_under_mask(self, expr: Expr) -> bool:
        """Whether every access to memory is a vector's, which a mask can switch off."""
        accesses = [term for term in walk(expr) if isinstance(term, Load | Recall | Fold)]
        return self._varies(expr) and all(isinstance(term, Load) and self._varies(term) for term in accesses)

    def _row(self, row: CachedRow) -> Pointer:
        """The kernel binds `RowMemory(row)` to the row's place in scratch memory."""
        element = MEMORY[row.body.dtype]
        if row not in self.fn.known:
            start = Pointer(self.fn.known[RowMemory(row)], element)
            with self.whole_nest([row.axis], [row.body]) as span, self.vectors(span) as step:
                self._fetch_row_ahead(row, start + step)
                self.write(start + step, self(row.body))
            self.fn.known[row] = start.address
        return Pointer(self.fn.known[row], element)

    def _fetch_row_ahead(self, row: CachedRow, place: Pointer) -> None:
        if self.mask is not None and row.bytes.constant not in range(_LONGEST_ROW_IN_L1):
            (place.to("i8") + _BYTES_AHEAD).prefetch()

    def _fold(self, fold: Fold) -> Register:
        fn, body, inner = self.fn, fold.body, fold.axes[-1]
        across = self._varies(fold)  # Each lane has a reduction of its own.
        along = not across and inner.extent.constant not in range(4) and contiguity(body, inner) >= 0
        lanes = self.lanes if across else fn.isa.lanes if along else 1
        length = product(axis.extent for axis in fold.axes).constant
        is_long = length is None or length > _LONGEST_F32_SUM * (lanes if along else 1)
        dtype = DType.F64 if fold.kind == "sum" and fold.dtype is DType.F32 and is_long else fold.dtype
        self.hoist([body])  # Outside the loops' scope, so that a row is still known to its later readers.
        total = self._identity(fold, dtype, lanes)
        with self.whole_nest(fold.axes, [body]) as span, self.descending(inner if across and is_long else None):
            if along and _suits_wide_vectors(fold):
                whole = span.stop & -(lanes * WIDE)
                self._add_in_blocks(fold, replace(span, stop=whole), total, dtype, wide=True)
                span = replace(span, start=whole)
            if along and dtype is not fold.dtype:
                self._add_in_blocks(fold, span, total, dtype)
            else:
                self._add(Fold(fold.kind, fold.axes, body.cast(dtype)), span, total, along=along)
        result = horizontal(total.get(), _combiner(fold, dtype)) if along else total.get()
        return arithmetic.cast(result, dtype, fold.dtype)

    def _identity(self, fold: Fold, dtype: DType, lanes: int) -> Variable:
        return Variable(self(literal(identity(fold.kind, dtype), dtype)).splat(lanes))

    def _add_in_blocks(self, fold: Fold, span: Span, total: Variable, dtype: DType, *, wide: bool = False) -> None:
        """Sums block by block.

        Each block has an accumulator of its own, which may be wider in lanes and narrower in dtype.
        """
        lanes = total.get().lanes
        own_lanes = lanes * (WIDE if wide else 1)
        with self.fn.blocks(span.start, span.stop, _LONGEST_F32_SUM * own_lanes) as (start, length):
            partial = self._identity(fold, fold.dtype, own_lanes)
            self._add(fold, replace(span, start=start, stop=start + length), partial, along=True, wide=wide)
            folded = halved(partial.get(), _combiner(fold, fold.dtype), lanes)
            total.set(_combiner(fold, dtype)(total.get(), arithmetic.cast(folded, fold.dtype, dtype)))

    def _add(self, fold: Fold, span: Span, total: Variable, *, along: bool, wide: bool = False) -> None:
        fn, body = self.fn, fold.body
        with self.vectors(span, wide=wide, whole=wide) if along else self.steps(span):
            if fold.kind == "sum" and fold.dtype.is_float and isinstance(body, Apply) and body.function == "mul":
                updated = fn.intrinsic("fma", *map(self, body.operands), total.get())
            else:
                updated = _combiner(fold, fold.dtype)(total.get(), self(body))
            total.set(fn.select(self.mask, updated, total.get()) if along and self.mask is not None else updated)


def _combiner(fold: Fold, dtype: DType) -> Combine:
    return functools.partial(arithmetic.apply, COMBINERS[fold.kind], dtype, dtype)


def _suits_wide_vectors(fold: Fold) -> bool:
    inner = fold.axes[-1]
    operations = sum(isinstance(term, Apply) and inner in term.variables for term in walk(fold.body))
    is_simple = operations <= _MOST_WIDE_OPERATIONS and not any(inner in x.variables for x in find(Guard, [fold.body]))
    return is_simple and inner.extent.constant not in range(_SHORTEST_WIDE_FOLD)


class RowMemory(Term):
    """The scratch memory that the kernel sets aside for a row."""

    def __init__(self, row: CachedRow) -> None:
        self._identify([row])

    def spell(self, parts: Sequence[str]) -> str:
        return f"memory({parts[0]})"


def _saturated(distance: Register) -> Register:
    return distance.max(-_FAR).min(_FAR).convert("trunc", "i32")


def halved(vector: Register, combine: Combine, lanes: int) -> Register:
    """Combine the halves of a vector until so many lanes are left."""
    while vector.lanes > lanes:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def horizontal(vector: Register, combine: Combine) -> Register:
    """Combine the lanes of a vector, pairwise."""
    pair = halved(vector, combine, 2)
    return combine(pair.lane(0), pair.lane(1))
