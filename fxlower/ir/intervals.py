"""Integer ranges, for proving that one size is at least another."""

import math
from typing import NamedTuple


class Interval(NamedTuple):
    """Inclusive at both ends, either of which may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    def intersect(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


ANY_INTEGER = Interval()
ANY_SIZE = Interval(0)


def combine(kind: str, left: Interval, right: Interval) -> Interval:
    """The range of an operation of `dims.fold`."""
    match kind:
        case "add":
            return Interval(left.low + right.low, left.high + right.high)
        case "mul":
            corners = [a * b if a and b else 0 for a in left for b in right]
        case "floordiv" if right.low > 0:
            corners = [a if math.isinf(a) else a // b for a in left for b in right]
        case "floordiv":
            return Interval(0, left.high) if left.low >= 0 and right.low >= 0 else ANY_INTEGER
        case _:
            pick = min if kind == "min" else max
            return Interval(pick(left.low, right.low), pick(left.high, right.high))
    return Interval(min(corners), max(corners))
