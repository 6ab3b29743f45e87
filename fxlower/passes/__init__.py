"""Rewrites of the core graph."""

from fxlower.passes import movement, pointwise, ranges, recognition
from fxlower.passes.driver import Driver, Listener, Rewrite
from fxlower.passes.rule import Rule

REFINE: list[Rule] = [movement.drop_static_info_cast, recognition.recognise_rms_norm]
"""Recognition comes first, while the graph still has the shape in which the program was written."""
SIMPLIFY: list[Rule] = [*movement.RULES, *ranges.RULES, *pointwise.RULES, *recognition.RULES]

__all__ = ["REFINE", "SIMPLIFY", "Driver", "Listener", "Rewrite", "Rule"]
