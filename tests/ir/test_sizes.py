import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fxlower.ir import ShapeError, Sizes, dims
from fxlower.ir.intervals import Interval

FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]
DIVISIONS = [(dims.floor_div, operator.floordiv), (dims.mod, operator.mod)]
RELATIONS = {"==": operator.eq, ">=": operator.ge, "!=": operator.ne}

leaves = st.sampled_from("abc") | st.integers(-3, 6)
divisors = st.sampled_from([2, 3, 4, -2, "c"])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(FUNCTIONS), inner, inner) | st.tuples(st.sampled_from(DIVISIONS), inner, divisors)
    ),
    max_leaves=5,
)
points = st.fixed_dictionaries({"a": st.integers(0, 5), "b": st.integers(0, 5), "c": st.integers(1, 5)})


def build(tree, point=None):
    """The tree as a dim, or as its value at a point."""
    if isinstance(tree, tuple):
        return tree[0][point is not None](build(tree[1], point), build(tree[2], point))
    return tree if isinstance(tree, int) else point[tree] if point else dims.symbol(tree)


def declared():
    sizes = Sizes()
    return sizes, sizes.declare("a"), sizes.declare("b"), sizes.declare("c", Interval(1))


@settings(max_examples=300)
@given(trees, points)
def test_simplifying_keeps_the_value_within_its_range(tree, point):
    sizes, *_ = declared()
    value = build(tree, point)
    assert dims.evaluate(sizes.simplify(build(tree)), point) == value
    low, high = sizes.range(build(tree))
    assert low <= value <= high


@settings(max_examples=300)
@given(st.lists(st.tuples(trees, st.sampled_from(list(RELATIONS)), trees), min_size=1, max_size=3), trees, points)
def test_checks_pass_exactly_when_the_requirements_hold(requirements, probe, point):
    sizes, *_ = declared()
    holds = all(RELATIONS[relation](build(a, point), build(b, point)) for a, relation, b in requirements)
    try:
        for a, relation, b in requirements:
            sizes.require(build(a), relation, build(b), "required")
    except ShapeError:
        assert not holds
        return
    values = ((dims.evaluate(c.left, point), c.relation, dims.evaluate(c.right, point)) for c in sizes.checks)
    assert all(RELATIONS[relation](a, b) for a, relation, b in values) == holds
    assume(holds)
    assert dims.evaluate(sizes.simplify(build(probe)), point) == build(probe, point)


def test_one_size_has_one_spelling():
    _, a, b, _ = declared()
    assert dims.floor_div(a - 1, 2) + 1 == dims.floor_div(a + 1, 2)
    assert dims.floor_div(dims.floor_div(a, 2), 2) == dims.floor_div(a, 4)
    assert dims.floor_div(6 * a * b, 3 * b) == 2 * a
    assert type(dims.normal(a + 1 - a)) is int


def test_queries_add_no_check():
    sizes, a, b, c = declared()
    assert sizes.is_at_least(a * c, a)
    assert sizes.is_at_least(a, dims.minimum(a, b))
    assert sizes.is_different(2 * a, 1)
    assert not sizes.is_equal(a, b)
    assert not sizes.is_different(a, b)
    assert not sizes.checks


def test_equalities_reach_a_fixed_point():
    sizes, a, b, c = declared()
    sizes.require_equal(a * b, 12)
    sizes.require_equal(c, a + b)
    sizes.require_equal(a, 3)
    assert sizes.simplify_all((a, b, c)) == (3, 4, 7)


def test_a_check_that_becomes_provable_vanishes():
    sizes, a, _, _ = declared()
    sizes.require_equal(dims.mod(a, 4), 0)
    sizes.require(a, ">=", 3, "long enough")
    sizes.require_equal(a, 8)
    assert [str(check) for check in sizes.checks] == ["a == 8"]


def test_compatibility_is_not_transitive():
    sizes, a, _, _ = declared()
    sizes.require_equal(2, a)
    with pytest.raises(ShapeError, match="2 == 3 cannot hold"):
        sizes.require_equal(a, 3)


def test_an_input_size_is_never_expressed_by_a_later_one():
    sizes, a, _, _ = declared()
    count = sizes.fresh()
    sizes.require_equal(a, 2 * count)
    assert sizes.simplify(a) == a
    assert sizes.is_equal(2 * count, a)


def test_what_a_subgraph_requires_stays_in_it():
    sizes, a, _, _ = declared()
    sizes.child().require_equal(a, 2)
    assert sizes.simplify(a) == a
    assert not sizes.checks
