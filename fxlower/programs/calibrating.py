"""Runs a program's calibration samples, a few layers at a time, and gives it weights that are rounded for them."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch

from fxlower.adapter import exchange
from fxlower.calibration.layers import Layers, Linear
from fxlower.calibration.rounding import Moments, rounded
from fxlower.frontend.capture.examples import Example
from fxlower.frontend.torch_private import pytree
from fxlower.ir import Value
from fxlower.ops.quantized import BLOCK
from fxlower.pipeline.progress import showing
from fxlower.programs.lowered import Part, session_of
from fxlower.runtime.convention import Convention

MOST_MOMENT_BYTES = 768 << 20
"""The most bytes of moments that one pass over the samples collects, unless a single layer needs more."""

_Tap = tuple[str, Value, Value | None]
"""A function, the rows that enter some of its layers, and for experts the ends of their groups."""
_Inputs = tuple[_Tap, ...]
"""All the rows that meet one weight."""


def calibrated(parts: Mapping[str, Part], samples: Sequence[Example]) -> dict[str, Part]:
    layers = {name: Layers(each.compiled, each.source.weights) for name, each in parts.items()}
    uses = [(name, each) for name, own in layers.items() for each in own.found]
    weights, taps = {each.weight: each for _, each in uses}, dict[Hashable, _Inputs]()
    for name, each in uses:
        taps[each.weight] = *taps.get(each.weight, ()), (name, each.rows, each.ends)
    readers: dict[_Inputs, list[Linear]] = {}
    for weight, inputs in taps.items():
        readers.setdefault(inputs, []).append(weights[weight])

    codes: dict[Hashable, list[torch.Tensor]] = {}
    is_massive: list[bool] = []
    with torch.no_grad():
        for shapes in _passes({inputs: _moments_shape(each[0]) for inputs, each in reversed(readers.items())}):
            with showing(f"calibrate layer {len(codes) + 1} of {len(weights)}"):
                moments = _moments(parts, layers, shapes, samples)
                for inputs in shapes:
                    is_massive.append(any(each.has_massive_rows for each in moments[inputs]))
                    codes |= _rounded(readers[inputs], moments.pop(inputs), is_sensitive=_is_sensitive(is_massive))
    return {name: _with_codes(part, layers[name], codes) for name, part in parts.items()}


def _is_sensitive(is_massive: Sequence[bool]) -> bool:
    """Whether a layer keeps 8 bits. The flags say whose inputs are massive, from the last layer back to this one.

    The last massive inputs are those that cancel a model's massive activations. What is left is a small difference of
    large numbers, so the layers that make those inputs must be accurate too.
    """
    *later, own = is_massive
    return own or (sum(later) == 1 and later[-1])


def _moments_shape(layer: Linear) -> torch.Size:
    *groups, _, depth = layer.shape
    return torch.Size([*(groups or [1]), *[depth + -depth % BLOCK] * 2])


def _passes(shapes: Mapping[_Inputs, torch.Size]) -> Iterator[dict[_Inputs, torch.Size]]:
    own: dict[_Inputs, torch.Size] = {}
    for inputs, shape in shapes.items():
        if own and sum(each.numel() for each in (*own.values(), shape)) * torch.float32.itemsize > MOST_MOMENT_BYTES:
            yield own
            own = {}
        own[inputs] = shape
    yield own


def _moments(
    parts: Mapping[str, Part],
    layers: Mapping[str, Layers],
    shapes: Mapping[_Inputs, torch.Size],
    samples: Sequence[Example],
) -> dict[_Inputs, list[Moments]]:
    """The samples run in order, in exact precision, on one session."""
    taps = [(tap, inputs) for inputs in shapes for tap in inputs]
    values = {name: [x for (own, *both), _ in taps if own == name for x in both if x is not None] for name in parts}
    session = session_of({name: _tapped(name, parts, layers[name], values[name]) for name in parts})
    moments = {inputs: [Moments(depth) for _ in range(groups)] for inputs, (groups, depth, _) in shapes.items()}
    session.seed(0)
    for number, (name, *arguments) in enumerate(samples, 1):
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        try:
            results = dict(zip(values[name], session[name].run(*args, **kwargs), strict=True))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise ValueError(f"calibration sample {number} does not fit the program: {error}") from error
        for (_, rows, ends), inputs in (each for each in taps if each[0][0] == name):
            if not (x := exchange.tensor_of_result(results[rows])).isfinite().all():
                raise ValueError(f"calibration sample {number} holds or leads to NaN or infinity")
            bounds = [] if ends is None else list(map(int, results[ends][:-1]))
            for total, own in zip(moments[inputs], x.flatten(0, -2).tensor_split(bounds), strict=True):
                total.add(own)
    return moments


def _tapped(name: str, parts: Mapping[str, Part], layers: Layers, values: Sequence[Value]) -> Part:
    part, needed = parts[name], {piece for other, each in parts.items() if other != name for piece in each.source.state}
    convention = Convention(*part.source.convention[:2], (None,) * len(values))
    compiled = part.exact.compiled.with_graph(*layers.tapped(values, needed))
    return Part(dataclasses.replace(part.source, convention=convention), compiled)


def _rounded(
    layers: Sequence[Linear], moments: Sequence[Moments], *, is_sensitive: bool
) -> dict[Hashable, list[torch.Tensor]]:
    """The codes and scales of layers that share their inputs."""
    formats = [None if is_sensitive else each.format for each in layers]
    stacks, pieces = [each.matrices().reshape(len(moments), *each.shape[-2:]) for each in layers], []
    for group, own in enumerate(moments):
        feedback = own.feedback()
        pieces.append([rounded(x[group], feedback, format) for x, format in zip(stacks, formats, strict=True)])
    return {
        layer.weight: [torch.nn.Parameter(torch.cat(each), requires_grad=False) for each in zip(*groups, strict=True)]
        for layer, groups in zip(layers, zip(*pieces, strict=True), strict=True)
    }


def _with_codes(part: Part, layers: Layers, codes: Mapping[Hashable, Sequence[torch.Tensor]]) -> Part:
    graph, interface, tensors = layers.with_codes(codes)
    source = dataclasses.replace(part.source, tensors=[*part.source.tensors, *tensors])
    return Part(source, part.compiled.with_graph(graph, interface))
