"""A `torch.compile` backend for CPUs: `torch.compile(model, backend="fxlower")`."""

import importlib
from typing import TYPE_CHECKING, Any

from fxlower.pipeline.cpython import collector_paused

if TYPE_CHECKING:
    from fxlower.adapter.fallbacks import FallbackWarning
    from fxlower.adapter.watch import refresh
    from fxlower.diagnostics.explain import explain
    from fxlower.diagnostics.export import ExportError, export
    from fxlower.diagnostics.report import Report
    from fxlower.dynamo.models import compile
    from fxlower.dynamo.statistics import Stats, stats
    from fxlower.frontend.capture.examples import resizable
    from fxlower.programs.loaded import load
    from fxlower.programs.lowering import lower
    from fxlower.programs.program import Program
    from fxlower.saved.container import ProgramFileError
    from fxlower.verification.reference import VerificationError

__all__ = [
    "ExportError",
    "FallbackWarning",
    "Program",
    "ProgramFileError",
    "Report",
    "Stats",
    "VerificationError",
    "compile",
    "explain",
    "export",
    "load",
    "lower",
    "refresh",
    "resizable",
    "stats",
]

_HOMES = {
    "ExportError": "diagnostics.export",
    "FallbackWarning": "adapter.fallbacks",
    "Program": "programs.program",
    "ProgramFileError": "saved.container",
    "Report": "diagnostics.report",
    "Stats": "dynamo.statistics",
    "VerificationError": "verification.reference",
    "compile": "dynamo.models",
    "explain": "diagnostics.explain",
    "export": "diagnostics.export",
    "load": "programs.loaded",
    "lower": "programs.lowering",
    "refresh": "adapter.watch",
    "resizable": "frontend.capture.examples",
    "stats": "dynamo.statistics",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that loading a program does not import torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fxlower' has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(f"fxlower.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
