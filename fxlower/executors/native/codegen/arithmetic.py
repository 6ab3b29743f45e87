"""The core ops' elementwise functions and casts, on registers. None can trap, and none uses a fast-math flag."""

import functools
import operator
from collections.abc import Callable

from fxlower.executors.native.codegen import vector_math
from fxlower.executors.native.codegen.function import BITS, Register, Variable
from fxlower.ir import DType

REGISTER = {
    DType.BOOL: "i1",
    DType.U8: "i8",
    DType.I8: "i8",
    DType.I16: "i16",
    DType.I32: "i32",
    DType.I64: "i64",
    DType.F16: "half",
    DType.BF16: "i16",
    DType.F32: "float",
    DType.F64: "double",
}
MEMORY = REGISTER | {DType.BOOL: "i8"}

_OPERATORS: dict[str, Callable[..., Register]] = {
    "neg": operator.neg,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": Register.eq,
}
_FLOAT_INTRINSICS = {"abs": "fabs", "floor": "floor", "round": "roundeven", "sqrt": "sqrt", "fma": "fma"}


def in_memory(value: Register) -> Register:
    return value.convert("zext", "i8") if value.element == "i1" else value


def apply(function: str, source: DType, result: DType, *operands: Register) -> Register:
    """`source` is the dtype of the first operand."""
    x = operands[0]
    if function in _OPERATORS:
        return _OPERATORS[function](*operands)
    match function:
        case "cast":
            return cast(x, source, result)
        case "bitcast":
            return x.bitcast(REGISTER[result])
        case "where":
            return x.fn.select(*operands)
        case "word":
            parts = (part.convert("zext", "i32") << at * BITS[x.element] for at, part in enumerate(operands))
            return functools.reduce(operator.or_, parts)
    if source.is_float:
        return _apply_float(function, *operands)
    return _apply_integer(function, source not in (DType.U8, DType.BOOL), *x.fn.unify(*operands))


def _apply_float(function: str, x: Register, *others: Register) -> Register:
    match function:
        case "div":
            return x / others[0]
        case "lt":
            return x < others[0]
        case "le":
            return x <= others[0]
        case "maximum" | "minimum":
            (y,) = others
            return x.fn.select(y.ne(y), y, x.max(y) if function == "maximum" else x.min(y))
        case "rem":
            return vector_math.apply("fmod", x, *others)
    if function in _FLOAT_INTRINSICS:
        return x.fn.intrinsic(_FLOAT_INTRINSICS[function], x, *others)
    return vector_math.apply(function, x, *others)


def _apply_integer(function: str, signed: bool, x: Register, *others: Register) -> Register:
    fn, sign, bits = x.fn, "s" if signed else "u", BITS[x.element]
    if function == "abs":
        return fn.select(x < 0, -x, x) if signed else x
    (y,) = others
    match function:
        case "lt" | "le":
            return x.compare(sign + function, y)
        case "maximum" | "minimum":
            return fn.intrinsic(sign + function[:3], x, y)
        case "div" | "rem":
            negates = y.eq(-1) & int(signed)
            safe = x.binary(sign + function, fn.select(y.eq(0) | negates, 1, y))
            return safe if function == "rem" else fn.select(y.eq(0), 0, fn.select(negates, -x, safe))
        case "shift_right" if signed:
            return x >> fn.intrinsic("umin", y, bits - 1)
        case "shift_left" | "shift_right":
            return fn.select(y.compare("ult", bits), x.binary("shl" if function == "shift_left" else "lshr", y), 0)
    assert function == "pow", function
    return _integer_power(x, y, signed)


def _integer_power(base: Register, exponent: Register, signed: bool) -> Register:
    fn = base.fn
    result, square, remaining = Variable(fn.constant(1, base.element, base.lanes)), Variable(base), Variable(exponent)
    with fn.advance(0, 1) as finished:
        result.set(fn.select((remaining.get() & 1).ne(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        remaining.set(remaining.get().binary("lshr", 1))
        finished.set(fn.select(remaining.get().ne(0).any(), 0, 1))
    if not signed:
        return result.get()
    return fn.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result.get())


def cast(x: Register, source: DType, result: DType) -> Register:
    if source is result:
        return x
    if source is DType.BF16:
        return cast((x.convert("zext", "i32") << 16).bitcast("float"), DType.F32, result)
    if source is DType.F16:
        return cast(x.convert("fpext", "float"), DType.F32, result)
    if result.is_half:
        x = cast(x, source, DType.F32)
        return x.convert("fptrunc", "half") if result is DType.F16 else _round_to_bf16(x)
    if result is DType.BOOL:
        return x.ne(0)
    unsigned = source in (DType.BOOL, DType.U8)
    if result.is_float:
        widening = "fpext" if result is DType.F64 else "fptrunc"
        return x.convert(widening if source.is_float else "uitofp" if unsigned else "sitofp", REGISTER[result])
    if source.is_float:
        x = _truncate(x, "i64" if result in (DType.U8, DType.I64) else "i32")
    growth = BITS[REGISTER[result]] - BITS[x.element]
    return x.convert("trunc" if growth < 0 else "zext" if unsigned else "sext", REGISTER[result]) if growth else x


def _truncate(x: Register, element: str) -> Register:
    """What does not fit gives the lowest integer, as it does in eager on x86. LLVM would leave it undefined."""
    limit = 1 << (BITS[element] - 1)
    return x.fn.select(x.fn.intrinsic("fabs", x) < limit, x.convert("fptosi", element), -limit)


def _round_to_bf16(x: Register) -> Register:
    """Rounds to nearest even.

    The processor's own conversion flushes denormals, so it serves only vectors without any.
    """
    if (quick := x.fn.isa.rounded_to_bf16(x)) is None:
        return _round_bits(x)
    result = Variable(quick[0])
    with x.fn.when(quick[1].any()):
        result.set(_round_bits(x))
    return result.get()


def _round_bits(x: Register) -> Register:
    bits = x.bitcast("i32")
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)).binary("lshr", 16)
    return x.fn.select(x.ne(x), 0x7FC0, rounded).convert("trunc", "i16")
