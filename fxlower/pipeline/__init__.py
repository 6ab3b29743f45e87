"""The stages of a compilation, put together."""

from fxlower.pipeline.fallbacks import Fallback, FallbackError, FallbackWarning, fallbacks_of
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Compiled, compile_captured, compile_graph, legalise, optimise

__all__ = [
    "Compiled", "Fallback", "FallbackError", "FallbackWarning", "Observer", "compile_captured", "compile_graph",
    "fallbacks_of", "legalise", "optimise",
]  # fmt: skip
