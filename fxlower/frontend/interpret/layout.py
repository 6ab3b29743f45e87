"""Gives PyTorch, and the caller, tensors with the strides and aliasing that eager would have made."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.interpret.complex_edges import pack, viewed_as_complex
from fxlower.frontend.lowering import Context, Scalar
from fxlower.frontend.rules.calls import emit_call, name_of
from fxlower.frontend.rules.declarations import Declarations, example_of
from fxlower.ir import OPAQUE, Dim, DType, Shape, TensorType, dims
from fxlower.ops import Complex, Materialize, Tensor
from fxlower.runtime.arrays import extent

WRITE_BACKS = (aten.copy_.default, aten.set_.source_Tensor)
_COPY_STORAGE = {
    aten.as_strided_scatter.default,
    aten.copy.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
}
"""Their result lies in a copy of their first operand's whole storage, at the same offset."""
_INDEX_STORAGE = {aten.as_strided.default, aten.as_strided_scatter.default, aten.sym_storage_offset.default}


def is_written(placeholder: Node) -> bool:
    """Whether a functional graph ends by giving this input a new value."""
    return any(user.target in WRITE_BACKS and user.args[0] is placeholder for user in placeholder.users)


def view_base(node: Node) -> Node | None:
    """The node whose memory this one shares."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    is_piece = node.target is operator.getitem and torch_private.is_view(source.target)
    return source if is_piece or torch_private.is_view(node.target) else None


def view_root(node: Node) -> Node:
    while base := view_base(node):
        node = base
    return node


def indexed_storage_copies(graph: Graph) -> set[Node]:
    """The nodes that do not index a storage themselves, but copy one that a later node does."""
    indexed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in _INDEX_STORAGE or (node in indexed and (node.target in _COPY_STORAGE or view_base(node))):
            indexed.add(node.all_input_nodes[0])
    return {node for node in indexed if node.target in _COPY_STORAGE - _INDEX_STORAGE and example_of(node) is not None}


def _is_laid_out(lowered: object) -> bool:
    return isinstance(lowered, Tensor) and not isinstance(lowered, Scalar) and lowered.dtype is not DType.OPAQUE


class EagerLayout:
    """Core values have no strides. Where some can be observed, a base is written out and its views are replayed."""

    def __init__(self, ctx: Context, declarations: Declarations, lowered: Mapping[Node, Any]) -> None:
        self._ctx, self._declarations, self._lowered = ctx, declarations, lowered
        self.real: dict[Node, Any] = {}
        """The values that will be PyTorch's own tensors at run time, or look just like them."""
        self.knows_input_strides = True

    def as_operand(self, node: Node) -> Any:
        """A view that was traced for some strides may not exist for others, so then a copy stands in for it."""
        return self.of(node) if self.knows_input_strides or node in self.real else self.detached(node)

    def of(self, node: Node) -> Any:
        views = []
        while node not in self.real and (base := view_base(node)):
            views.append(node)
            node = base
        if node not in self.real:
            self.real[node] = self.detached(node)
        for node in reversed(views):
            self.real[node] = self._replay(node)
        return self.real[node]

    def root(self, node: Node) -> Node:
        while node not in self.real and (base := view_base(node)):
            node = base
        return node

    def fills_its_memory(self, node: Node) -> bool:
        example = example_of(node)
        if not (_is_laid_out(self._lowered[node]) and isinstance(example, torch.Tensor)):
            return False
        at_start = self._declarations.dim(example.storage_offset()) == 0
        return at_start and self._declarations.memory_order(example) is not None

    def storage_order(self, node: Node) -> tuple[int, ...] | None:
        """The axes from outermost to innermost, if the graph made the node's storage and the node fills it."""
        root = self.root(node)
        if not (self.knows_input_strides and self.fills_its_memory(node) and self.fills_its_memory(root)):
            return None
        is_whole = self._ctx.sizes.is_equal(self._lowered[node].numel, self._lowered[root].numel)
        is_own = root.op == "call_function" and view_base(root) is None and not torch_private.is_mutating(root.target)
        may_be_foreign = root.target in _COPY_STORAGE and root in self.real
        return self._declarations.memory_order(example_of(node)) if is_own and is_whole and not may_be_foreign else None

    def is_the_same_view(self, node: Node) -> bool:
        """Whether a view of a computed tensor has each element in its place. Only axes of size 1 may be restrided."""
        source = node.all_input_nodes[0]
        old, new = example_of(source), example_of(node)
        if source.op != "call_function" or source in self.real or view_base(source) or new is None:
            return False
        if not self.fills_its_memory(source) or old.dim() != new.dim():
            return False
        before, after = (
            self._declarations.dims([x.storage_offset(), *x.shape, *(x.stride(at) for at in _long_axes(old))])
            for x in (old, new)
        )
        return before is not None and after is not None and self._ctx.sizes.is_same_shape(before, after)

    def detached(self, node: Node) -> Any:
        """The node's value with eager's strides, in memory of its own."""
        return self._lay_out(self._lowered[node], example_of(node))

    def _lay_out(self, x: Any, example: Any) -> Any:
        if isinstance(x, list | tuple):
            return [self._lay_out(item, example[at] if example else None) for at, item in enumerate(x)]
        if isinstance(x, Complex):
            return self._lay_out_complex(x, example)
        if not (_is_laid_out(x) and isinstance(example, torch.Tensor)):
            return x
        return self._with_strides(x, *self._strides_of(example, x.shape))

    def _lay_out_complex(self, z: Complex, example: Any) -> Tensor:
        if not isinstance(example, torch.Tensor):
            return pack(self._ctx, z)
        strides, offset, order = self._strides_of(example, z.shape)
        order = None if order is None else (*order, len(order))
        pairs = self._with_strides(z.pairs(), (*(dims.normal(2 * n) for n in strides), 1), 2 * offset, order)
        return viewed_as_complex(self._ctx, pairs)

    def _strides_of(self, example: torch.Tensor, shape: Shape) -> tuple[Shape, Dim, tuple[int, ...] | None]:
        """The strides, the offset, and the order of the axes if they fill their memory."""
        strides, offset = self._declarations.dims(example.stride()), self._declarations.dim(example.storage_offset())
        if strides is None or offset is None:
            return dims.dense_strides(shape), 0, tuple(range(len(shape)))
        return strides, offset, self._declarations.memory_order(example)

    def _with_strides(self, x: Tensor, strides: Shape, offset: Dim, order: tuple[int, ...] | None) -> Tensor:
        if order is not None and offset == 0:
            return x.transpose(order).apply(Materialize(x.shape, strides))
        return emit_call(self._ctx, "restride", _restride, (x, strides, offset), {}, [x.type], reason=None)[0]

    def _replay(self, view: Node) -> Any:
        args: Any = map_arg(view.args, self.of)
        kwargs = map_arg(view.kwargs, self.of)
        if view.target is operator.getitem:
            return args[0][args[1]]
        target, lowered = view.target, self._lowered[view]
        assert callable(target)
        replay = functools.partial(emit_call, self._ctx, name_of(target), reason=None, is_view=True)
        if isinstance(lowered, Tensor | Complex):
            return replay(_listed(target), args, kwargs, [_type_in_torch(lowered)])[0]
        return replay(target, args, kwargs, list(map(_type_in_torch, lowered)))


def _long_axes(example: torch.Tensor) -> list[int]:
    return [at for at, size in enumerate(example.shape) if isinstance(size, torch.SymInt) or size != 1]


def _type_in_torch(lowered: Tensor | Complex) -> TensorType:
    return OPAQUE if isinstance(lowered, Complex) else lowered.type


def _listed(function: Any) -> Any:
    return lambda *args, **kwargs: [function(*args, **kwargs)]


def _restride(x: torch.Tensor, strides: list[int], offset: int) -> list[torch.Tensor]:
    """A copy whose elements leave gaps, or overlap."""
    result = x.new_zeros(offset + extent(x.shape, strides)).as_strided(x.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct].copy_(x[distinct])
    return [result]
