"""What `torch.export` takes and gives."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.non_strict_utils import _flatten_dynamic_shapes
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.dynamic_shapes import _combine_args
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree


def without_effect_tokens(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Calls each op that has effects directly, where functionalization threaded a token through them."""
    return _remove_effect_tokens(program)


def axis_specs(model: torch.nn.Module, args: tuple[Any, ...], dynamic_shapes: Any) -> list[dict[int, Any]]:
    """For each leaf of the arguments, what `dynamic_shapes` says of its axes."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args)  # type: ignore[no-untyped-call]
    if not dynamic_shapes:
        return [{} for _ in pytree.tree_leaves(args)]
    named = _combine_args(model, args, None)
    arguments = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
    return [
        spec if isinstance(spec, dict) else dict(enumerate(spec if isinstance(spec, list | tuple) else ()))
        for spec in _flatten_dynamic_shapes(arguments, dynamic_shapes)
    ]


def output_paths(program: torch.export.ExportedProgram) -> Iterator[tuple[Any, ...]]:
    """The keys, fields and positions that lead to each leaf of the model's result."""

    def has_no_keys(node: Any) -> bool:
        return type(node) in pytree.SUPPORTED_NODES and pytree.SUPPORTED_NODES[type(node)].flatten_with_keys_fn is None

    results = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    leaves = [node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT]
    examples = torch.fx.node.map_arg(leaves, lambda node: node.meta["val"])
    for path, node in pytree.tree_leaves_with_path(program.call_spec.out_spec.unflatten(examples), has_no_keys):
        keys = tuple(dataclasses.astuple(entry)[0] for entry in path)  # type: ignore[call-overload]
        yield from [(*keys, at) for at in range(len(pytree.tree_leaves(node)))] if has_no_keys(node) else [keys]
