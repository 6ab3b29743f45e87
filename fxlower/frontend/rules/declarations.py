"""Reads what an FX graph declares of its values, in terms of core types."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx.passes.shape_prop import TensorMetadata

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.frontend.rules.complexes import PART_DTYPES
from fxlower.ir import OPAQUE, Dim, Shape, Sizes, TensorType, dims
from fxlower.ir.intervals import Interval
from fxlower.ir.types import MAX_RANK

Integer = int | torch.SymInt

_ON_DIMS: dict[Any, Callable[[Dim, Dim], Dim]] = {
    operator.add: operator.add,
    operator.pos: operator.add,
    operator.mul: operator.mul,
    operator.floordiv: dims.floor_div,
    operator.mod: dims.mod,
    torch.sym_min: dims.minimum,
    torch.sym_max: dims.maximum,
}
_LARGEST_EXACT_FACTOR = 1 << 16
"""A size times a fraction whose terms are no larger, and whose denominator is a power of two, is not rounded."""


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
        """A traced size as a dim. None if it mentions a symbol, or uses a function, that has no dim yet."""
        return number if isinstance(number, int) else self.convert(torch_private.expression(number))

    def dims(self, numbers: Iterable[Integer]) -> Shape | None:
        converted = [self.dim(number) for number in numbers]
        known = tuple(dim for dim in converted if dim is not None)
        return known if len(known) == len(converted) else None

    def convert(self, expression: sympy.Expr) -> Dim | None:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            if (dim := self._convert_anew(expression)) is None:
                return None
            self._known[expression] = self.sizes.simplify(dims.normal(dim))
        return self._known[expression]

    def _convert_anew(self, expression: sympy.Expr) -> Dim | None:
        function, parts = torch_private.PYTHON_FUNCTIONS.get(type(expression)), expression.args
        if function in (math.floor, math.ceil, math.trunc):
            return self._rounded(function, *parts)
        if function is operator.pow and parts[1].is_Integer and parts[1] > 0:
            function, parts = operator.mul, [parts[0]] * int(parts[1])
        if function not in _ON_DIMS or None in (operands := [self.convert(part) for part in parts]):
            return None
        return functools.reduce(_ON_DIMS[function], operands)

    def _rounded(self, rounding: Callable[[float], int], real: sympy.Expr) -> Dim | None:
        """A rounded size in integers, if the float is exact but for one last division.

        That never rounds past a whole number.
        """
        if torch_private.PYTHON_FUNCTIONS.get(type(real)) is operator.truediv:
            top, bottom = map(self._fraction, real.args)
            fraction = top and bottom and (top[0] * bottom[1], top[1] * bottom[0])
        else:
            fraction = self._fraction(real)
        if not (fraction and self.sizes.is_at_least(fraction[1], 1)):
            return None
        down, up = dims.floor_div(*fraction), dims.ceil_div(*fraction)
        if rounding is math.trunc:
            return down if self.sizes.is_at_least(fraction[0], 0) else dims.maximum(down, 0) + dims.minimum(up, 0)
        return down if rounding is math.floor else up

    def _fraction(self, real: sympy.Expr) -> tuple[Dim, int] | None:
        """The numerator and denominator of a float that no step has rounded."""
        function = torch_private.PYTHON_FUNCTIONS.get(type(real))
        if real.is_Float and math.isfinite(real):
            top, bottom = float(real).as_integer_ratio()
            return (top, bottom) if max(abs(top), bottom) <= _LARGEST_EXACT_FACTOR else None
        if (whole := self.convert(real.args[0] if function is torch.sym_float else real)) is not None:
            return whole, 1
        parts = list(real.args)
        if function is operator.truediv and parts[1].is_Number and math.frexp(parts[1])[0] == 0.5:
            function, parts[1] = operator.mul, sympy.Float(1 / float(parts[1]))
        if function not in (operator.add, operator.mul):
            return None
        fractions = [each for each in map(self._fraction, parts) if each]
        if len(fractions) < len(parts) or (bottom := math.prod(each for _, each in fractions)) > _LARGEST_EXACT_FACTOR:
            return None
        if function is operator.mul:
            return dims.product(top for top, _ in fractions), bottom
        return dims.normal(sum(top * (bottom // each) for top, each in fractions)), bottom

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

    def why_not_computed(self, example: torch.Tensor) -> str | None:
        """Why no lowering can give such a tensor, or None."""
        if example.dtype not in CORE_DTYPES and example.dtype not in PART_DTYPES:
            return f"{example.dtype} is not supported"
        if self._reads_devices and example.device.type != "cpu":
            return f"a tensor is on the {example.device.type} device"
        if example.layout is not torch.strided or example.is_nested:
            return "a tensor is sparse or nested"
        if example.dim() + example.is_complex() > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} axes"
        return None

    def why_opaque(self, example: torch.Tensor) -> str | None:
        """Why the core cannot read the memory of such a tensor of PyTorch's, or None."""
        is_indirect = example.is_neg() or example.is_complex()
        return self.why_not_computed(example) or ("a tensor is complex or lazily negated" if is_indirect else None)

    def is_lowered_as_parts(self, example: object) -> bool:
        """Whether it is a complex tensor that lowerings can take."""
        return isinstance(example, torch.Tensor) and example.is_complex() and not self.why_not_computed(example)

    def type_of(self, example: torch.Tensor, new_size: Callable[[int], Dim]) -> TensorType:
        """`new_size(axis)` stands for each size that is new here."""
        return OPAQUE if self.why_opaque(example) else self.part_type_of(example, new_size)

    def part_type_of(self, example: torch.Tensor, new_size: Callable[[int], Dim]) -> TensorType:
        """The type of a real tensor, or of either part of a complex one."""
        shape = (self.dim_or(size, functools.partial(new_size, axis)) for axis, size in enumerate(example.shape))
        return TensorType(PART_DTYPES.get(example.dtype) or CORE_DTYPES[example.dtype], tuple(shape))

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
