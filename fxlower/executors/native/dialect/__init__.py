"""The native executor's own ops, and the one-shot passes that put a graph in the form that it is fastest on."""

from fxlower.executors.native.dialect.attention import attention_in_blocks
from fxlower.executors.native.dialect.batching import Join, Split, batched
from fxlower.executors.native.dialect.channels_last import ROUNDER, ChannelsLast, Rotate, Unfold, has_narrow_groups
from fxlower.executors.native.dialect.convolutions import (
    Overlap,
    few_filters,
    folded_scales,
    transposed_convolutions,
    wide_transposed_windows,
)
from fxlower.executors.native.dialect.demand import only_rows_that_are_read
from fxlower.executors.native.dialect.layout import choosing_layouts
from fxlower.executors.native.dialect.reductions import long_reductions
from fxlower.executors.native.dialect.weights import (
    Format,
    Grouped,
    Prepack,
    PrepackedMatmul,
    Sparse,
    WhereComputed,
    WithSums,
    for_microkernels,
)

__all__ = [
    "ROUNDER",
    "ChannelsLast",
    "Format",
    "Grouped",
    "Join",
    "Overlap",
    "Prepack",
    "PrepackedMatmul",
    "Rotate",
    "Sparse",
    "Split",
    "Unfold",
    "WhereComputed",
    "WithSums",
    "attention_in_blocks",
    "batched",
    "choosing_layouts",
    "few_filters",
    "folded_scales",
    "for_microkernels",
    "has_narrow_groups",
    "long_reductions",
    "only_rows_that_are_read",
    "transposed_convolutions",
    "wide_transposed_windows",
]
