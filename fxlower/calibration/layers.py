"""Finds a graph's layers, exposes their inputs, adds noise to them, and puts codes in place of their weights."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fxlower.adapter.compiled import Compiled
from fxlower.adapter.frozen import Frozen
from fxlower.adapter.tensors import TENSORS
from fxlower.calibration import images
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array, DType, Graph, TensorType, Value
from fxlower.ir.fingerprint import structure_digest
from fxlower.ir.interface import Argument, Interface, Role
from fxlower.ops import ImageConv, Tensor
from fxlower.ops.evaluation import run_graph
from fxlower.ops.quantized import DEEPEST_SUM
from fxlower.ops.weight_formats import WeightFormat
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.precision import INT4_OUTPUTS, Convolution, Layer, Product, narrow
from fxlower.passes.preparation import ancestors
from fxlower.runtime.artifact import Result, WriteBack

Operands = Mapping[Hashable, Sequence[torch.Tensor]]
"""Some tensors for each weight."""


class Rebuilt(NamedTuple):
    graph: Graph
    interface: Interface
    tensors: list[torch.Tensor]
    """The further weights that it takes."""


class Linear(NamedTuple):
    """One use of a weight, by a linear layer or by a convolution of images."""

    weight: Hashable
    """A key that is equal for the uses of one weight."""
    rows: Value
    """For a convolution, its images."""
    ends: Value | None
    convolution: ImageConv | None
    shape: tuple[int, ...]
    format: WeightFormat | None
    """What it gets unless it proves sensitive."""
    matrices: Callable[[], torch.Tensor]


class Layers:
    """The layers of one function.

    A vocabulary's layer keeps its plain rounding, which a tied embedding shares. So does a convolution along a line:
    one scale for all of a sound would erase its quiet parts.
    """

    def __init__(self, compiled: Compiled, weights: Sequence[torch.Tensor]) -> None:
        self._compiled, self._interface = compiled, compiled.lowered.interface
        self._settings = compiled.settings(
            Frozen(dict(zip(self._interface.positions(Role.WEIGHT), weights, strict=True)))
        )
        self.found: list[Linear] = []
        self._graph = self._rebuilt(lambda linear, product: self.found.append(linear))

    def _rebuilt(self, replace: Callable[[Linear, Product | Convolution], Tensor | None]) -> Graph:
        settings, graph = self._settings, self._compiled.graph

        def choose(layer: Layer, exact: Callable[[], Tensor], narrowed: Callable[[], Tensor]) -> Tensor | None:
            product = layer.product
            if product is None or product.x.sizes is not graph.sizes or settings.choose(layer, exact, exact) is None:
                return None
            *_, outputs, depth = product.matrices.shape
            if isinstance(product, Convolution):
                is_fit = product.x.rank > 3 and depth <= DEEPEST_SUM // 2
            else:
                is_fit = outputs < INT4_OUTPUTS.stop and depth <= DEEPEST_SUM
            return replace(self._linear(product), product) if is_fit else None

        frozen = {at: {at} for at in settings.weights}
        how = settings.trained, (), settings.precision, choose, settings.note_exact
        return narrow(graph, frozen, *how, with_tables=False, fewest_channels=images.FEWEST_CHANNELS)

    def _linear(self, product: Product | Convolution) -> Linear:
        builder, value = product.x.builder, product.matrices.value
        inputs, nodes = ancestors([value])
        recipe = Graph(inputs, [node for node in builder.nodes if node in nodes], [value], builder.sizes)
        arrays: list[Array] = [self._settings.weights[builder.inputs.index(each)] for each in inputs]
        weight = *(each.ctypes.data for each in arrays), structure_digest(recipe)

        def matrices() -> torch.Tensor:
            return TENSORS.from_numpy(np.array(run_graph(recipe, *arrays)[0]))

        if isinstance(product, Convolution):
            return Linear(weight, product.x.value, None, product.by_images, value.type.shape, None, matrices)
        ends = None if product.ends is None else product.ends.value
        format = product.smallest_format if self._settings.precision == "int4" else None
        return Linear(weight, product.x.value, ends, None, value.type.shape, format, matrices)

    def tapped(self, values: Sequence[Value], needed_state: Collection[str]) -> tuple[Graph, Interface]:
        """The function, returning just these values. It writes only the state that they need, or that others do."""
        graph, arguments = self._graph, self._interface.arguments
        inputs, kept, count = (
            dict(zip(self._interface.input_positions, graph.inputs, strict=True)),
            list[WriteBack](),
            -1,
        )
        while count < (count := len(kept)):
            read, _ = ancestors([*values, *(graph.outputs[each.output] for each in kept)])
            kept = [
                each
                for each in self._interface.write_backs
                if inputs[each.argument] in read or arguments[each.argument].name in needed_state
            ]
        outputs = [*values, *(graph.outputs[each.output] for each in kept)]
        interface = dataclasses.replace(
            self._interface,
            results=[Result("tensor", at) for at in range(len(values))],
            write_backs=[each._replace(output=at) for at, each in enumerate(kept, len(values))],
            borrowed=set(),
        )
        return without_dead_nodes(dataclasses.replace(graph, outputs=outputs)), interface

    def with_codes(self, codes: Operands) -> Rebuilt:
        """The function with codes and scales in place of the weights that they stand for."""

        def build(linear: Linear, product: Product | Convolution, codes: Tensor, scales: Tensor) -> Tensor:
            if isinstance(product, Convolution):
                return product.x.apply(product.by_images, codes, scales)
            return product.with_codes(linear.format if codes.dtype is DType.U8 else None, codes, scales)

        rebuilt = self._with_operands(codes, build)
        return rebuilt._replace(graph=images.with_16_bit_images(rebuilt.graph, {}))

    def with_noise(self, noises: Operands) -> Rebuilt:
        """The exact function, with a `Noise` for each weight."""

        def build(linear: Linear, product: Product, outputs: Tensor, inputs: Tensor) -> Tensor:
            x = product.x.widened()
            squares, overlap = ((x * each).reduce("sum", [x.rank - 1]) for each in (x, inputs))
            return product.exact() + squares.map("sqrt") * (overlap < 0).where(-outputs, outputs)

        return self._with_operands(noises, build)

    def _with_operands(self, operands: Operands, build: Callable[..., Tensor]) -> Rebuilt:
        added: dict[Hashable, list[Tensor]] = {}

        def replace(linear: Linear, product: Product | Convolution) -> Tensor | None:
            if linear.weight not in operands:
                return None
            if linear.weight not in added:
                builder = product.x.builder
                types = (TensorType(CORE_DTYPES[x.dtype], tuple(x.shape)) for x in operands[linear.weight])
                added[linear.weight] = [Tensor(builder, builder.input(each, "calibrated")) for each in types]
            return build(linear, product, *added[linear.weight])

        graph = self._rebuilt(replace)
        more = (Argument("calibrated", x.type, is_dense=True, role=Role.WEIGHT) for own in added.values() for x in own)
        interface = dataclasses.replace(self._interface, arguments=[*self._interface.arguments, *more])
        return Rebuilt(graph, interface, [x for weight in added for x in operands[weight]])
