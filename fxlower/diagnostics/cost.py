"""What a lower precision costs in accuracy and saves in memory, for one call of one graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlower.adapter.compiled import Compiled
from fxlower.adapter.frozen import Frozen
from fxlower.adapter.layers import layer_names
from fxlower.adapter.tensors import load_on_tensors
from fxlower.calibration.sensitivity import relative_error
from fxlower.diagnostics.report import ExactWeight, LayerError, PrecisionReport
from fxlower.ir import DType, Graph, TensorType, Value
from fxlower.ir.interface import Argument
from fxlower.ops import Tensor
from fxlower.passes.precision import Layer
from fxlower.pipeline.stages import NARROWING, SPECIFIC, detach_weights, generate, run_stages
from fxlower.verification.reference import Call

_NO_LAYER, _EVERY_LAYER = -1, -2
_SELECTOR = "narrowed layer"
_FEWEST_LISTED_ELEMENTS = 1 << 13


def assess(compiled: Compiled, call: Call) -> PrecisionReport:
    with call.again() as args:
        weights = Frozen({at: args[at] for at in compiled.frozen_positions})
    exact_bytes = sum({id(each): each.nbytes for each in weights.values()}.values())
    narrow_bytes, left_exact = _weights_after_narrowing(compiled, weights)
    names, function = _switchable(compiled, weights)

    def results(layer: int) -> list[torch.Tensor]:
        with call.again() as args:
            return _floats(function([*args, torch.tensor(layer)]))

    unchanged, exact_options = results(_NO_LAYER), dataclasses.replace(compiled.options, precision="exact")
    layers = [LayerError(name, relative_error(results(number), unchanged)) for name, number in names.items()]
    with call.again() as args:
        exact = _floats(dataclasses.replace(compiled, options=exact_options).build(Frozen())(args))
    layers.sort(key=lambda each: -each.error)
    error = relative_error(results(_EVERY_LAYER), exact)
    return PrecisionReport(compiled.options.precision, error, exact_bytes, narrow_bytes, layers, left_exact)


def _floats(results: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in results if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _weights_after_narrowing(compiled: Compiled, weights: Frozen) -> tuple[int, list[ExactWeight]]:
    """Their bytes, and the large ones that stay exact."""
    settings = dataclasses.replace(compiled.settings(weights), is_standalone=True)
    reasons = dict.fromkeys(settings.weights, "it is not the right factor of a product, or a convolution's weight")
    narrowed, choose = set[int](), settings.choose

    def noting(layer: Layer, exact: Callable[[], Tensor], narrow: Callable[[], Tensor]) -> Tensor | None:
        if (result := choose(layer, exact, narrow)) is None:
            settings.note_exact(layer.weights, "keep_exact names it")
        else:
            narrowed.update(layer.weights)
        return result

    settings.choose, settings.note_exact = noting, lambda slots, reason: reasons.update(dict.fromkeys(slots, reason))
    _, arrays = detach_weights(run_stages(compiled.graph, settings, NARROWING), settings)
    left = [
        ExactWeight(compiled.graph.inputs[slot].name, x.nbytes, reasons[slot])
        for slot, x in settings.weights.items()
        if slot not in narrowed and x.size >= _FEWEST_LISTED_ELEMENTS
    ]
    size = sum({(each.ctypes.data, each.nbytes): each.nbytes for each in arrays}.values())
    return size, sorted(left, key=lambda each: -each.nbytes)


def _switchable(compiled: Compiled, weights: Frozen) -> tuple[dict[str, int], Callable[[Sequence[Any]], list[Any]]]:
    """Each layer's number, and a function whose last argument says which to narrow. So it is compiled only once."""
    settings, name_of = compiled.settings(weights), layer_names(compiled.lowered, weights, compiled.find_root())
    numbers: dict[str, int] = {}
    choose = settings.choose

    def switch(layer: Layer, exact: Callable[[], Tensor], narrowed: Callable[[], Tensor]) -> Tensor | None:
        narrow = choose(layer, exact, narrowed)
        if narrow is None or narrow.builder.inputs[-1].name != _SELECTOR:
            return narrow  # A subgraph lacks the selector, so its layers count towards the whole error only.
        chosen, number = (
            Tensor(narrow.builder, narrow.builder.inputs[-1]),
            numbers.setdefault(name_of(layer), len(numbers)),
        )
        return (chosen.eq(number) | chosen.eq(_EVERY_LAYER)).where(narrow, exact())

    settings.choose, graph, selector = switch, compiled.graph, TensorType(DType.I64, ())
    graph = run_stages(
        Graph([*graph.inputs, Value(selector, name=_SELECTOR)], graph.nodes, graph.outputs, graph.sizes),
        settings,
        SPECIFIC,
    )
    interface = compiled.lowered.interface
    interface = dataclasses.replace(interface, arguments=[*interface.arguments, Argument("layer", selector)])
    return numbers, load_on_tensors(*generate(graph, interface, settings), settings.weights)
