"""Ops that the runtime performs between executors' runs: they bind symbols, steer control or call PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fxlower.ir import Dim, DType, Graph, Op, Shape, Sizes, TensorType, Value, dims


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
    """The coordinates of the true elements, in order, as [count, rank]. Binds the count to a new symbol.

    An executor may support it, and then finds the count in the middle of a run.
    """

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
    """Whether it reads no elements, and its results share the memory of its first operand."""
    unprinted = (*Declared.unprinted, "function", "is_view")

    @property
    def is_effect(self) -> bool:
        """A fallback may draw, communicate or raise."""
        return self.reason is not None


@dataclass(frozen=True)
class Nested(Declared):
    """Runs graphs of its own, whose inputs are its last operands."""

    first_operand: ClassVar[int] = 0
    """The position of the first operand that its graphs take."""

    @property
    def is_effect(self) -> bool:
        graphs = (each for each in self.attributes().values() if isinstance(each, Graph))
        return any(graph.sizes.checks or any(node.op.is_effect for node in graph.nodes) for graph in graphs)

    def fixed_operands(self, inputs: Sequence[Value]) -> dict[int, Value]:
        """The node's inputs that its graphs get unchanged, by their positions in those."""
        return dict(enumerate(inputs[self.first_operand :]))


@dataclass(frozen=True)
class Cond(Nested):
    """(predicate, *operands): runs one of two graphs on the operands."""

    then: Graph
    otherwise: Graph
    first_operand = 1


@dataclass(frozen=True)
class Loop(Nested):
    """(*carried, *others): from all operands, `body` gives the next carried values. The last ones are the results.

    It has a `condition` of all operands, or else a `count` of rounds. Once it is bufferised, the carried operands are
    snapshots, and it overwrites them. An executor may support it, and then runs it without the runtime's help.
    """

    body: Graph
    condition: Graph | None = None
    count: Dim | None = None

    def fixed_operands(self, inputs: Sequence[Value]) -> dict[int, Value]:
        return dict(list(enumerate(inputs))[len(self.results) :])
