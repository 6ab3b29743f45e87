"""Reads a vector of places that have no fixed stride."""

from fxlower.executors.native.codegen.function import BITS, Pointer, Register, Variable

_WINDOWS = 2
"""The most windows that a table is shuffled from. Each is two vectors."""


def look_up(base: Pointer, places: Register, mask: Register | None) -> Register:
    """Places that lie close after the first, as they do in resampling, are picked out of whole vectors.

    Only memory between two places that are wanted is touched.
    """
    fn, lanes = places.fn, places.lanes
    if BITS[base.element] != 32 or lanes != fn.isa.lanes or not fn.isa.can_permute:
        return (base + places).gather(mask)
    first, result = places.lane(0), Variable(fn.constant(0, base.element, lanes))
    distances = places - first if mask is None else fn.select(mask, places - first, 0)
    is_spread = distances.compare("uge", _WINDOWS * 2 * lanes).any() | (0 if mask is None else ~mask.lane(0))
    with fn.when(is_spread):
        result.set((base + places).gather(mask))
    with fn.when(~is_spread):
        near, start = distances.convert("trunc", "i32"), (base + first).to("float")
        count = fn.call(f"llvm.vector.reduce.umax.{near.mangled}", "i32", [near]).convert("zext", "i64") + 1
        for window in range(0, _WINDOWS * 2 * lanes, 2 * lanes):
            with fn.when(count > window):
                halves = window, window + lanes
                low, high = ((start + at).load(lanes, fn.first_lanes((count - at).max(0))) for at in halves)
                found = fn.isa.permuted(low, high, near).bitcast(base.element)
                result.set(fn.select(near >= window, found, result.get()) if window else found)
    return result.get()
