"""Calibrates convolutions for `ops.ImageConv`, which is much quicker than the usual scheme, and less robust."""

import torch
import torch.nn.functional as F

from fxlower import ops
from fxlower.calibration.rounding import UNROTATED, Moments, rounded
from fxlower.ir import DType, Graph, Value
from fxlower.ops.weight_formats import LARGEST
from fxlower.passes.once import Frozen, Rebuilding

FEWEST_CHANNELS = 3
"""A picture's own channels are enough here, since it is measured what rounding them costs."""
_MOST_NOISE = 0.03
"""The most that rounding may add to a layer's results, relative to their root mean square."""
_MOST_WINDOWS = 1024
"""So many windows of each image stand for the rest."""
_ROUNDING_VARIANCE = 1 / 12
_HALF_A_PLACE_MORE = 1 + 2**-8.5
"""Adds, on average, the half of bfloat16's last place that truncating takes away."""


class WindowMoments:
    """What the samples show of one convolution's inputs."""

    def __init__(self, depth: int) -> None:
        self._moments, self._squares, self._noise = Moments(depth, UNROTATED), torch.zeros(depth), 0.0

    def add(self, op: ops.ImageConv, images: torch.Tensor) -> None:
        for image in images.float():
            rows = _some_windows(op, image)
            self._moments.add(rows)
            self._squares += rows.square().sum(0)
            self._noise += len(rows) * _ROUNDING_VARIANCE * float(image.abs().max() / op.code_dtype.highest) ** 2

    def rounded(self, matrices: list[torch.Tensor]) -> list[list[torch.Tensor] | None]:
        """The codes and the scales of each, or None if it is better off with the usual scheme."""
        feedback = self._moments.feedback()
        found = [rounded(x, feedback, None, UNROTATED) if self._suits(x) else None for x in matrices]
        return [each and [each[0][:, : len(self._squares)].contiguous(), each[1]] for each in found]

    def _suits(self, matrix: torch.Tensor) -> bool:
        """Filters count in units of their codes, since a norm may give the smallest as much say as the largest."""
        codes = (matrix.float() * LARGEST / matrix.abs().amax(1, keepdim=True)).nan_to_num(0, 0, 0)
        gains = codes.square().sum(0)
        noise = self._noise * gains.sum() + len(codes) * _ROUNDING_VARIANCE * self._squares.sum()
        return bool(noise < _MOST_NOISE**2 * gains @ self._squares)


def _some_windows(op: ops.ImageConv, image: torch.Tensor) -> torch.Tensor:
    """Rows of [*window, channels]."""
    windows = F.pad(image, [width for pair in reversed(op.padding) for width in pair])
    for axis, (size, stride, dilation) in enumerate(zip(op.window, op.strides, op.dilations, strict=True), 1):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    places = windows.shape[1 : image.dim()]
    chosen = torch.randperm(places.numel(), generator=torch.Generator().manual_seed(0))[:_MOST_WINDOWS]
    return windows.movedim(0, -1)[torch.unravel_index(chosen, places)].flatten(1)


def with_16_bit_images(graph: Graph, frozen: Frozen) -> Graph:
    """Holds what an `ImageConv` reads in bfloat16, for all its readers. That halves the memory that they pass over."""
    convolved = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.ImageConv)}
    held = {x for x in convolved if x.node and x.type.dtype is DType.F32} - set(graph.outputs)
    new, halves = Rebuilding(graph, frozen, lambda body, _: body), dict[Value, ops.Tensor]()
    for node in graph.nodes:
        new.builder.origin = node.origin
        if isinstance(node.op, ops.ImageConv) and node.inputs[0] in held:
            new.replace(node, halves[node.inputs[0]].apply(node.op, *(new[each] for each in node.inputs[1:])))
        else:
            new.replace(node, None)
        for value in filter(held.__contains__, node.outputs):
            halves[value] = _cut_to_bfloat16(new[value])
            new.new[value] = halves[value].widened().value
    return new.finish()


def _cut_to_bfloat16(x: ops.Tensor) -> ops.Tensor:
    """Nearly as close as a cast, which must treat ties, NaN and denormals apart, and so takes longer."""
    bits = (x * _HALF_A_PLACE_MORE).apply(ops.Bitcast(DType.I32))
    return bits.map("shift_right", 16).cast(DType.I16).apply(ops.Bitcast(DType.BF16))
