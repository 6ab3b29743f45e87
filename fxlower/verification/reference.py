"""Eager's values for an aten graph, and how far rounding alone may move them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxlower.frontend import Lowered, torch_private
from fxlower.frontend.interpret.layout import view_base
from fxlower.ir import Origin

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Relative to the largest element that differs."""
_NOISE_MARGIN = 10


class Call:
    """One call's arguments and random state, kept so that it can be repeated without the caller noticing."""

    def __init__(self, lowered: Lowered, args: Sequence[Any]) -> None:
        self._mutated = {each.argument for each in lowered.interface.write_backs}
        self._args = self._copied(args)
        if not lowered.interface.is_captured:
            # A program takes any strides, but the views in its aten graph do not.
            self._args = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in self._args]
        self._random_state = torch.get_rng_state()

    def _copied(self, args: Sequence[Any]) -> list[Any]:
        return [torch_private.clone_with_strides(arg) if at in self._mutated else arg for at, arg in enumerate(args)]

    @contextlib.contextmanager
    def again(self) -> Iterator[list[Any]]:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch_private.autocast_disabled():
            torch.set_rng_state(self._random_state)
            yield self._copied(self._args)


class Difference(NamedTuple):
    error: float
    largest: float

    def __str__(self) -> str:
        return f"by up to {self.error:.3g}, in values of up to {self.largest:.3g}"


class VerificationError(RuntimeError):
    """A compiled graph gave another answer than eager."""

    def __init__(self, stage: str, origin: Origin, found: Difference, reference: str = "eager") -> None:
        super().__init__(f"{origin} differs from {reference} {found}; the fault is in {stage}")
        self.stage, self.origin, self.error = stage, origin, found.error


def difference(got: Any, want: Any, noisy: Any = None) -> Difference | None:
    """Describes how a result differs, or None if rounding explains it.

    `noisy` is `want` as computed with other roundings.
    """
    if isinstance(want, int | float):
        got, want, noisy = (
            None if x is None else torch.tensor(float(x), dtype=torch.float32) for x in (got, want, noisy)
        )
    if not (isinstance(want, torch.Tensor) and want.is_cpu and want.layout is torch.strided and want.numel()):
        return None
    largest = _magnitude(got, want)
    error, noise = _distance(got, want), 0 if noisy is None else _distance(noisy, want)
    allowed = _TOLERANCES.get(want.dtype.to_real(), 0) * largest + _NOISE_MARGIN * noise
    return Difference(error, largest) if error > allowed else None


def _magnitude(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest element, but for those that are exactly right: a mask's -1e9 must not hide a fault beside it."""
    sizes = want.to(torch.complex128 if want.is_complex() else torch.float64).abs().nan_to_num(0, 0, 0)
    return (sizes * (got != want) if got.shape == want.shape else sizes).max().item()


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return torch.inf
    unequal = (a != b) & ~(a.isnan() & b.isnan())
    if not unequal.any():
        return 0
    if not (a.is_floating_point() or a.is_complex()):
        return max((a.double() - b.double()).abs().max().item(), 1)
    return (a[unequal] - b[unequal]).abs().nan_to_num(torch.inf, torch.inf).max().item()


class Eager(torch.fx.Interpreter):
    """Runs the aten graph in PyTorch and keeps every value. If `noisy`, each float result is rounded differently."""

    def __init__(self, lowered: Lowered, call: Call, *, noisy: bool = False) -> None:
        super().__init__(lowered.module, garbage_collect_values=False)
        self.extra_traceback = False
        self._generator = torch.Generator().manual_seed(0) if noisy else None
        self._placeholders = set(self.graph.find_nodes(op="placeholder"))
        with call.again() as args:
            self.run(*args, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        if torch_private.is_mutating(n.target) and n.args[0] in self._placeholders:
            # Write to a copy, so that the input's value, and its views', stay as the graph read them.
            (destination, *args), kwargs = self.fetch_args_kwargs_from_env(n)
            return self.call_function(n.target, (torch_private.clone_with_strides(destination), *args), kwargs)
        result = super().run_node(n)
        return result if self._generator is None or view_base(n) else self._perturbed(result)

    def _perturbed(self, x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.is_cpu and x.layout is torch.strided and x.is_floating_point()):
            return x
        if 0 in x.stride() or x.dtype not in _TOLERANCES:
            return x
        ulps = torch.randint(-1, 2, x.shape, generator=self._generator).to(x.dtype)
        # Whole numbers are exact, and programs rely on that: masks, counts, positions.
        moved = torch.where(x == x.round(), x, x + x * ulps * torch.finfo(x.dtype).eps)
        return torch_private.clone_with_strides(x).copy_(moved)
