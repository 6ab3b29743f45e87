"""A `torch.compile` backend for CPUs: `torch.compile(model, backend="fxlower")`."""

from fxlower.program import Program, lower

__all__ = ["Program", "lower"]
