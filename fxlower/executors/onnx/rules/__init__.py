"""What each core op becomes in ONNX. Importing the modules registers their rules with `translate`."""

from fxlower.executors.onnx.rules import composites, elementwise, heavy, indexing, movement, reduction

__all__ = ["composites", "elementwise", "heavy", "indexing", "movement", "reduction"]
