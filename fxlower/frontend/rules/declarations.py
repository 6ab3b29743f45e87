"""Reads what an FX graph declares of its values, in terms of core types."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx.passes.shape_prop import TensorMetadata

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import OPAQUE, Dim, Shape, Sizes, TensorType, dims
from fxlower.ir.intervals import Interval
from fxlower.ir.types import MAX_RANK

Integer = int | torch.SymInt

_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": dims.floor_div,
    "mod": dims.mod,
    "min": dims.minimum,
    "max": dims.maximum,
}


def example_of(node: torch.fx.Node) -> Any:
    """The fake result that tracing left on a node, or None."""
    if "val" not in node.meta and isinstance(summary := node.meta.get("tensor_meta"), TensorMetadata):
        return torch.empty(summary.shape, dtype=summary.dtype, device="meta")
    return node.meta.get("val")


class Declarations:
    """Translates one ShapeEnv's sizes to dims. Converting never specialises a SymInt."""

    def __init__(self, sizes: Sizes, *, reads_devices: bool) -> None:
        self.sizes = sizes
        self._reads_devices = reads_devices
        self._known: dict[sympy.Expr, Dim] = {}

    def child(self, sizes: Sizes) -> "Declarations":
        child = Declarations(sizes, reads_devices=self._reads_devices)
        child._known = dict(self._known)
        return child

    def dim(self, number: Integer) -> Dim | None:
        """None if it mentions a symbol, or uses a function, that has no dim yet."""
        return number if isinstance(number, int) else self.convert(torch_private.expression(number))

    def dims(self, numbers: Iterable[Integer]) -> Shape | None:
        converted = [self.dim(number) for number in numbers]
        known = tuple(dim for dim in converted if dim is not None)
        return known if len(known) == len(converted) else None

    def convert(self, expression: sympy.Expr) -> Dim | None:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                name, parts = "mul", [expression.base] * int(expression.exp)
            elif type(expression) in torch_private.SIZE_FUNCTIONS:
                name, parts = torch_private.SIZE_FUNCTIONS[type(expression)], expression.args
            else:
                return None
            operands = [self.convert(part) for part in parts]
            if any(operand is None for operand in operands):
                return None
            self._known[expression] = dims.normal(functools.reduce(_FUNCTIONS[name], operands))
        return self._known[expression]

    def dim_or(self, number: Integer, make: Callable[[], Dim]) -> Dim:
        """A size that is new here means what `make` returns, from now on."""
        if (known := self.dim(number)) is not None:
            return known
        assert isinstance(number, torch.SymInt)
        return self._known.setdefault(torch_private.expression(number), make())

    def name(self, symbol: sympy.Symbol, dim: Dim) -> None:
        self._known.setdefault(symbol, dim)

    def guarded_input(self, number: Integer) -> Dim:
        """The dim of an input whose range Dynamo guards, named as torch names it."""

        def declare() -> Dim:
            assert isinstance(number, torch.SymInt)
            expression, within = torch_private.expression(number), Interval(*torch_private.guarded_range(number))
            name = expression.name if expression.is_Symbol else dims.show(self.sizes.fresh(within, from_input=True))
            return self.sizes.declare(name, within, torch_private.example_value(number))

        return self.dim_or(number, declare)

    def why_opaque(self, example: torch.Tensor) -> str | None:
        if example.dtype not in CORE_DTYPES:
            return f"{example.dtype} is not supported"
        if self._reads_devices and example.device.type != "cpu":
            return f"a tensor is on the {example.device.type} device"
        if example.layout is not torch.strided or example.is_nested or example.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if example.dim() > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} axes"
        return None

    def type_of(self, example: torch.Tensor, new_size: Callable[[int], Dim]) -> TensorType:
        """`new_size(axis)` stands for each size that is new here."""
        if self.why_opaque(example):
            return OPAQUE
        shape = (self.dim_or(size, functools.partial(new_size, axis)) for axis, size in enumerate(example.shape))
        return TensorType(CORE_DTYPES[example.dtype], tuple(shape))

    def memory_order(self, example: torch.Tensor) -> tuple[int, ...] | None:
        """The axes from outermost to innermost, if the elements provably fill their memory."""
        shape, strides = self.dims(example.shape), self.dims(example.stride())
        if shape is None or strides is None:
            return None
        if 0 in shape:
            return tuple(range(len(shape)))
        remaining = [axis for axis, size in enumerate(shape) if not self.sizes.is_equal(size, 1)]
        slots, order = list(remaining), list(range(len(shape)))
        # torch counts an empty axis as 1 in strides, in which case they do not matter.
        expected: set[Dim] = {1}
        for slot in reversed(slots):
            fitting = [axis for axis in remaining if any(self.sizes.is_equal(strides[axis], e) for e in expected)]
            if not fitting:
                return None
            axis = order[slot] = fitting[-1]
            remaining.remove(axis)
            factors = {shape[axis], dims.maximum(shape[axis], 1)}
            expected = {self.sizes.simplify(strides[axis] * factor) for factor in factors}
        return tuple(order)
