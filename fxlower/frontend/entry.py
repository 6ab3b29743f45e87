"""Lowers a whole graph: declares its inputs, from Dynamo's examples or from given types, and interprets it."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.sources import Source
from fxlower.frontend.interpret.assumptions import require_assumptions
from fxlower.frontend.interpret.interpreter import GraphContext
from fxlower.frontend.interpret.layout import is_written
from fxlower.frontend.interpret.lowered import Lowered
from fxlower.frontend.interpret.origins import input_name
from fxlower.frontend.interpret.outer import OuterInterpreter
from fxlower.frontend.lowering import number_dtype
from fxlower.frontend.rules.declarations import Declarations, example_of
from fxlower.frontend.rules.fakes import Fakes
from fxlower.ir import OPAQUE, Builder, TensorType, dims, parse_type
from fxlower.ir.interface import Argument, Caller, Interface, Role


def lower_captured(
    module: GraphModule, examples: Sequence[Any], weights: frozenset[int], caller: Caller = Caller.DYNAMO
) -> Lowered:
    """A graph from AOTAutograd. Its results must look just like eager's."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("val", example) for node, example in zip(placeholders, examples, strict=True)]
    builder = Builder()
    declarations = Declarations(builder.sizes, reads_devices=True)
    fakes = Fakes(builder.sizes, torch_private.fake_mode_of(examples))
    read = [each for each in examples if not declarations.is_lowered_as_parts(each)]  # Unpacking reads those sizes.
    sizes = [n for each in read for n in (each.shape if _is_plain(each) else [each]) if isinstance(n, torch.SymInt)]
    # Symbols first, so that a size such as 2*s is not taken for a symbol of its own.
    for size in sorted(sizes, key=lambda size: not torch_private.expression(size).is_Symbol):
        if dims.is_symbol(dim := declarations.guarded_input(size)):
            fakes.share(dim, size)
    arguments = [
        Argument(node.name, OPAQUE)
        if torch_private.is_effect_token(node)
        else _guarded_argument(input_name(node), each, declarations)
        for node, each in zip(placeholders, examples, strict=True)
    ]
    interface = Interface(_with_roles(arguments, placeholders, weights), caller)
    return OuterInterpreter(module, GraphContext(builder, fakes), declarations, interface).lower(examples)


def _with_roles(arguments: Sequence[Argument], placeholders: Sequence[Node], own: Container[int]) -> list[Argument]:
    """`own` has the positions of the model's tensors."""
    return [
        dataclasses.replace(each, role=Role.STATE if is_written(node) else Role.WEIGHT) if at in own else each
        for at, (each, node) in enumerate(zip(arguments, placeholders, strict=True))
    ]


def _is_plain(example: object) -> bool:
    return isinstance(example, torch.Tensor) and not example.is_nested


def _guarded_argument(name: str, example: Any, declarations: Declarations) -> Argument:
    if isinstance(example, torch.SymInt) or type(example) is int:
        return Argument(name, dim=declarations.guarded_input(example))
    if isinstance(example, torch.SymFloat | torch.SymBool):
        return Argument(name, TensorType(number_dtype(example), ()), is_number=True)
    if isinstance(example, float | bool | str | None):
        return Argument(name, constant=example)
    if not isinstance(example, torch.Tensor) or declarations.why_opaque(example):
        return Argument(name, OPAQUE)
    order = declarations.memory_order(example)
    is_permuted = order is not None and list(order) != sorted(order)
    declared = declarations.type_of(example, lambda axis: declarations.guarded_input(example.shape[axis]))
    return Argument(name, declared, memory_order=order if is_permuted else None, is_dense=order is not None)


def lower_typed(source: Source, input_types: Sequence[str], has_generator: bool = False) -> Lowered:
    """A graph from anywhere. Each call's inputs are checked, and its results are dense."""
    builder = Builder()
    declarations = Declarations(builder.sizes, reads_devices=False)
    ctx = GraphContext(builder, Fakes(builder.sizes, torch_private.new_fake_mode()))
    ctx.has_generator = has_generator
    placeholders = source.module.graph.find_nodes(op="placeholder")
    inputs = placeholders[: len(placeholders) - len(source.tensors)]
    tensors = [node for node in inputs if isinstance(example_of(node), torch.Tensor) or "val" not in node.meta]
    if input_types and len(input_types) != len(tensors):
        raise ValueError(f"the graph takes {len(tensors)} tensor(s), but {len(input_types)} type(s) were given")
    given = {node: parse_type(text, builder.sizes) for node, text in zip(tensors, input_types, strict=False)}
    held = (example_of(node) if _is_resizable(node) else x for node, x in source.held.items())
    examples = [*map(example_of, inputs), *held]
    for node, declared in given.items():
        if isinstance(example := example_of(node), torch.Tensor) and declared.ranked and declared.rank == example.dim():
            declarations.type_of(example, declared.shape.__getitem__)
    arguments = [
        Argument(node.name, given[node]) if node in given else _declared_argument(node, example, source, declarations)
        for node, example in zip(placeholders, examples, strict=True)
    ]
    arguments = _with_roles(arguments, placeholders, range(len(inputs), len(placeholders)))
    for at, name in enumerate(source.state, len(inputs)):
        arguments[at] = dataclasses.replace(arguments[at], name=name, role=Role.STATE)
    interface = Interface(arguments, Caller.USER)
    with torch_private.python_kernels_replaced(EAGER_KERNELS):
        lowered = OuterInterpreter(source.module, ctx, declarations, interface).lower(examples)
    # Last, so that a contradiction is reported at the node that meets it.
    require_assumptions(ctx, declarations, arguments, examples, pins_sizes=source.is_exported)
    return lowered


def _is_resizable(held: Node) -> bool:
    return _is_plain(example := example_of(held)) and any(isinstance(each, torch.SymInt) for each in example.shape)


def _declared_argument(node: Node, example: Any, source: Source, declarations: Declarations) -> Argument:
    def named(size: Any) -> Any:
        expression = torch_private.expression(size)
        for each in expression.free_symbols:
            declarations.name(each, declarations.sizes.declare(source.size_names.get(each.name, each.name)))
        known = declarations.dim(size)
        return declarations.sizes.fresh(from_input=True) if known is None else known

    if isinstance(example, torch.Tensor):
        return Argument(input_name(node), declarations.type_of(example, lambda axis: named(example.shape[axis])))
    if isinstance(example, torch.SymInt) or type(example) is int:
        return Argument(input_name(node), dim=declarations.dim_or(example, lambda: named(example)))
    if example is None and "val" not in node.meta:
        raise ValueError(f"input {node.name!r} declares no type: give one, such as 'f32[batch,384]'")
    return Argument(input_name(node), constant=example)
