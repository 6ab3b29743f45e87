"""From FX graphs to core graphs."""

from fxlower.frontend.capture import capture
from fxlower.frontend.entry import lower_captured, lower_typed
from fxlower.frontend.hazards import Unfaithful
from fxlower.frontend.lowered import Lowered
from fxlower.frontend.sources import source_of

__all__ = ["Lowered", "Unfaithful", "capture", "lower_captured", "lower_typed", "source_of"]
