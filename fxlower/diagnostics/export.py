"""`fxlower.export`: a model as an ONNX file, by way of the same core graph that `torch.compile` runs."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxlower import ops
from fxlower.executors.choice import executor_named
from fxlower.frontend import Lowered, lower_typed, source_of, torch_private
from fxlower.frontend.arrays import to_array
from fxlower.frontend.torch_private import pytree
from fxlower.ir import Graph, Node
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, run_stages


class ExportError(RuntimeError):
    """The model does something that an ONNX file cannot."""


def export(
    model: torch.nn.Module, args: tuple[Any, ...], path: str | os.PathLike[str], dynamic_shapes: Any = None
) -> None:
    """Write `model` as an ONNX file that needs neither torch nor fxlower.

    `args` and `dynamic_shapes` are those of `torch.export.export`. Weights over 1 GiB go to `path` + ".data".
    """
    from fxlower.executors.onnx import standalone  # Slow to load, which `import fxlower` should not be.

    if not (path := Path(path)).parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with torch.no_grad():
        program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
    source = source_of(program)
    inputs = source.module.graph.find_nodes(op="placeholder")[: -len(source.weights) or None]
    source.size_names = _size_names(inputs, _size_specs(args, _per_argument(dynamic_shapes, model, args)))
    lowered = lower_typed(source, ())
    _require_filled_axes(lowered)

    graph = _with_weights_inside(lowered)
    # `materialize` only prepares an operand for an op that is listed itself.
    refused = (node for node in standalone.unexportable(graph) if not isinstance(node.op, ops.Materialize))
    if problems := dict.fromkeys([*_interface_problems(lowered), *map(_problem, refused)]):
        raise ExportError("this model cannot be exported to ONNX:" + "".join(f"\n  {each}" for each in problems))
    names = zip(lowered.interface.results, _leaf_names(program.call_spec.out_spec), strict=True)
    standalone.save(graph, path, [name for result, name in names if result.payload is not None])


def _per_argument(dynamic_shapes: Any, model: torch.nn.Module, args: tuple[Any, ...]) -> Any:
    """`dynamic_shapes` in the form of `args`, from any form that torch takes."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args)
    if not dynamic_shapes:
        return None
    bound = inspect.signature(model.forward).bind(*args)
    specs = [dynamic_shapes[name] for name in bound.arguments] if isinstance(dynamic_shapes, dict) else dynamic_shapes
    per_argument: list[Any] = []
    for (name, given), spec in zip(bound.arguments.items(), specs, strict=True):
        is_variadic = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        per_argument += (spec or [None] * len(given)) if is_variadic else [spec]
    return per_argument


def _size_specs(argument: Any, spec: Any) -> Iterator[Mapping[int, Any]]:
    """For each leaf of `argument`, what `spec` says of its axes."""
    children = pytree.tree_leaves(argument, is_leaf=lambda child: child is not argument)
    if len(children) == 1 and children[0] is argument:
        yield spec if isinstance(spec, dict) else dict(enumerate(spec if isinstance(spec, list | tuple) else ()))
        return
    specs = [spec[key] for key in argument] if isinstance(spec, dict) else spec or [None] * len(children)
    for child, child_spec in zip(children, specs, strict=True):
        yield from _size_specs(child, child_spec)


def _size_names(inputs: Sequence[torch.fx.Node], specs: Iterator[Mapping[int, Any]]) -> dict[str, str]:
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


def _with_weights_inside(lowered: Lowered) -> Graph:
    """The weights are the graph's last inputs. They become constants, and a tied one is stored once."""
    held = lowered.interface.held
    count, distinct = len(lowered.graph.inputs) - len(held), {id(weight): weight for weight in held}
    arrays = {key: to_array(weight) for key, weight in distinct.items()}
    weights = {at: arrays[id(weight)] for at, weight in enumerate(held, count)}
    graph = run_stages(lowered.graph, Settings(executor_named("onnx"), Observer(), weights, is_standalone=True))
    return Graph(graph.inputs[:count], graph.nodes, graph.outputs, graph.sizes)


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


def _leaf_names(structure: pytree.TreeSpec, prefix: str = "") -> list[str]:
    """Outputs are named by their keys or fields, and otherwise numbered."""
    if structure.is_leaf():
        return [prefix or "output"]
    keys = getattr(structure.context, "_fields", structure.context)
    if not (
        isinstance(keys, list | tuple) and len(keys) == structure.num_children and all(type(k) is str for k in keys)
    ):
        keys, prefix = range(structure.num_children), prefix or "output"
    children = zip(keys, structure.children(), strict=True)
    return [name for key, child in children for name in _leaf_names(child, f"{prefix}_{key}" if prefix else str(key))]
