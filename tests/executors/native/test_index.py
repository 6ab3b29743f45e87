"""Simplified index arithmetic must give what plain integers give."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from fxlower.executors.native.expr import index as ix
from fxlower.ir import dims

N = dims.symbol("n")
EXTENTS = [1, 2, 3, 4, 6, 12, N, 2 * N, N + 1, 3 * N + 3]


def evaluate(term, values):
    match term:
        case ix.Index():
            return sum(times * math.prod(evaluate(a, values) for a in atoms) for atoms, times in term.terms.items())
        case ix.Size():
            return abs(dims.evaluate(term.dim, values))
        case ix.Var():
            return values[term.name]
    quotient, remainder = divmod(evaluate(term.dividend, values), evaluate(term.divisor, values))
    return quotient if isinstance(term, ix.Quotient) else remainder


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_simplification_keeps_values_and_bounds(data):
    values = {"n": data.draw(st.integers(1, 5))}

    def extent():
        dim = data.draw(st.sampled_from(EXTENTS))
        return ix.size(dim), dims.evaluate(dim, values)

    index, expected = ix.ZERO, 0
    for step in range(data.draw(st.integers(1, 7))):
        size, number = extent()
        match data.draw(st.sampled_from(["nest", "nest", "shift", "flip", "div", "mod"])):
            case "nest":
                values[f"v{step}"] = data.draw(st.integers(0, number - 1))
                index, expected = index * size + ix.Var(f"v{step}", size).index, expected * number + values[f"v{step}"]
            case "shift":
                index, expected = index + size - 3, expected + number - 3
            case "flip":
                index, expected = size - 1 - index, number - 1 - expected
            case "div":
                index, expected = index // size, expected // number
            case "mod":
                index, expected = index % size, expected % number
        assert evaluate(index, values) == expected
        if index.is_within(size):
            assert 0 <= expected < number


def test_flattening_undoes_unflattening():
    shape = ix.extents((N, 12, N + 1, 64))
    offset = ix.Var("i", ix.product(shape)).index
    assert ix.flatten(ix.unflatten(offset, shape), shape) == offset


def test_splitting_heads_leaves_no_division():
    split, merged = ix.extents((N, 12, 64)), ix.extents((N, 768))
    point = tuple(ix.Var(name, extent).index for name, extent in zip("ihd", split, strict=True))
    assert ix.reshape(ix.reshape(point, split, merged), merged, split) == point
