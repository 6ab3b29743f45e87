"""What `torch.export` takes and gives."""

import ast
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._export.non_strict_utils import _flatten_dynamic_shapes
from torch._ops import OpOverload
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import traceback as fx_traceback
from torch.utils import _pytree as pytree

from fxlower.frontend.torch_private.schemas import is_composite
from fxlower.frontend.torch_private.tracing import python_kernels_replaced
from fxlower.runtime.convention import Convention


def without_effect_tokens(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Calls each op that has effects directly, where functionalization threaded a token through them."""
    return _remove_effect_tokens(program)


def axis_specs(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> list[dict[int, Any]]:
    """For each leaf of the arguments, what `dynamic_shapes` says of its axes."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)  # type: ignore[no-untyped-call]
    if not dynamic_shapes:
        return [{} for _ in pytree.tree_leaves((args, kwargs))]
    named = _combine_args(model, args, kwargs)
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(named, dynamic_shapes, strict=True))
    # The graph has keyword arguments in the caller's order, and not in the signature's.
    order = [*(name for name in named if name not in kwargs), *kwargs]
    return [
        spec if isinstance(spec, dict) else dict(enumerate(spec if isinstance(spec, list | tuple) else ()))
        for name in order
        for spec in _flatten_dynamic_shapes({name: named[name]}, {name: specs[name]})
    ]


def dynamic_shapes_of(args: tuple[Any, ...], specs: Iterable[Any]) -> Any:
    """The form in which export takes a spec for each leaf of the arguments."""
    remaining = iter(specs)
    return _tree_map_with_path(lambda path, leaf: next(remaining), args)


def with_state_as_buffers(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy. Decomposing refuses a write to a lifted constant, and one to a tensor that has two names."""
    graph, copies = torch.fx.Graph(), dict[torch.fx.Node, torch.fx.Node]()
    graph.output(graph.graph_copy(program.graph, copies))
    for original, node in copies.items():  # Copying renames one that is called `input`, say.
        node.name = original.name
    signature, held = copy.deepcopy(program.graph_signature), {**program.state_dict, **program.constants}
    kept, first_with = [], dict[int, torch.fx.Node]()
    for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            first = first_with.setdefault(id(held[spec.target]), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
                continue
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
        kept.append(spec)
    for spec, result in zip(signature.output_specs, pytree.tree_leaves(graph.output_node().args[0]), strict=True):
        spec.arg.name = getattr(result, "name", spec.arg.name)
    constants = {spec.target: held[spec.target] for spec in kept if spec.target in program.constants}
    state = {spec.target: held[spec.target] for spec in kept if spec.target in program.state_dict}
    module = torch.fx.GraphModule(program.graph_module, graph)
    module.meta.update(program.graph_module.meta)
    updated = program._update(
        module, ExportGraphSignature(kept, signature.output_specs), state_dict=state, constants=constants
    )
    # A reloaded program has its guards only as text. Those on an example's base fail when it is traced again.
    updated._guards_code = [
        ast.unparse(_SymbolicExtremes().visit(ast.parse(each))) for each in program._guards_code if "._base" not in each
    ]
    return updated


class _SymbolicExtremes(ast.NodeTransformer):
    """Python's own `min` and `max` would add a guard on which operand wins."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id in ("min", "max")):
            return node
        function = ast.Attribute(ast.Name("torch"), f"sym_{node.func.id}")
        return functools.reduce(lambda left, right: ast.Call(function, [left, right], []), node.args)


@contextlib.contextmanager
def exporting(kernels: Mapping[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """The setting for a call of `torch.export.export`. `kernels` are as for `python_kernels_replaced`."""
    with torch.no_grad(), _leaving_other_threads_alone(), python_kernels_replaced(kernels):
        yield


def functionalized(
    program: torch.export.ExportedProgram, kernels: Mapping[OpOverload, Callable[..., Any] | None]
) -> torch.export.ExportedProgram:
    """Removes mutation as AOTAutograd does, and expands just the ops that torch itself defines by others.

    `kernels` replace some of those definitions, as for `python_kernels_replaced`.
    """
    _assume_sizes_above_one(program)
    with _leaving_other_threads_alone():
        # Decomposing installs the table's definitions itself, and keeps whole the composite ops that it leaves out.
        table = {op: rule for op, rule in torch.export.default_decompositions().items() if is_composite(op)}
        others = {op: kernel for op, kernel in kernels.items() if op not in table}
        table = {op: chosen for op, rule in table.items() if (chosen := kernels.get(op, rule))}
        with python_kernels_replaced(others):
            decomposed: torch.export.ExportedProgram = program.run_decompositions(table)
    return decomposed


@contextlib.contextmanager
def _leaving_other_threads_alone() -> Iterator[None]:
    """Exporting annotates nodes through one dict of the whole process, and so do compiled calls meanwhile.

    Such a call can fail on that dict, or compile again since it is guarded. Lowering reads no annotation.
    """
    with compile_lock, mock.patch.object(fx_traceback, "annotate", contextlib.nullcontext):
        yield


def _assume_sizes_above_one(program: torch.export.ExportedProgram) -> None:
    """Assumes that no size is 0 or 1, as exporting did.

    A reloaded program has forgotten that, and tracing it again would guard against a size of 1.
    """
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and (size.node.hint or 0) > 1:
                environment, symbol = size.node.shape_env, size.node.expr
                environment.constrain_symbol_range(symbol, 2, environment.var_to_range[symbol].upper)


def convention_of(program: torch.export.ExportedProgram) -> Convention:
    signature, nodes = program.graph_signature, program.graph.find_nodes(op="placeholder")
    inputs = [
        node for node, spec in zip(nodes, signature.input_specs, strict=True) if spec.kind is InputKind.USER_INPUT
    ]
    results = zip(program.graph.output_node().args[0], signature.output_specs, strict=True)
    outputs = [node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT]
    # Some classes look at what they are built from, so they get the traced examples.
    inputs, outputs = torch.fx.node.map_arg([inputs, outputs], lambda node: node.meta["val"])
    args, kwargs = structure_of(program.call_spec.in_spec.unflatten(inputs))
    names = program.module_call_graph[0].signature.forward_arg_names or [f"arg{at}" for at in range(len(args))]
    parameters = dict(zip(names, args, strict=False)) | kwargs
    return Convention(parameters, len(args), structure_of(program.call_spec.out_spec.unflatten(outputs)))


def as_plain_tree(tree: Any, leaf: Callable[[Any], Any] = lambda each: each) -> Any:
    """The tree with a dict, a list or a tuple for each container that torch can flatten."""
    kind = pytree.SUPPORTED_NODES.get(pytree._get_node_type(tree))
    if kind is None:
        return leaf(tree)
    if isinstance(tree, tuple | list) or kind.flatten_with_keys_fn is None:
        items = [as_plain_tree(each, leaf) for each in kind.flatten_fn(tree)[0]]
        return tuple(items) if isinstance(tree, tuple) else items
    pairs, _ = kind.flatten_with_keys_fn(tree)
    return {dataclasses.astuple(entry)[0]: as_plain_tree(each, leaf) for entry, each in pairs}  # type: ignore[call-overload]


def structure_of(tree: Any) -> Any:
    return as_plain_tree(tree, lambda each: None)
