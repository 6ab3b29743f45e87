"""Fake tensors built from core types, for tracing decompositions and for typing ops that declare nothing."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import TORCH_DTYPES, Scalar, Unsupported
from fxlower.frontend.rules.complexes import COMPLEX_DTYPES
from fxlower.frontend.rules.declarations import Declarations, Integer
from fxlower.frontend.torch_private import FakeTensorMode, pytree
from fxlower.ir import Dim, DType, Sizes, Value, dims
from fxlower.ops import Complex, Tensor

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def is_symbolic(leaf: object) -> bool:
    """Whether a lowered argument stands for something that is known only at run time."""
    return isinstance(leaf, Tensor | Complex) or (dims.is_dim(leaf) and not isinstance(leaf, int))


def _trace_key(leaf: object) -> object:
    """All that a trace can tell of an argument."""
    typed = leaf.real if isinstance(leaf, Complex) else leaf
    return type(leaf), typed.type if isinstance(typed, Tensor) else repr(leaf)


class Fakes:
    def __init__(self, sizes: Sizes, mode: FakeTensorMode) -> None:
        self.declarations = Declarations(sizes, reads_devices=True)
        self._opaque_examples: dict[Value, Any] = {}
        self._mode = mode
        self._integers: dict[str, torch.SymInt] = {}
        self._traces: dict[object, torch.fx.GraphModule] = {}

    def child(self, sizes: Sizes) -> "Fakes":
        child = Fakes(sizes, self._mode)
        child.declarations, child._integers = self.declarations.child(sizes), dict(self._integers)
        return child

    def share(self, symbol: Dim, number: torch.SymInt) -> None:
        """Trace with Dynamo's own SymInt, so that a decomposition that branches on it installs a guard."""
        self._integers[dims.show(symbol)] = number
        self.declarations.dim_or(number, lambda: symbol)

    def remember(self, x: Tensor, example: Any) -> None:
        """An opaque type says nothing, so such a value keeps its example."""
        if x.dtype is DType.OPAQUE:
            self._opaque_examples.setdefault(x.value, example)

    def example_of(self, opaque: Tensor) -> Any:
        return self._opaque_examples.get(opaque.value)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The fake result of a call."""
        with torch_private.faking(self._mode):
            args, kwargs = pytree.tree_map(self._fake, (args, kwargs))
            try:
                return function(*args, **kwargs)
            except torch_private.CANNOT_TRACE as error:
                raise ValueError(
                    "torch cannot type it for these sizes: give static ones, or keep the metadata"
                ) from error

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[torch.fx.GraphModule, list[Any]]:
        """A call as a functional graph, and the arguments that became its inputs. Repeated layers share one trace."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if is_symbolic(leaf)]

        def with_inputs(*fakes: Any) -> Any:
            supply = iter(fakes)
            args, kwargs = structure.unflatten([next(supply) if is_symbolic(leaf) else leaf for leaf in leaves])
            result = function(*args, **kwargs)
            if result is NotImplemented:
                raise Unsupported("torch's decomposition does not cover these arguments")
            return result

        key = function, repr(structure), tuple(map(_trace_key, leaves))
        if key in self._traces:
            return self._traces[key], inputs
        try:
            with torch_private.faking(self._mode):
                module = torch_private.trace_functional(with_inputs, [self._fake(leaf) for leaf in inputs])
        except torch_private.CANNOT_TRACE as error:
            raise Unsupported("its decomposition depends on data, or on a size that is not known") from error
        if not any(torch_private.has_data_dependent_size(node.meta.get("val")) for node in module.graph.nodes):
            self._traces[key] = module
        return module, inputs

    def _fake(self, leaf: Any) -> Any:
        if not is_symbolic(leaf):
            return leaf
        if isinstance(leaf, Complex):
            return self._fake(leaf.real).to(COMPLEX_DTYPES[leaf.real.dtype])
        if not isinstance(leaf, Tensor):
            return self._integer(leaf)
        if leaf.dtype is DType.OPAQUE:
            example = self.example_of(leaf)
            return torch.empty(example.shape, dtype=example.dtype) if isinstance(example, torch.Tensor) else example
        fake = torch.empty([self._integer(dim) for dim in leaf.shape], dtype=TORCH_DTYPES[leaf.dtype], device="cpu")
        return fake.item() if isinstance(leaf, Scalar) else fake

    def _integer(self, dim: Dim) -> Integer:
        def leaf(item: int | str) -> Integer:
            if isinstance(item, int):
                return item
            if item not in self._integers:
                within = self.declarations.sizes.range(dims.symbol(item))
                self.share(dims.symbol(item), torch_private.unknown_integer(self._mode, *within))
            return self._integers[item]

        return dims.fold(self.declarations.sizes.simplify(dim), leaf, lambda kind, a, b: _FUNCTIONS[kind](a, b))
