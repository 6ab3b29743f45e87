"""Lowers an FX graph to core ops, node by node."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import fxlower.frontend.aten.prims  # noqa: F401  (registers lowerings, as importing `aten` does)
from fxlower.frontend import torch_private
from fxlower.frontend.aten import assembly, scalars
from fxlower.frontend.aten.decompositions import DECOMPOSITIONS
from fxlower.frontend.aten.random import DRAWS_IN_TORCH
from fxlower.frontend.interpret.arrays import to_array
from fxlower.frontend.interpret.complex_edges import as_pairs, has_complex_examples, unpack
from fxlower.frontend.interpret.layout import EagerLayout, indexed_storage_copies
from fxlower.frontend.interpret.origins import op_name, origin_of
from fxlower.frontend.lowering import LOWERINGS, LOWERINGS_BY_NAME, Context, Scalar, Unsupported
from fxlower.frontend.rules.calls import call_like, emit_call, name_of, with_dtype_pinned
from fxlower.frontend.rules.complexes import COMPLEX_LOWERINGS, is_complex
from fxlower.frontend.rules.declarations import Declarations, example_of
from fxlower.frontend.rules.fakes import Fakes
from fxlower.frontend.torch_private import OpOverload, OpOverloadPacket, pytree
from fxlower.ir import Builder, Dim, DType, ShapeError, TensorType, dims
from fxlower.ir.sizes import comparison
from fxlower.ops import Complex, Tensor, TensorStaticInfoCast

aten = torch.ops.aten

_READ_STRIDES = {
    aten.as_strided.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
    aten.sym_is_contiguous.default,
}
"""Questions about memory, which only PyTorch can answer. They compute nothing, so they are not fallbacks."""
_USERS_ERRORS = (ShapeError, IndexError, ValueError)


class GraphContext(Context):
    """Finds the way to lower each op: its lowering, else torch's decomposition of it."""

    def __init__(self, builder: Builder, fakes: Fakes) -> None:
        super().__init__(builder)
        self.fakes = fakes
        self.declarations = fakes.declarations
        """Those of the graph that holds the op being lowered."""
        self.operand_examples: dict[Any, Any] = {}
        """What was traced for each operand of the op being lowered."""
        self.read_results: set[int] = set()

    def example_layout(self, x: Tensor) -> tuple[Sequence[int], Sequence[int]] | None:
        if (example := self.operand_examples.get(x)) is None:
            return None
        return torch_private.example_values(example.shape), torch_private.example_values(example.stride())

    def traced_value(self, dim: Dim) -> int | None:
        if (known := self.sizes.hint(dim)) is not None:
            return known
        for operand, example in self.operand_examples.items():  # An exported graph's symbols have no hints.
            is_tensor = isinstance(operand, Tensor) and operand.type.ranked and isinstance(example, torch.Tensor)
            for size, traced in zip(operand.shape, example.shape, strict=False) if is_tensor else [(operand, example)]:
                if isinstance(traced, int | torch.SymInt) and dims.is_dim(size) and size == dim:
                    return traced if isinstance(traced, int) else torch_private.example_value(traced)
        return None

    def is_result_read(self, position: int) -> bool:
        return position in self.read_results

    def call(self, target: OpOverload, *args: Any, **kwargs: Any) -> Any:
        decomposition = DECOMPOSITIONS.get(target) or (target.decompose if torch_private.is_composite(target) else None)
        has_complex = is_complex((*args, *kwargs.values()))
        ordinary = LOWERINGS.get(target) or LOWERINGS_BY_NAME.get(target.name())
        if lowering := COMPLEX_LOWERINGS.get(target) if has_complex else ordinary:
            try:
                with self.builder.undone_on_error():
                    positional, keywords = torch_private.positional_arguments(target, args, kwargs)
                    return lowering(self, *positional, **keywords)
            except Unsupported:
                if decomposition is None:
                    raise
        if torch_private.is_random(target) and not torch_private.is_composite(target):
            raise Unsupported(DRAWS_IN_TORCH)
        if decomposition is None:
            raise Unsupported(f"it has no lowering{' for complex numbers' if has_complex and ordinary else ''}")
        return self.trace(decomposition, *args, **kwargs)

    def trace(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module, inputs = self.fakes.trace(function, args, kwargs)
        if any(getattr(node.target, "decompose", None) == function for node in module.graph.nodes):
            raise Unsupported("it has no lowering, and torch decomposes it into itself")
        with self.builder.undone_on_error():
            return DecompositionInterpreter(module, self, self.fakes.declarations).run(*inputs)

    def inline(self, module: GraphModule, *args: Any) -> Any:
        outer = self.declarations
        try:
            return as_pairs(Interpreter(module, self, outer.child(self.sizes)).run(*args))
        finally:
            self.declarations = outer

    def nested(self, builder: Builder | None = None) -> "GraphContext":
        builder = builder or Builder(self.sizes.child())
        inner = GraphContext(builder, self.fakes.child(builder.sizes))
        inner.declarations, inner.has_generator = self.declarations, self.has_generator
        return inner

    def call_torch(
        self, target: str, function: Callable[..., Any], args: Sequence[Any], result: TensorType, reason: str
    ) -> Tensor:
        return emit_call(self, target, lambda *given: [function(*given)], args, {}, [result], reason)[0]


class Interpreter(torch.fx.Interpreter):
    """Every result goes through a cast to the type that its node declares, so no lowering can forget that."""

    def __init__(self, module: GraphModule, ctx: GraphContext, declarations: Declarations) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.ctx, self.declarations = ctx, declarations
        self.lowered: dict[Node, Any] = {}
        self.layout = EagerLayout(ctx, declarations, self.lowered)
        self._indexed_copies = indexed_storage_copies(module.graph)

    def run_node(self, n: Node) -> Any:
        origin = self.ctx.builder.origin = origin_of(n)
        try:
            return self._lower(n)
        except _USERS_ERRORS as error:
            raise type(error)(f"{origin}: {error}").with_traceback(error.__traceback__) from None
        except Exception as error:
            error.add_note(f"fxlower was lowering {origin}")
            raise

    def _lower(self, node: Node) -> Any:
        if node.op in ("call_method", "call_module"):
            raise ValueError("the graph must be aten-level: trace it with make_fx or torch.export")
        result = self._call(node) if node.op == "call_function" else super().run_node(node)
        self.lowered[node] = result if node.op == "output" else self._declare(result, example_of(node))
        return self.lowered[node]

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        attribute = self.fetch_attr(target)
        if not isinstance(attribute, torch.Tensor):
            return attribute
        if self.declarations.is_lowered_as_parts(attribute):
            return Complex.from_pairs(self.ctx.constant(to_array(attribute)))
        if self.declarations.why_opaque(attribute):
            return call_like(self.ctx, self.declarations, target, lambda: attribute, (), {}, attribute, reason=None)
        return self.ctx.constant(to_array(attribute))

    def _call(self, node: Node) -> Any:
        target, (args, kwargs) = node.target, self.fetch_args_kwargs_from_env(node)
        assert callable(target)
        if target is operator.getitem and not isinstance(args[0], Tensor):
            if node.args[0] in self.layout.real:
                self.layout.real[node] = self.layout.real[node.all_input_nodes[0]][args[1]]
            return args[0][args[1]]
        if target is aten._assert_scalar.default and self._require(node.args[0], args[1]):
            return None
        if target is aten.as_strided.default and self.layout.is_the_same_view(node):
            return args[0]
        if target in _READ_STRIDES:
            if (source := node.all_input_nodes[0]) not in self.layout.real and example_of(source) is None:
                raise ValueError("its operand's strides are unknown: keep the graph's metadata")
            return self._call_in_torch(node, reason=None)
        if node in self._indexed_copies and self.layout.storage_order(node.all_input_nodes[0]) is None:
            return self._call_in_torch(node, reason=None)  # A core value would lose the rest of the storage.
        try:
            return self._call_compiled(node, target, args, kwargs)
        except Unsupported as refusal:
            return self.fall_back(node, str(refusal))

    def _call_compiled(self, node: Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
            target = target.default
        if isinstance(target, OpOverload):
            self._refuse_opaque(node, args, kwargs)
            operands = ((self.lowered[each], example_of(each)) for each in node.all_input_nodes)
            self.ctx.operand_examples = {part: example for x, example in operands for part in _parts(x)}
            self.ctx.read_results = _read_results(node)
            if target is aten.as_strided_scatter.default:
                return self._scatter_to_storage(node, args, kwargs)
            return self.ctx.call(target, *args, **kwargs)
        if lowering := LOWERINGS_BY_NAME.get(torch_private.higher_order_name(target)):
            if example_of(node) is None and (is_complex(args) or any(map(has_complex_examples, args))):
                raise Unsupported("the graph lacks the metadata that tells which of its results are complex")
            self.ctx.declarations, self.ctx.read_results = self.declarations, _read_results(node)
            with self.ctx.builder.undone_on_error():
                return lowering(self.ctx, *as_pairs(args), **kwargs)
        if not kwargs and args and all(map(scalars.is_number, pytree.tree_leaves(args))):
            example = example_of(node)
            is_rounded = isinstance(example, torch.SymInt) and not all(map(dims.is_dim, args))
            if is_rounded and (exact := self.declarations.dim(example)) is not None:
                return exact
            return scalars.lower_python(self.ctx, target, args, example)
        if torch_private.higher_order_name(target):
            raise Unsupported("it has no lowering")
        # In a graph built by hand: an op without its overload, or a Python operator on tensors.
        self._refuse_opaque(node, args, kwargs)
        return self.ctx.trace(target, *args, **kwargs)

    def _scatter_to_storage(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if (order := self.layout.storage_order(node.all_input_nodes[0])) is None:
            raise Unsupported("its operand may be part of a larger storage")
        positional, _ = torch_private.positional_arguments(aten.as_strided_scatter.default, args, kwargs)
        return assembly.as_strided_scatter(self.ctx, order, *positional)

    def _refuse_opaque(self, node: Node, args: Any, kwargs: Any) -> None:
        for result in _leaves(example_of(node)):
            if isinstance(result, torch.Tensor) and (reason := self.declarations.why_not_computed(result)):
                raise Unsupported(reason)
        for operand in _leaves((*args, *kwargs.values())):
            if isinstance(operand, Tensor) and operand.dtype is DType.OPAQUE:
                if not isinstance(example := self.ctx.fakes.example_of(operand), torch.Tensor):
                    raise Unsupported("it takes a Python object")
                if reason := self.declarations.why_opaque(example):
                    raise Unsupported(reason)

    def fall_back(self, node: Node, reason: str) -> Any:
        # The size of a tensor that stays in PyTorch is known without it.
        is_question = node.target in (aten.sym_size.int, aten.sym_numel.default)
        return self._call_in_torch(node, None if is_question else reason)

    def _call_in_torch(self, node: Node, reason: str | None) -> Any:
        assert callable(node.target)
        example, declarations = example_of(node), self.declarations
        if "val" not in node.meta and example is None:
            example = self.ctx.fakes.run(node.target, *self.fetch_args_kwargs_from_env(node))
            declarations = self.ctx.fakes.declarations
        reads_strides = node.target in _READ_STRIDES or node in self._indexed_copies
        args, kwargs = map_arg((node.args, node.kwargs), self.layout.of if reads_strides else self.layout.as_operand)
        results = self.layout.real[node] = call_like(
            self.ctx,
            declarations,
            op_name(node),
            with_dtype_pinned(node.target, example),
            args,
            kwargs,
            example,
            reason,
        )
        for result, fake in zip(pytree.tree_leaves(results), pytree.tree_leaves(example), strict=True):
            if isinstance(result, Tensor):
                self.ctx.fakes.remember(result, fake)
        return results

    def _require(self, condition: Any, message: str) -> bool:
        """An assertion that compares integers becomes a fact about sizes."""
        if not (isinstance(condition, Node) and condition.target in scalars.COMPARISONS):
            return False
        sides, _ = self.fetch_args_kwargs_from_env(condition)
        if all(map(dims.is_dim, sides)):
            self.ctx.sizes.require(
                *comparison(sides[0], scalars.COMPARISONS[condition.target], sides[1]), message, RuntimeError
            )
        return all(map(dims.is_dim, sides))

    def _declare(self, result: Any, example: Any) -> Any:
        if isinstance(result, list | tuple) and isinstance(example, list | tuple):
            return [self._declare(*pair) for pair in zip(result, example, strict=True)]
        if dims.is_dim(result) and isinstance(example, torch.SymInt):
            return self.ctx.sizes.require_equal(result, self.declarations.dim_or(example, lambda: result))
        if isinstance(result, Complex) and isinstance(example, torch.Tensor):
            return result.each(lambda part: self._cast(part, example))
        if not isinstance(result, Tensor) or isinstance(result, Scalar) or example is None:
            return result
        if result.dtype is DType.OPAQUE:
            self.ctx.fakes.remember(result, example)
            is_unpacked = self.declarations.is_lowered_as_parts(example)
            return unpack(self.ctx, self.declarations, result, example) if is_unpacked else result
        if self.declarations.is_lowered_as_parts(example):  # It has crossed the edge of a higher-order op's body.
            return self._declare(Complex.from_pairs(result), example)
        return self._cast(result, example) if isinstance(example, torch.Tensor) else result

    def _cast(self, x: Tensor, example: torch.Tensor) -> Tensor:
        inferred = x.type
        if inferred.ranked and inferred.rank != example.dim():
            raise ShapeError(f"{inferred} is declared to have rank {example.dim()}")
        if not inferred.ranked and self.declarations.dims(example.shape) is None:
            return x
        declared = self.declarations.part_type_of(example, lambda axis: inferred.shape[axis])
        return x if declared.simplified(x.sizes) == inferred else x.apply(TensorStaticInfoCast(declared))


class DecompositionInterpreter(Interpreter):
    """Lowers all of a decomposition or none of it: an op is better left whole than in pieces."""

    def run_node(self, n: Node) -> Any:
        return self._lower(n)

    def fall_back(self, node: Node, reason: str) -> Any:
        raise Unsupported(f"it needs {name_of(node.target)}, and {reason}")


def _read_results(node: Node) -> set[int]:
    positions = (user.args[1] for user in node.users if user.target is operator.getitem and user.users)
    return {position for position in positions if isinstance(position, int)}


def _parts(lowered: Any) -> list[Tensor | Dim]:
    if isinstance(lowered, Complex):
        return [lowered.real, lowered.imag]
    return [lowered] if isinstance(lowered, Tensor) or dims.is_dim(lowered) else []


def _leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, list | tuple) else [tree]
