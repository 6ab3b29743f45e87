import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxlower.ir import CompilerBug, DType, ShapeError, Sizes, Value, parse_type, verify
from tests.support import core_graph

dtypes = st.sampled_from([str(dtype) for dtype in DType if dtype is not DType.OPAQUE])
entries = st.sampled_from(["?", "batch", "n", "ß", "lambda", "E", "I"]) | st.integers(0, 10**9).map(str)
valid = st.builds("{}[{}]".format, dtypes, st.just("*") | st.lists(entries, max_size=6).map(",".join))
near_misses = st.builds(
    lambda text, at, noise: text[:at] + noise + text[at + 1 :], valid, st.integers(0, 12), st.text(max_size=2)
)


@given(valid)
def test_a_type_prints_as_it_was_written(text):
    assert str(parse_type(text, Sizes())) == text


@settings(max_examples=500)
@given(st.text() | near_misses)
def test_any_string_gives_a_type_or_an_error_that_quotes_it(text):
    try:
        printed = str(parse_type(text, Sizes()))
    except ValueError as error:
        printed = str(error)
        assert repr(text) in printed
    else:
        assert str(parse_type(printed, Sizes())) == printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("float32[2]", "unknown dtype"),
        ("f32", "not a type"),
        ("f32[-1]", "size '-1'"),
        ("f32[2,*]", r"size '\*'"),
        ("f32[2,,3]", "size ''"),
        (f"f32[{'1,' * 64}1]", "limit is 64"),
    ],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_type(text, Sizes())


def meet(left, right):
    sizes = Sizes()
    return str(parse_type(left, sizes).meet(sizes, parse_type(right, sizes)))


@pytest.mark.parametrize(
    ("left", "right", "both"),
    [("f32[?,3]", "f32[2,?]", "f32[2,3]"), ("f32[*]", "f32[n,4]", "f32[n,4]"), ("f32[?]", "f32[n]", "f32[n]")],
)
def test_known_beats_unknown(left, right, both):
    assert meet(left, right) == meet(right, left) == both


@pytest.mark.parametrize("other", ["f32[3,4]", "f32[2]", "f64[2,4]"])
def test_contradictions_have_no_meet(other):
    with pytest.raises(ShapeError):
        meet("f32[2,?]", other)


def test_the_verifier_catches_a_wrong_type_and_a_wrong_order():
    graph = core_graph(lambda x: (-x).swap_axes(0, 1), "f32[2,3]")
    verify(graph)
    graph.nodes.reverse()
    with pytest.raises(CompilerBug, match="not yet defined"):
        verify(graph)
    graph.nodes.reverse()
    graph.outputs[0].type = graph.inputs[0].type
    with pytest.raises(CompilerBug, match="but infers"):
        verify(graph)
    with pytest.raises(CompilerBug, match="does not define"):
        verify(type(graph)([], [], [Value(graph.inputs[0].type)], graph.sizes))
