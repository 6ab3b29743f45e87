"""A `torch.compile` backend for CPUs: `torch.compile(model, backend="fxlower")`."""

from fxlower.diagnostics.explain import explain
from fxlower.diagnostics.export import ExportError, export
from fxlower.diagnostics.report import Report
from fxlower.diagnostics.verify import VerificationError
from fxlower.pipeline import FallbackWarning
from fxlower.program import Program, lower

__all__ = ["ExportError", "FallbackWarning", "Program", "Report", "VerificationError", "explain", "export", "lower"]
