"""Convolutions and pools on activations whose channels come last, where vectors run along the channels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

from fxlower import ops
from fxlower.executors.native.dialect.convolutions import Overlap
from fxlower.executors.native.dialect.weights import Format, Prepack, in_whole_words, is_worth_packing, prepacked
from fxlower.ir import DType, Node, Op, Shape, Sizes, TensorType, dims
from fxlower.ops import Tensor
from fxlower.ops.heavy import Windowed
from fxlower.ops.quantized import BLOCK, in_steps, peaks_of, product_of_codes, rotated
from fxlower.ops.weight_formats import BIAS
from fxlower.passes.once import IsFrozen
from fxlower.passes.rule import made_by

Taps = TypeVar("Taps", bound=Any)

FEWEST_CHANNELS = 8
"""With fewer channels, most lanes would be empty."""
ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float's last bits."""
_WIDEST_DEPTHWISE_WINDOW = 64
_FEWEST_WINOGRAD_CHANNELS, _WINOGRAD_CHANNEL_MULTIPLE, _FEWEST_WINOGRAD_PIXELS = 32, 16, 36
_FEWEST_PIXELS_TO_PACK = 256
"""With fewer pixels, packing weights that are not frozen costs more than transposing the activations."""


@dataclass(frozen=True)
class ChannelsLast(Op):
    """An op whose first operand and result have their axis 1 at the end.

    A convolution has narrow groups, or suits Winograd's method. A third operand is its weight, packed for that kernel.
    """

    op: ops.Conv | ops.Pool | Overlap
    is_heavy = True

    @property
    def name(self) -> str:
        return f"{self.op.name}_channels_last"

    def infer(self, sizes: Sizes, x: TensorType, *weights: TensorType) -> TensorType:
        first = x.with_shape((x.shape[0], x.shape[-1], *x.shape[1:-1]))
        result = self.op.infer(sizes, first, *weights[:1])
        return result.with_shape((result.shape[0], *result.shape[2:], result.shape[1]))


@dataclass(frozen=True)
class Unfold(Windowed):
    """The windows over all axes but the first, as [batch, *places, *window]. The padding is zeros."""

    places: Shape
    window: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], *self.places, *self.window))


@dataclass(frozen=True)
class Rotate(ops.Quantize):
    """The first half of `Quantize`: the rotated rows, and the largest magnitude in each."""

    def infer(self, sizes: Sizes, x: TensorType) -> tuple[TensorType, ...]:
        return tuple(each.with_dtype(DType.F32) for each in super().infer(sizes, x))

    def expand(self, x: Tensor) -> tuple[Tensor, ...]:
        return (rows := rotated(x)), peaks_of(rows)


class Method(Enum):
    POOL = auto()
    DEPTHWISE = auto()
    POINTWISE = auto()
    WINDOWS = auto()
    WINOGRAD = auto()
    TRANSPOSED = auto()
    QUANTIZED = auto()


def has_narrow_groups(op: ops.Conv, weight: Shape) -> bool:
    """Whether a vector of the results needs just the same vector of the channels."""
    filters, channels = weight[:2]
    return channels in (1, 2, 4, 8) and op.groups > 1 and filters == op.groups * channels >= FEWEST_CHANNELS


def method_for(node: Node) -> Method | None:
    """How to run a node with its channels last.

    None for a node that is no convolution or pool, or that is quicker with its channels first.
    """
    op = node.op
    if isinstance(op, ops.NarrowConv):
        return Method.QUANTIZED
    if isinstance(op, ops.Pool):
        return Method.POOL if dims.typical(node.output.type.shape[1]) >= FEWEST_CHANNELS else None
    if not (isinstance(op, ops.Conv) and (weight := node.inputs[1].type).is_static and weight.numel):
        return None
    (filters, channels, *window), is_f32 = weight.shape, node.output.type.dtype is DType.F32
    if op.transposed:
        return Method.TRANSPOSED if op.groups == 1 and channels >= FEWEST_CHANNELS else None
    if has_narrow_groups(op, weight.shape):
        return Method.DEPTHWISE if is_f32 and window[-1] * channels <= _WIDEST_DEPTHWISE_WINDOW else None
    if max(filters // op.groups, channels // 2) < FEWEST_CHANNELS or (op.groups > 1 and not is_f32):
        return None
    is_plain = is_f32 and (window, op.strides) == ([3, 3], (1, 1))
    is_deep = all(
        n >= _FEWEST_WINOGRAD_CHANNELS and n % _WINOGRAD_CHANNEL_MULTIPLE == 0 for n in (filters // op.groups, channels)
    )
    pixels = dims.product(node.output.type.shape[2:])
    is_small = isinstance(pixels, int) and pixels < _FEWEST_WINOGRAD_PIXELS * math.prod(op.dilations)
    if is_plain and is_deep and not is_small:
        return Method.WINOGRAD
    return Method.POINTWISE if math.prod(window) == op.groups == 1 else Method.WINDOWS


@dataclass(frozen=True)
class Lowering:
    format_of: Callable[[DType], Format]
    is_frozen: IsFrozen

    def __call__(self, node: Node, method: Method, x: Tensor, *weights: Tensor) -> Tensor | None:
        """The node's result. Both x and the result have their channels last. None leaves the node as it is."""
        op, places = node.op, node.output.type.shape[2:]
        if isinstance(op, ops.Pool):
            return x.apply(ChannelsLast(op))
        if isinstance(op, ops.QuantizedConv):
            codes, scales = weights
            return product_of_codes(_quantized_windows(op, x, places), codes, scales)
        if isinstance(op, ops.ImageConv):
            return self._of_images(op, x, places, *weights)
        assert isinstance(op, ops.Conv)
        (weight,) = weights
        if method is Method.TRANSPOSED:
            return self._transposed(op, x, weight, node.output.type.shape)
        if method is Method.DEPTHWISE:
            by_tap = weight.widened().reshape([weight.shape[0], math.prod(weight.shape[1:])])
            return x.apply(ChannelsLast(op), weight, by_tap.apply(Prepack(weight.shape[0], 1)))
        if method is Method.WINOGRAD and self.format_of(weight.dtype).depth == 1:  # Else narrow products gain more.
            packing = Prepack(self.format_of(DType.F32).lanes, 1)
            transformed = [_for_winograd(weight.widened()).apply(packing)] if self.is_frozen(weight) else []
            return x.widened().apply(ChannelsLast(op), weight.widened(), *transformed)
        return self._dense(op, x, weight, places)

    def _dense(self, op: ops.Conv, x: Tensor, weight: Tensor, places: Shape) -> Tensor | None:
        filters, channels, *window = weight.shape
        taps, is_f32 = math.prod(window), x.dtype.widened is DType.F32
        if is_f32 and (taps > 1 or op.groups > 1):  # Nothing may lie between the windows and their product.
            form = self.format_of(weight.dtype)
            if channels % form.depth and op.groups == 1:
                x, weight = in_whole_words(x, form), in_whole_words(weight, form, axis=1)
                channels = weight.shape[1]
            elif taps * channels % form.depth:
                weight = weight.widened()
            x = x.cast(self.format_of(weight.dtype).broadcast)
        windows = _windows(op, x, places, tuple(window), op.groups)
        matrices = weight.reshape([filters, channels, taps]).swap_axes(1, 2)
        matrices = matrices.reshape([op.groups, filters // op.groups, taps * channels])
        if op.groups == 1 and (taps == 1 or not is_f32):
            return self._linear(windows.squeeze(x.rank - 1), matrices.squeeze(0))
        pixels = dims.typical(dims.product((x.shape[0], *places)))
        if op.groups == 1 and pixels < min(_FEWEST_PIXELS_TO_PACK, filters) and not self.is_frozen(weight):
            return None
        return prepacked(windows, matrices, self.format_of(weight.dtype)).reshape((x.shape[0], *places, filters))

    def _of_images(self, op: ops.ImageConv, x: Tensor, places: Shape, codes: Tensor, scales: Tensor) -> Tensor:
        """The codes are written with their padding. If the microkernel takes the other sign, they are shifted."""
        form, filters = self.format_of(DType.I8), codes.shape[0]
        zero = {(DType.I8, DType.U8): BIAS, (DType.U8, DType.I8): -BIAS}.get((op.code_dtype, form.broadcast), 0)
        scaled, steps = op.in_steps(x, _peaks_of_images(x))
        pixels = _last_bits(scaled + (ROUNDER + zero), form.broadcast).pad([(0, 0), *op.padding, (0, 0)], zero)
        unpadded = replace(op, padding=((0, 0),) * len(op.window))
        by_tap = in_whole_words(codes.reshape([filters, math.prod(op.window), x.shape[-1]]), form)
        windows = _windows(unpadded, in_whole_words(pixels, form), places, op.window, 1)
        sums = prepacked(windows, by_tap.reshape([1, filters, by_tap.numel // filters]), form).squeeze(x.rank - 1)
        if zero:
            sums = sums - (codes.cast(DType.I32).reduce("sum", [1]) * zero).reshape([filters])
        return sums.cast(DType.F32) * (scales.reshape([filters]) * steps)

    def _transposed(self, op: ops.Conv, x: Tensor, weight: Tensor, shape: Shape) -> Tensor:
        channels, filters, *window = weight.shape
        matrix = weight.reshape([channels, filters, math.prod(window)]).transpose([2, 1, 0])
        products = self._linear(x, matrix.reshape([math.prod(window) * filters, channels]))
        count = len(window)
        order = 0, *range(1 + count, 1 + 2 * count), *range(1, 1 + count), 1 + 2 * count
        spread = products.reshape((*x.shape[:-1], *window, filters)).transpose(order)
        return spread.apply(ChannelsLast(Overlap(op, shape)))

    def _linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        pays = self.is_frozen(matrix) or is_worth_packing(matrix, dims.product(x.shape[:-1]))
        if pays and x.dtype.widened is DType.F32:
            return prepacked(x, matrix, self.format_of(x.dtype))
        return x @ matrix.swap_axes(0, 1)


def _windows(op: Windowed, x: Tensor, places: Shape, window: tuple[int, ...], groups: int) -> Tensor:
    """[batch, *places, groups, window and channels]."""
    batch, *_, channels = x.shape
    members = channels // groups
    shape = batch, *places, groups, math.prod(window) * members
    if max(*window, *op.strides) == 1 and not any(map(any, op.padding)):
        return x.reshape(shape)
    if groups > 1 or op.dilations[-1] > 1 or window[-1] == 1 or channels >= 2 * FEWEST_CHANNELS:
        geometry = (*op.strides, members), (*op.padding, (0, 0)), (*op.dilations, 1)
        return x.apply(Unfold(*geometry, (*places, groups), (*window, members))).reshape(shape)
    # A row of the window is one run of memory, which makes up for the few channels. They are cheap to pad, too.
    padded = x.pad([(0, 0), *op.padding, (0, 0)])
    lines = padded.reshape((*padded.shape[:-2], padded.shape[-2] * channels))
    strides, window = ((*each[:-1], each[-1] * channels) for each in (op.strides, window))
    return lines.apply(Unfold(strides, ((0, 0),) * len(window), op.dilations, places, window)).reshape(shape)


def _quantized_windows(op: ops.QuantizedConv, x: Tensor, places: Shape) -> Sequence[Tensor]:
    """If a pixel is whole blocks, it is rotated once for all the windows that hold it."""

    def windows(pixels: Tensor) -> Tensor:
        return _windows(op, pixels, places, op.window, 1).squeeze(x.rank - 1)

    if x.shape[-1] % BLOCK or math.prod(op.window) <= math.prod(op.strides):
        return windows(x).apply_for_all(ops.Quantize())
    pixels, peaks = x.apply_for_all(Rotate())
    scaled, scales = in_steps(windows(pixels), windows(peaks).reduce("max", [x.rank - 1]))
    return _last_bits(scaled + ROUNDER, DType.I8), scales


def _last_bits(x: Tensor, dtype: DType) -> Tensor:
    return x.apply(ops.Bitcast(DType.I32)).cast(dtype)


def _peaks_of_images(x: Tensor) -> Tensor:
    """The largest magnitudes. They are taken of the bits, which need no widening, and by rows, which threads share."""
    if (moved := made_by(x, ops.Transpose)) and moved[0].permutation[0] == 0:
        return _peaks_of_images(moved[1][0])
    word = DType.I16 if x.dtype.is_half else DType.I32
    by_rows = (x.apply(ops.Bitcast(word)) & word.highest).reduce("max", range(2, x.rank))
    return by_rows.reduce("max", [1]).apply(ops.Bitcast(x.dtype)).widened()


def _for_winograd(weight: Tensor) -> Tensor:
    """[filters, 16 * channels]."""
    filters, channels, _, _ = weight.shape
    for axis in (3, 2):
        weight = ops.concat(winograd_filter(*(weight.slice(axis, tap, 1) for tap in range(3))), axis)
    return weight.move_axis(1, -1).reshape([filters, 16 * channels])


def winograd_filter(first: Taps, middle: Taps, last: Taps) -> list[Taps]:
    """F(2, 3)'s transform of three taps. The middle two are left doubled, since halving their products is free."""
    outer = first + last
    return [first, outer + middle, outer - middle, last]
