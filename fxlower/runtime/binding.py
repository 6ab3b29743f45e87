"""Reads the size symbols off a call's arguments and, unless Dynamo has, checks the arguments against their types."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.interface import Argument, Caller, Interface
from fxlower.frontend.lowering import CORE_DTYPES, TORCH_DTYPES
from fxlower.ir import Bindings, Dim, DType, ShapeError, Sizes, TensorType, dims

_Reader = Callable[[Sequence[Any]], int]


class Binder:
    def __init__(self, interface: Interface, sizes: Sizes) -> None:
        self._readers: dict[str, _Reader] = {}
        places = [place for at, each in enumerate(interface.arguments) for place in _places(at, each)]
        for dim, read in sorted(places, key=lambda place: not dims.is_symbol(place[0])):
            self._solve(dim, read)
        checked = [] if interface.caller is Caller.DYNAMO else list(enumerate(interface.arguments))
        self._fixed = [(at, each) for at, each in checked if each.type is None]
        self._expected = [
            _Expectation(at, each.name, each.type, sizes)
            for at, each in checked
            if each.type is not None and each.type.dtype is not DType.OPAQUE and not each.is_number
        ]
        # Weights are many and rarely change, so they are checked one by one only if they look different.
        self._first_weight = len(interface.arguments) - len(interface.held)
        self._expected_inputs = [each for each in self._expected if each.at < self._first_weight]
        self._are_usual_weights = torch_private.same_kind_as(interface.held)

    def _solve(self, dim: Dim, read: _Reader) -> None:
        """Bind the symbol of a size that is one, or a multiple of one plus a constant."""
        variable = dims.terms(dim)
        offset = variable.pop(1, 0)
        match list(variable.items()):
            case [(term, scale)] if dims.is_symbol(term):
                solved = read if term == dim else lambda args: (read(args) - offset) // scale
                self._readers.setdefault(dims.show(term), solved)

    def __call__(self, args: Sequence[Any]) -> dict[str, int]:
        is_usual = self._are_usual_weights(*args[self._first_weight :])
        expectations = self._expected_inputs if is_usual else self._expected
        for expected in expectations:
            expected.check_kind(args[expected.at])
        for at, argument in self._fixed:
            if argument.dim is not None and type(args[at]) is not int:
                raise TypeError(f"input {argument.name!r} must be an int, not {type(args[at]).__name__}")
        sizes = {name: read(args) for name, read in self._readers.items()}
        for expected in expectations:
            expected.check_sizes(args[expected.at], sizes)
        for at, argument in self._fixed:
            value = argument.constant if argument.dim is None else dims.evaluate(argument.dim, sizes)
            if type(args[at]) is not type(value) or args[at] != value:
                raise ValueError(f"input {argument.name!r} must be {value!r}, as when it was traced, not {args[at]!r}")
        if not is_usual:
            self._are_usual_weights = torch_private.same_kind_as(args[self._first_weight :])
        return sizes


def _places(at: int, argument: Argument) -> Iterator[tuple[Dim, _Reader]]:
    """The argument's symbolic sizes, and how to read each."""

    def axis_reader(axis: int) -> _Reader:
        return lambda args: args[at].shape[axis]

    if argument.dim is not None:
        yield argument.dim, operator.itemgetter(at)
    elif argument.type is not None and not argument.type.ranked:
        yield argument.type.numel, lambda args: args[at].numel()
    elif argument.type is not None and not argument.type.is_static:
        yield from ((dim, axis_reader(axis)) for axis, dim in enumerate(argument.type.shape))


class _Expectation:
    """An input's type after refinement, so that a call that cannot work is refused in terms of that input."""

    def __init__(self, at: int, name: str, declared: TensorType, sizes: Sizes) -> None:
        self.at, self._name, self._declared, self._refined = at, name, declared, declared.simplified(sizes)
        self._dtype, self._rank = TORCH_DTYPES[declared.dtype], declared.rank if declared.ranked else None
        self._shapes = [dims.evaluator(shape) for shape in dict.fromkeys([declared.shape, self._refined.shape])]

    def check_kind(self, given: Any) -> None:
        if given.dtype is not self._dtype or self._rank not in (None, given.ndim):
            raise self._mismatch(given, {})

    def check_sizes(self, given: torch.Tensor, sizes: Bindings) -> None:
        actual = given.shape if self._rank is not None else (given.numel(),)
        for shape in self._shapes:
            if actual != shape(sizes):
                raise self._mismatch(given, sizes)

    def _mismatch(self, given: torch.Tensor, sizes: Bindings) -> ShapeError:
        actual = f"{CORE_DTYPES.get(given.dtype, given.dtype)}[{','.join(map(str, given.shape))}]"
        names = sorted(name for name in dims.symbols(*self._refined.shape) & sizes.keys() if name.isidentifier())
        where = f" with {', '.join(f'{name}={sizes[name]}' for name in names)}" if names else ""
        declared = f" (refined from {self._declared})" if self._declared != self._refined else ""
        return ShapeError(f"input {self._name!r} must be {self._refined}{where}{declared}, but is {actual}")
