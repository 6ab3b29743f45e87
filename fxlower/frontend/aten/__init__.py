"""Lowerings of aten ops, a file per family. Importing this package registers them all."""

from fxlower.frontend.aten import (  # noqa: F401
    activations,
    assembly,
    binary,
    convolution,
    creation,
    dropout,
    embeddings,
    fused,
    grid_sampling,
    indexing,
    linear,
    losses,
    norms,
    pooling,
    reductions,
    resampling,
    sorting,
    unary,
    views,
)
