"""Rewrites of the core graph."""

from fxlower.passes import movement, pointwise, ranges, recognition
from fxlower.passes.driver import Driver, Listener, Rewrite
from fxlower.passes.rule import Rule

SIMPLIFY: list[Rule] = [*movement.RULES, *ranges.RULES, *pointwise.RULES, *recognition.RULES]

PASSES: dict[str, list[Rule]] = {
    # Recognition comes first, while the graph still has the shape in which the program was written.
    "refine": [movement.drop_static_info_cast, recognition.recognise_rms_norm],
    "simplify": SIMPLIFY,
}

__all__ = ["PASSES", "SIMPLIFY", "Driver", "Listener", "Rewrite", "Rule"]
