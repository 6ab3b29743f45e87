"""`fxlower.export`: a model as an ONNX file, by way of the same core graph that `torch.compile` runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxlower import ops
from fxlower.adapter.layers import all_but, is_trained, require_matches
from fxlower.executors.protocol import Executor
from fxlower.frontend import RECURRENT_LAYERS, Lowered, lower_typed, source_of, torch_private
from fxlower.frontend.interpret.arrays import to_array
from fxlower.ir import Graph, Node
from fxlower.options import Options
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.runtime.convention import paths_of
from fxlower.runtime.preparation import Weights


class ExportError(RuntimeError):
    """The model does something that an ONNX file cannot."""


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    precision: str = "exact",
    keep_exact: Sequence[str] = (),
) -> None:
    """Write `model` as an ONNX file that needs neither torch nor fxlower.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`. `opset` is from 20 to 26, and by default
    the oldest from 23 on that serves. Weights over 1 GiB go to `path` + ".data".
    """
    from fxlower.executors.onnx import OnnxExecutor, standalone  # Slow to load, which `import fxlower` should not be.

    options = Options.parse({"precision": precision, "keep_exact": keep_exact})
    if opset is not None and (type(opset) is not int or opset not in standalone.OPSETS):
        raise ValueError(
            f"opset={opset!r} is not valid: use one from {standalone.OPSETS[0]} to {standalone.OPSETS[-1]}"
        )
    kwargs = dict(kwargs or {})
    if not (path := Path(path)).parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with torch_private.exporting(RECURRENT_LAYERS):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    source = source_of(program)
    inputs = source.module.graph.find_nodes(op="placeholder")[: -len(source.tensors) or None]
    source.size_names = _size_names(inputs, torch_private.axis_specs(model, args, kwargs, dynamic_shapes))
    lowered = lower_typed(source, ())
    _require_filled_axes(lowered)

    graph = _with_weights_inside(lowered, source.tensors, options, OnnxExecutor(opset))
    # `materialize` only prepares an operand for an op that is listed itself.
    refused = (node for node in standalone.unexportable(graph) if not isinstance(node.op, ops.Materialize))
    if problems := dict.fromkeys([*_interface_problems(lowered), *map(_problem, refused)]):
        raise ExportError("this model cannot be exported to ONNX:" + "".join(f"\n  {each}" for each in problems))
    names = zip(lowered.interface.results, map(_output_name, paths_of(source.convention.returns)), strict=True)
    own_names = [name for result, name in names if result.payload is not None]
    model_file = standalone.model_of(graph, own_names if output_names is None else _checked(output_names, graph), opset)
    if opset is not None and (needed := model_file.opset_imports[""]) > opset:
        raise ExportError(
            f"this model needs opset {needed}, for a bit cast, a cumulative product or an integer product"
        )
    standalone.save(model_file, path)


def _checked(names: Sequence[str], graph: Graph) -> Sequence[str]:
    is_text = not isinstance(names, str) and all(isinstance(each, str) and each for each in names)
    if not is_text or not len(set(names) - {each.name for each in graph.inputs}) == len(names) == len(graph.outputs):
        raise ValueError(f"output_names={names!r} must be {len(graph.outputs)} distinct name(s) that no input has")
    return names


def _size_names(inputs: Sequence[torch.fx.Node], specs: Sequence[Mapping[int, Any]]) -> dict[str, str]:
    """The name of the `Dim` behind each of torch's symbols, or else that of the first axis that has it."""
    named: dict[str, str] = {}
    unnamed: dict[str, str] = {}
    for node, spec in zip(inputs, specs, strict=True):
        for axis, size in _symbolic_sizes(node):
            for symbol in torch_private.expression(size).free_symbols:
                unnamed.setdefault(symbol.name, f"{node.name}_{axis}")
                if isinstance(dim := spec.get(axis), torch.export.Dim):
                    named.setdefault(symbol.name, getattr(dim, "root", dim).__name__)
    return unnamed | named


def _symbolic_sizes(node: torch.fx.Node) -> list[tuple[int, torch.SymInt]]:
    shape = getattr(node.meta.get("val"), "shape", ())
    return [(axis, size) for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)]


def _require_filled_axes(lowered: Lowered) -> None:
    """torch.export assumes that no dynamic axis is empty, and knowing so spares the file its cases for that."""
    for argument in lowered.interface.arguments:
        for axis, dim in enumerate(argument.type.shape if argument.type else ()):
            if not isinstance(dim, int):
                lowered.graph.sizes.require(
                    dim, ">=", 1, f"axis {axis} of input {argument.name!r} is out of the traced range"
                )


def _with_weights_inside(lowered: Lowered, held: Sequence[torch.Tensor], options: Options, executor: Executor) -> Graph:
    """The weights are the graph's last inputs. They become constants, and a tied one is stored once."""
    count, distinct = len(lowered.graph.inputs) - len(held), {id(weight): weight for weight in held}
    arrays = {key: to_array(weight) for key, weight in distinct.items()}
    weights = Weights({at: arrays[id(weight)] for at, weight in enumerate(held, count)})
    settings = Settings(executor, Observer(), weights, options.precision, is_standalone=True)
    if not options.is_exact:
        settings.trained = [at for at, x in enumerate(held, count) if is_trained(x, lowered.graph.inputs[at].name)]
        require_matches(options.keep_exact, [lowered], None)
        settings.choose = all_but(options.keep_exact, lambda layer: layer.origin.module)
    return run_stages(lowered.graph, settings)


def _interface_problems(lowered: Lowered) -> Iterator[str]:
    interface = lowered.interface
    for each in interface.write_backs:
        yield f"{interface.arguments[each.argument].name} is updated in place (is the model in eval mode?)"
    for argument in interface.arguments:
        if argument.dim is not None and not isinstance(argument.dim, int):
            yield f"the input {argument.name} is a varying Python integer: pass a tensor"
    for position, result in enumerate(interface.results):
        if result.kind in ("size", "constant") and result.payload is not None:
            yield f"output {position} is a Python value: return a tensor"


def _problem(node: Node) -> str:
    types = ", ".join(str(value.type) for value in node.inputs)
    place = f" at {node.origin.source}" if node.origin.source else ""
    reason = f"ONNX Runtime has no {node.op.name} for these types"
    if isinstance(node.op, ops.TorchCall):
        reason = node.op.reason or "it needs PyTorch or Python"
    return f"{node.origin.op}({types}){place}: {reason}"


def _output_name(path: Sequence[object]) -> str:
    """An output's name, made of its keys or fields, and otherwise of its number."""
    is_named = bool(path) and isinstance(path[0], str)
    return "_".join(map(str, path if is_named else ["output", *path]))
