from fxlower.frontend.aten.decompositions import DECOMPOSITIONS
from fxlower.frontend.lowering import LOWERINGS
from fxlower.frontend.rules.complexes import COMPLEX_LOWERINGS
from tests.conformance.op_support import CORE_ELSEWHERE, PAGE, core_overloads, render


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "run: python -m tests.conformance.op_support"


def test_every_core_overload_is_lowered_or_accounted_for():
    unlowered = set(core_overloads()) - set(LOWERINGS | COMPLEX_LOWERINGS)
    missing = {each.__name__.removesuffix(".default").removesuffix(".int") for each in unlowered}
    assert missing == set(" ".join(CORE_ELSEWHERE.values()).split())


def test_no_op_has_both_a_lowering_and_a_decomposition():
    """The decomposition would compute what the lowering left for eager to refuse."""
    assert not LOWERINGS.keys() & DECOMPOSITIONS.keys()
