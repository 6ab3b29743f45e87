"""What a lowering is, and what it may use.

A lowering is a function `(ctx, *args, **kwargs)` with the aten op's signature. A tensor arrives as a `Tensor`, an int
or SymInt as a `Dim`, a SymFloat or SymBool as a `Scalar`, and anything else as it is. It returns the same kinds, in the
op's structure. It never sees an opaque tensor, and the interpreter casts its results to their declared types. Calls
with complex arguments have lowerings of their own, in the table of `rules/complexes.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxlower import ops
from fxlower.frontend.torch_private import OpOverload, OpOverloadPacket, is_mutating
from fxlower.ir import Array, Builder, Dim, DType, Sizes, TensorType, dims
from fxlower.ir.intervals import ANY_INTEGER, Interval
from fxlower.ops import Number, Tensor
from fxlower.ops.known_integers import known_entries

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[OpOverload, Lowering] = {}
LOWERINGS_BY_NAME: dict[str, Lowering] = {}
"""The lowerings for higher-order ops, and for ops that exist only once another library is imported."""

CORE_DTYPES = {
    torch.bool: DType.BOOL,
    torch.uint8: DType.U8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}
TORCH_DTYPES = {core: dtype for dtype, core in CORE_DTYPES.items()}


class Unsupported(Exception):
    """This use of an op stays in PyTorch; the message says why. Whatever its lowering had built is dropped."""


@dataclass(frozen=True, eq=False)
class Scalar(Tensor):
    """A Python float or bool that is known only at run time, as a rank-0 f64 or bool. It promotes as a number does."""


def number_dtype(number: object) -> DType:
    """The dtype in which a Python number travels, whether it is plain, traced or lowered."""
    if isinstance(number, Scalar):
        return number.dtype
    if isinstance(number, bool | torch.SymBool):
        return DType.BOOL
    return DType.F64 if isinstance(number, float | torch.SymFloat) else DType.I64


def core_dtype(dtype: torch.dtype) -> DType:
    if dtype not in CORE_DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return CORE_DTYPES[dtype]


def lowers(*targets: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """Register a lowering. A packet stands for all its overloads that mutate nothing."""

    def register(lowering: F) -> F:
        for target in targets:
            overloads = [target] if isinstance(target, OpOverload) else _functional_overloads(target)
            for overload in overloads:
                if LOWERINGS.setdefault(overload, lowering) is not lowering:
                    raise ValueError(f"{overload} has two lowerings")
        return lowering

    return register


def lowers_named(*names: str) -> Callable[[F], F]:
    """Register a lowering by its op's qualified name, such as `torchvision::nms` or `cond`."""

    def register(lowering: F) -> F:
        for name in names:
            if LOWERINGS_BY_NAME.setdefault(name, lowering) is not lowering:
                raise ValueError(f"{name} has two lowerings")
        return lowering

    return register


def _functional_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [overload for overload in overloads if not is_mutating(overload)]


class Context(ABC):
    """A lowering's handle on the graph being built."""

    has_generator = False
    """Whether random ops draw from a generator of the program's own, and not from PyTorch's."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    @property
    def sizes(self) -> Sizes:
        return self.builder.sizes

    @abstractmethod
    def call(self, target: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Lower another op, through its lowering or its decomposition."""

    @abstractmethod
    def trace(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lower a function that is written in torch, by tracing it on contiguous fake tensors."""

    @abstractmethod
    def inline(self, module: torch.fx.GraphModule, *args: Any) -> Any:
        """Lower the body of a higher-order op into this graph."""

    @abstractmethod
    def nested(self, builder: Builder | None = None) -> "Context":
        """The context of a new subgraph, such as a branch, or of one that is being built, as `ops.repeat` does."""

    @abstractmethod
    def call_torch(
        self, target: str, function: Callable[..., Any], args: Sequence[Any], result: TensorType, reason: str
    ) -> Tensor:
        """Leave one part of an op in PyTorch, as an effect: a random draw, say. It counts as a fallback."""

    @abstractmethod
    def example_layout(self, x: Tensor) -> tuple[Sequence[int], Sequence[int]] | None:
        """An operand's sizes and strides if it was traced, for the rare op whose meaning depends on them."""

    @abstractmethod
    def traced_value(self, dim: Dim) -> int | None:
        """What a size among the operands, or of their axes, was when traced. To rely on that takes a check."""

    @abstractmethod
    def is_result_read(self, position: int) -> bool:
        """Whether the graph takes this one of the op's results. It may choose a formula, but never an answer."""

    def is_one(self, dim: Dim) -> bool:
        """Whether an axis broadcasts or is squeezed: provably, or as in the traced example, which is then required.

        False proves nothing, so a caller that relies on the size not being 1 must require that.
        """
        if self.traced_value(dim) != 1:
            return False
        self.sizes.require_equal(dim, 1, "this size was 1 when traced")
        return True

    def constant(self, array: Array) -> Tensor:
        return ops.constant(self.builder, array)

    def scalar(self, number: Number, dtype: DType) -> Tensor:
        return ops.scalar(self.builder, number, dtype)

    def full(self, shape: Iterable[Dim], number: Number, dtype: DType) -> Tensor:
        return ops.full(self.builder, shape, number, dtype)

    def iota(self, size: Dim) -> Tensor:
        return ops.iota(self.builder, size)

    def item(self, x: Tensor) -> Dim:
        """The value of a one-element integer tensor: a new symbol, unless it is known already."""
        x = x.reshape(())
        if (known := known_entries(x.value).item()) is not None:
            return known
        symbol = self.sizes.fresh(ANY_INTEGER)
        self.builder.add(ops.Item(dims.show(symbol)), x.value)
        return symbol

    def nonzero(self, mask: Tensor) -> Tensor:
        """[count, rank], where the count is a new symbol."""
        count = self.sizes.fresh(Interval(0, self.sizes.range(mask.numel).high))
        return mask.apply(ops.Nonzero(dims.show(count)))
