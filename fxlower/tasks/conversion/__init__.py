"""From a Hugging Face model to one file. Only this package knows transformers."""

from fxlower.tasks.conversion.converting import ConversionError, Report, convert

__all__ = ["ConversionError", "Report", "convert"]
