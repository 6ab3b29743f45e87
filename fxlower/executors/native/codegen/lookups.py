"""Reads a vector of places in one row, when those are data."""

from fxlower.executors.native.codegen.function import BITS, Pointer, Register, Variable

_WINDOWS = 2


def look_up(row: Pointer, length: Register, places: Register, mask: Register | None) -> Register:
    """Places that lie close after the first, as they do in resampling, are picked out of whole vectors."""
    fn, lanes = length.fn, places.lanes
    if BITS[row.element] != 32 or lanes != fn.isa.lanes or not fn.isa.can_permute:
        return (row + places).gather(mask)
    first, result = places.lane(0), Variable(fn.constant(0, row.element, lanes))
    distances = places - first if mask is None else fn.select(mask, places - first, 0)
    is_spread = distances.compare("uge", _WINDOWS * 2 * lanes).any()
    with fn.when(is_spread):
        result.set((row + places).gather(mask))
    with fn.when(~is_spread):
        near = distances.convert("trunc", "i32")
        for start in range(0, _WINDOWS * 2 * lanes, 2 * lanes):
            with fn.when((near >= start).any() | int(start == 0)):
                halves = (first + start + n * lanes for n in range(2))
                low, high = ((row + at).to("float").load(lanes, fn.first_lanes((length - at).max(0))) for at in halves)
                found = fn.isa.permuted(low, high, near).bitcast(row.element)
                result.set(fn.select(near >= start, found, result.get()) if start else found)
    return result.get()
