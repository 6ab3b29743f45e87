"""What a lower precision costs in accuracy and saves in memory, for one call of one graph."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxlower.adapter.compiled import Compiled
from fxlower.adapter.layers import layer_names
from fxlower.adapter.tensors import load_on_tensors
from fxlower.diagnostics.report import LayerError, PrecisionReport
from fxlower.ir import DType, Graph, TensorType, Value
from fxlower.ir.interface import Argument
from fxlower.ops import Tensor
from fxlower.passes.precision import Layer
from fxlower.pipeline.stages import NARROWING, SPECIFIC, detach_weights, generate, run_stages
from fxlower.verification.reference import Call

_NO_LAYER, _EVERY_LAYER = -1, -2


def assess(compiled: Compiled, call: Call) -> PrecisionReport:
    with call.again() as args:
        weights = {at: args[at] for at in compiled.frozen_positions}
    exact_bytes = sum({id(each): each.nbytes for each in weights.values()}.values())
    narrow_bytes = _weight_bytes(compiled, weights)
    names, function = _switchable(compiled, weights)

    def results(layer: int) -> list[torch.Tensor]:
        with call.again() as args:
            found = function([*args, torch.tensor(layer)])
        return [each for each in found if isinstance(each, torch.Tensor) and each.is_floating_point()]

    exact = results(_NO_LAYER)
    layers = [LayerError(name, _error(results(number), exact)) for name, number in names.items()]
    layers.sort(key=lambda each: -each.error)
    error = _error(results(_EVERY_LAYER), exact)
    return PrecisionReport(compiled.options.precision, error, exact_bytes, narrow_bytes, layers)


def _weight_bytes(compiled: Compiled, weights: Mapping[int, torch.Tensor]) -> int:
    settings = dataclasses.replace(compiled.settings(weights), is_standalone=True)
    _, arrays = detach_weights(run_stages(compiled.graph, settings, NARROWING), settings)
    return sum({(each.ctypes.data, each.nbytes): each.nbytes for each in arrays}.values())


def _switchable(
    compiled: Compiled, weights: Mapping[int, torch.Tensor]
) -> tuple[dict[str, int], Callable[[Sequence[Any]], list[Any]]]:
    """Each layer's number, and a function whose last argument says which to narrow. So it is compiled only once."""
    settings, name_of = compiled.settings(weights), layer_names(compiled.lowered, weights, compiled.find_root())
    numbers: dict[str, int] = {}
    choose = settings.choose

    def switch(layer: Layer, exact: Callable[[], Tensor], narrowed: Callable[[], Tensor]) -> Tensor | None:
        if (narrow := choose(layer, exact, narrowed)) is None:
            return None
        chosen, number = (
            Tensor(narrow.builder, narrow.builder.inputs[-1]),
            numbers.setdefault(name_of(layer), len(numbers)),
        )
        return (chosen.eq(number) | chosen.eq(_EVERY_LAYER)).where(narrow, exact())

    settings.choose, graph, selector = switch, compiled.graph, TensorType(DType.I64, ())
    graph = run_stages(
        Graph([*graph.inputs, Value(selector)], graph.nodes, graph.outputs, graph.sizes), settings, SPECIFIC
    )
    interface = compiled.lowered.interface
    interface = dataclasses.replace(interface, arguments=[*interface.arguments, Argument("layer", selector)])
    return numbers, load_on_tensors(*generate(graph, interface, settings), settings.weights)


def _error(results: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The largest of the outputs' relative root-mean-square errors, over the elements that should be finite."""
    errors = [0.0]
    for result, wanted in zip(results, exact, strict=True):
        finite = wanted.isfinite()
        if distance := float((result[finite].double() - wanted[finite].double()).norm().nan_to_num(torch.inf)):
            errors.append(float(distance / wanted[finite].double().norm()))
    return max(errors)
