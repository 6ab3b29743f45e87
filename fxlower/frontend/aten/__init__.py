"""Lowerings of aten ops, a file per family. Importing this package registers them all."""

from fxlower.frontend.aten import (
    activations,
    assembly,
    binary,
    convolution,
    creation,
    indexing,
    linear,
    norms,
    pooling,
    reductions,
    resampling,
    sorting,
    unary,
    views,
)

__all__ = [
    "activations", "assembly", "binary", "convolution", "creation", "indexing", "linear", "norms", "pooling",
    "reductions", "resampling", "sorting", "unary", "views",
]  # fmt: skip
