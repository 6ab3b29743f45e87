"""From FX graphs to core graphs."""

from fxlower.frontend.aten.recurrent import RECURRENT_LAYERS
from fxlower.frontend.capture.hazards import Unfaithful
from fxlower.frontend.capture.repeats import disturbs_tracing
from fxlower.frontend.capture.sources import source_of
from fxlower.frontend.entry import lower_captured, lower_typed
from fxlower.frontend.interpret.lowered import Lowered

__all__ = [
    "RECURRENT_LAYERS",
    "Lowered",
    "Unfaithful",
    "disturbs_tracing",
    "lower_captured",
    "lower_typed",
    "source_of",
]
