"""One-shot passes that put a graph in the form that an executor is fastest on. It picks those that it wants."""

from fxlower.passes.lowering.channels_last import ChannelsLast, Unfold, has_narrow_groups
from fxlower.passes.lowering.convolutions import Overlap, few_filters, folded_scales, transposed_convolutions
from fxlower.passes.lowering.demand import only_rows_that_are_read
from fxlower.passes.lowering.layout import choosing_layouts
from fxlower.passes.lowering.once import Pass
from fxlower.passes.lowering.reductions import long_reductions
from fxlower.passes.lowering.weights import Format, Prepack, PrepackedMatmul, for_microkernels

__all__ = [
    "ChannelsLast",
    "Format",
    "Overlap",
    "Pass",
    "Prepack",
    "PrepackedMatmul",
    "Unfold",
    "choosing_layouts",
    "few_filters",
    "folded_scales",
    "for_microkernels",
    "has_narrow_groups",
    "long_reductions",
    "only_rows_that_are_read",
    "transposed_convolutions",
]
