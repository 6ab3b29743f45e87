"""A `torch.compile` backend for CPUs: `torch.compile(model, backend="fxlower")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxlower.diagnostics.explain import explain
    from fxlower.diagnostics.export import ExportError, export
    from fxlower.diagnostics.reference import VerificationError
    from fxlower.diagnostics.report import Report
    from fxlower.pipeline.fallbacks import FallbackWarning
    from fxlower.program import Program, lower

__all__ = ["ExportError", "FallbackWarning", "Program", "Report", "VerificationError", "explain", "export", "lower"]

_HOMES = {
    "ExportError": "diagnostics.export",
    "FallbackWarning": "pipeline.fallbacks",
    "Program": "program",
    "Report": "diagnostics.report",
    "VerificationError": "diagnostics.reference",
    "explain": "diagnostics.explain",
    "export": "diagnostics.export",
    "lower": "program",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that loading an artifact needs neither torch nor sympy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fxlower' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxlower.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
