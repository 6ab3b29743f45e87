"""Narrows the operands of linear layers, convolutions and attention. No other stage may change the answer."""

import functools
from collections.abc import Callable, Collection, Set
from dataclasses import replace
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import DType, Graph, Node, Op, Origin, Value, dims
from fxlower.ops import Tensor
from fxlower.ops.groups import group_of_each_row
from fxlower.ops.quantized import BLOCK, DEEPEST_SUM, dequantized, quantized, quantized_product
from fxlower.ops.weight_formats import WeightFormat, smallest_format
from fxlower.passes.once import Frozen, Rebuilding
from fxlower.passes.ranges import is_never_negative
from fxlower.passes.rule import as_matrix, made_by

FEWEST_INPUTS = BLOCK
FEWEST_OUTPUTS = 16
"""A smaller layer, such as a classifier's head or a router, would gain nothing."""
FEWEST_CHANNELS = 8
"""A convolution of fewer reads a picture or a sound, and every later layer would inherit its error."""
FEWEST_INPUTS_FOR_RESIDUALS = 1024
"""Massive activations arise in a transformer's widest layers. In the others, looking would slow a small model down."""
FEWEST_TABLE_ROWS = 4096
"""A smaller embedding, such as one of positions, would gain little."""
INT4_OUTPUTS = range(256, 16384)
"""Without calibration, layers with other numbers of outputs get 8 bits.

Narrow ones are cheap, and in a decoder these and the vocabulary's lose the most.
"""
_FLAT_SHARE, _LEAST_SHARE = 1 / 4, 2**-16
"""A column is flat below the first share of the mean spread. The second keeps a constant one from dividing by 0."""
_LAYERS = ops.Matmul, ops.GroupedMatmul, ops.Conv, ops.Attention, ops.Take


class Layer(NamedTuple):
    """A product or a convolution with frozen weights, or an attention."""

    origin: Origin
    weights: Set[int]
    """The graph's inputs that its matrix is made from."""
    product: "Product | Convolution | None" = None


class Product(NamedTuple):
    """The operands of a linear layer."""

    x: Tensor
    matrices: Tensor
    """[outputs, inputs], or for experts [groups, outputs, inputs]."""
    ends: Tensor | None = None
    is_sensitive: bool = False
    """Whether it keeps 8 bits where others get 4."""

    @property
    def smallest_format(self) -> WeightFormat:
        depth = self.matrices.shape[-1]
        return smallest_format(depth + -depth % BLOCK)

    def exact(self) -> Tensor:
        x, matrices = self.x, self.matrices.cast(self.x.dtype)
        return x @ matrices.swap_axes(0, 1) if self.ends is None else x.apply(ops.GroupedMatmul(), matrices, self.ends)

    def narrowed(self, precision: str) -> Tensor:
        x, matrices, ends, is_sensitive = self
        if precision == "bfloat16":
            return self._replace(x=x.cast(DType.BF16)).exact()
        if (depth := matrices.shape[-1]) > DEEPEST_SUM:
            first, second = (
                self._part(*part).narrowed(precision) for part in ((0, DEEPEST_SUM), (DEEPEST_SUM, depth - DEEPEST_SUM))
            )
            return first + second
        has_4_bits = precision == "int4" and matrices.shape[-2] in INT4_OUTPUTS and not is_sensitive
        format = self.smallest_format if has_4_bits else None
        if ends is None and _is_a_vocabulary(matrices):
            matrix, gains, means = _balanced(matrices)
            balanced = self._replace(x=x.widened() * gains, matrices=matrix)
            shift = (x.widened() * means).reduce("sum", [x.rank - 1])
            return balanced.with_codes(format, *quantized(matrix, format)) + shift
        return self.with_codes(format, *quantized(matrices.reshape([matrices.numel // depth, depth]), format))

    def _part(self, start: int, depth: int) -> "Product":
        rows, matrices = (each.slice(each.rank - 1, start, depth) for each in (self.x, self.matrices))
        return self._replace(x=rows, matrices=matrices)

    def with_codes(self, format: WeightFormat | None, codes: Tensor, scales: Tensor) -> Tensor:
        """The product, from what `quantized` gives for the rows of the matrices."""
        x, (*groups, depth), ends = self.x, self.matrices.shape, self.ends
        if ends is None:
            return quantized_product(x, codes, scales, format, with_residuals=depth >= FEWEST_INPUTS_FOR_RESIDUALS)
        rows, row_scales = x.apply_for_all(ops.Quantize())
        sums = rows.apply(ops.GroupedMatmul(format), codes.reshape([*groups, codes.shape[1]]), ends)
        return sums.cast(DType.F32) * scales.reshape(groups).take(0, group_of_each_row(ends, x.shape[0])) * row_scales


class Convolution(NamedTuple):
    """The operands of a convolution in one group."""

    op: ops.Conv
    x: Tensor
    weight: Tensor

    @property
    def matrices(self) -> Tensor:
        """[filters, window and channels]."""
        weight = self.weight
        return weight.move_axis(1, -1).reshape([weight.shape[0], dims.product(weight.shape[1:])])

    @property
    def by_images(self) -> ops.ImageConv:
        op, window = self.op, self.weight.shape[2:]
        return ops.ImageConv(op.strides, op.padding, op.dilations, window, is_signed=not is_never_negative(self.x))

    def narrowed(self, precision: str) -> Tensor:
        """It has no 4-bit form, since many pixels meet each weight."""
        op, x, weight = self
        if precision == "bfloat16":
            return x.cast(DType.BF16).apply(op, weight.cast(DType.BF16))
        by_windows = ops.QuantizedConv(op.strides, op.padding, op.dilations, weight.shape[2:])
        return x.apply(by_windows, *self.matrices.apply_for_all(ops.Quantize()))


Choose = Callable[[Layer, Callable[[], Tensor], Callable[[], Tensor]], Tensor | None]
"""Takes a layer that can be narrowed, and what builds its exact and its narrow result. None keeps it as it is."""
NoteExact = Callable[[Set[int], str], None]
"""Is told the weights of each layer that cannot be narrowed, and why."""


def narrow(
    graph: Graph,
    frozen: Frozen,
    trained: Collection[int],
    sensitive: Collection[int],
    precision: str,
    choose: Choose,
    note_exact: NoteExact,
    *,
    with_tables: bool,
    fewest_channels: int = FEWEST_CHANNELS,
) -> Graph:
    """The graph with its layers in that precision.

    `trained` has the inputs that are a layer's weights, and `sensitive` those of them that 4 bits would harm too much.
    Narrowing embeddings gains only where they will be saved.
    """

    def run(graph: Graph, frozen: Frozen) -> Graph:
        new, under_logarithms = Rebuilding(graph, frozen, run), _under_logarithms(graph)

        def narrowed(node: Node, x: Tensor, *others: Tensor) -> Tensor | None:
            op, exact = node.op, functools.partial(x.apply, node.op, *others)
            if isinstance(op, ops.Attention):
                rounding = functools.partial(x.apply, replace(op, may_round=True), *others)
                is_rounded = precision == "bfloat16" and x.dtype.widened is DType.F32
                return choose(Layer(node.origin, set()), exact, rounding) if is_rounded else None
            if isinstance(op, ops.Take):
                is_table = with_tables and op.axis == 0 and new.is_frozen(x) and _is_large_table(x)
                if not is_table or new.is_frozen(others[0]) or new.sources(x).isdisjoint(trained):
                    return None
                return choose(Layer(node.origin, new.sources(x)), exact, lambda: _rows(x, others[0], precision))
            weight = as_matrix(x, others[0]) if isinstance(op, ops.Matmul) else others[0]
            if weight is not None and not new.is_frozen(weight):
                weight = _before_widening(weight)
            if weight is None or not new.is_frozen(weight) or new.is_frozen(x):
                return None
            layer = Layer(node.origin, new.sources(weight))
            is_trained = not layer.weights.isdisjoint(trained)
            if reason := _why_exact(op, x, weight, fewest_channels, is_trained, node.output in under_logarithms):
                note_exact(layer.weights, reason)
                return None
            if isinstance(op, ops.Conv):
                convolution = Convolution(op, x, weight)
                return choose(layer._replace(product=convolution), exact, lambda: convolution.narrowed(precision))
            product = Product(x, _transposed(weight)) if isinstance(op, ops.Matmul) else Product(x, weight, others[1])
            product = product._replace(is_sensitive=not layer.weights.isdisjoint(sensitive))
            return choose(layer._replace(product=product), exact, lambda: product.narrowed(precision))

        for node in graph.nodes:
            new.builder.origin, is_layer = node.origin, isinstance(node.op, _LAYERS)
            new.replace(node, narrowed(node, *(new[value] for value in node.inputs)) if is_layer else None)
        return new.finish()

    return run(graph, frozen)


def _why_exact(
    op: Op, x: Tensor, weight: Tensor, fewest_channels: int, is_trained: bool, is_under_logarithm: bool
) -> str | None:
    """A matrix is [inputs, outputs]."""
    inputs, outputs = weight.shape[:2]
    if isinstance(op, ops.Conv):
        inputs, outputs = dims.product(weight.shape[1:]), weight.shape[0]
    if isinstance(op, ops.GroupedMatmul):
        outputs, inputs = weight.shape[1:]
    is_special = isinstance(op, ops.Conv) and (op.transposed or op.groups > 1)
    reasons = {
        "it is neither a parameter nor named `weight`": not is_trained,
        "a logarithm of its result would magnify the error of small values": is_under_logarithm,
        "it is not float32 or 16-bit": x.dtype.widened is not DType.F32,
        "its convolution is grouped or transposed": is_special,
        f"it has fewer than {FEWEST_INPUTS} inputs": inputs < FEWEST_INPUTS,
        f"it has fewer than {FEWEST_OUTPUTS} outputs": outputs < FEWEST_OUTPUTS,
        f"it reads fewer than {fewest_channels} channels": isinstance(op, ops.Conv)
        and weight.shape[1] < fewest_channels,
        f"its window has more than {DEEPEST_SUM} elements": isinstance(op, ops.Conv) and inputs > DEEPEST_SUM,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _under_logarithms(graph: Graph) -> set[Value]:
    """The values whose logarithm is taken after no more than a scale, a shift or a floor, as a filter bank's is."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        op = node.op
        function = op.function if isinstance(op, ops.Elementwise) else None
        if function in ("log", "log1p"):
            found.add(node.inputs[0])
        elif function in ("add", "mul", "div", "maximum") or isinstance(
            op, ops.Reshape | ops.Transpose | ops.Slice | ops.Cast
        ):
            varying = [value for value in node.inputs if ops.constant_of(value) is None]
            if node.output in found and len(varying) == 1:
                found.update(varying)
    return found


def _transposed(matrix: Tensor) -> Tensor:
    """The matrix's transpose, which is usually the weight itself.

    So its narrow form is computed alike for all its uses, and is held once.
    """
    made = made_by(matrix, ops.Transpose)
    return made[1][0] if made else matrix.swap_axes(0, 1)


def _is_large_table(x: Tensor) -> bool:
    is_matrix = x.rank == 2 and x.dtype.widened is DType.F32
    return is_matrix and x.shape[0] >= FEWEST_TABLE_ROWS and x.shape[1] >= FEWEST_INPUTS


def _rows(table: Tensor, indices: Tensor, precision: str) -> Tensor:
    """The table is narrowed just as a layer with the same weight is, so a tied one is held once."""
    if precision == "bfloat16":
        return table.cast(DType.BF16).take(0, indices).cast(table.dtype)

    def rows_of(matrix: Tensor) -> Tensor:
        codes, scales = (each.take(0, indices) for each in matrix.apply_for_all(ops.Quantize()))
        return dequantized(codes, scales, table.shape[1])

    if not _is_a_vocabulary(table):
        return rows_of(table).cast(table.dtype)
    balanced, gains, means = _balanced(table)
    return (rows_of(balanced) * gains + means).cast(table.dtype)


def _is_a_vocabulary(matrix: Tensor) -> bool:
    return bool(matrix.shape[0] >= INT4_OUTPUTS.stop)


def _balanced(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix as `balanced * gains + means`. Most columns have a gain of 1 and a mean of 0.

    A column's mean is taken out if it outweighs the spread, since it would use up the bits. A column that is nearly
    constant gets the others' spread, since it meets an activation that is massive in every row.
    """
    wide, (rows, columns) = matrix.widened(), matrix.shape
    means = wide.reduce("sum", [0]) / rows
    spreads = (((wide - means) * (wide - means)).reduce("sum", [0]) / rows).map("sqrt")
    shares = spreads / (spreads.reduce("sum", [1]) / columns)
    gains = (shares < _FLAT_SHARE).where(shares.map("maximum", _LEAST_SHARE), 1).reshape([columns])
    means = (spreads < means.map("abs")).where(means, 0).reshape([columns])
    return (wide - means) / gains, gains, means


def _before_widening(matrix: Tensor) -> Tensor:
    """A 16-bit weight that the model casts to f32, which is too large to count as frozen itself."""
    if transposed := made_by(matrix, ops.Transpose):
        return _before_widening(transposed[1][0]).apply(transposed[0])
    cast = made_by(matrix, ops.Cast)
    return cast[1][0] if cast and cast[1][0].dtype.is_half else matrix
