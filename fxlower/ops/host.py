"""Ops that the runtime performs between executors' runs: they bind symbols, steer control or call PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fxlower.ir import Dim, DType, Graph, Op, Shape, Sizes, TensorType, dims


@dataclass(frozen=True)
class HostOp(Op):
    is_pure = False

    @property
    def binds(self) -> frozenset[str]:
        """The symbols that get their value when it runs."""
        return frozenset()


@dataclass(frozen=True)
class Item(HostOp):
    """Binds a new symbol to a rank-0 integer."""

    symbol: str

    @property
    def binds(self) -> frozenset[str]:
        return frozenset({self.symbol})

    def infer(self, sizes: Sizes, x: TensorType) -> tuple[()]:
        self.expect(x.rank == 0 and not x.dtype.is_float, "the operand must be one integer")
        return ()


@dataclass(frozen=True)
class Nonzero(HostOp):
    """The coordinates of the true elements, in order, as [count, rank]. Binds the count to a new symbol."""

    symbol: str
    unprinted = ("symbol",)

    @property
    def binds(self) -> frozenset[str]:
        return frozenset({self.symbol})

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.dtype is DType.BOOL, "the operand must be bool")
        return TensorType(DType.I64, (dims.symbol(self.symbol), x.rank))


@dataclass(frozen=True)
class Materialize(HostOp):
    """A tensor with memory of its own and the given dense strides.

    The operand holds its elements in memory order, so an executor writes it like any other output.
    """

    shape: Shape
    strides: Shape
    unprinted = ("shape",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        sizes.require_equal(x.numel, dims.product(self.shape))
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Declared(HostOp):
    """States its result types. The `new_symbols` among their sizes are bound from the real results."""

    results: tuple[TensorType, ...]
    new_symbols: frozenset[str] = field(default=frozenset(), kw_only=True)
    takes_any_value = True
    unprinted: ClassVar[tuple[str, ...]] = ("results", "new_symbols")

    @property
    def binds(self) -> frozenset[str]:
        return self.new_symbols

    def infer(self, sizes: Sizes, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


@dataclass(frozen=True)
class TorchCall(Declared):
    """Work that stays in PyTorch: `function(operands, integers)` returns the results."""

    target: str
    function: Callable[[Sequence[Any], Sequence[int]], Sequence[Any]]
    integers: tuple[Dim, ...] = ()
    reason: str | None = None
    """Why it was not lowered. None for what computes nothing of tensors, such as a view of an input."""
    is_view: bool = False
    """It reads no elements, and its results share the memory of its first operand."""
    unprinted = (*Declared.unprinted, "function", "is_view")

    @property
    def is_effect(self) -> bool:
        """A fallback may draw, communicate or raise."""
        return self.reason is not None


@dataclass(frozen=True)
class Cond(Declared):
    """(predicate, *operands): runs one of two graphs on the operands."""

    then: Graph
    otherwise: Graph

    @property
    def is_effect(self) -> bool:
        return _has_effects(self.then, self.otherwise)


@dataclass(frozen=True)
class While(Declared):
    """(*carried, *others): while `condition` of all operands is true, `body` gives the next carried values."""

    condition: Graph
    body: Graph

    @property
    def is_effect(self) -> bool:
        return _has_effects(self.condition, self.body)


def _has_effects(*graphs: Graph) -> bool:
    return any(graph.sizes.checks or any(node.op.is_effect for node in graph.nodes) for graph in graphs)
