"""Compares a program with its model over a sequence of calls. Export silently bakes in whatever Python decided."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.capture.examples import Example, Functions, varying_sizes
from fxlower.frontend.torch_private import pytree
from fxlower.programs.program import Program
from fxlower.runtime.convention import paths_of

_ROUNDINGS = 16
"""How many roundings a 16-bit result may be off by."""


def require_eagers_answers(
    program: Program, functions: Functions, examples: Sequence[Example], tolerance: float | None
) -> None:
    """Compares a program with its model. Without a tolerance, only the results' types are compared.

    Both go through the examples in order, and then through calls in which sizes that vary are 1.
    """
    for number, example in enumerate(examples, 1):
        cause = "Does the model keep state in Python, or branch on a size?"
        _compare(program, _eagers(functions, example), example, f"call {number}", cause, tolerance)
    for example in _with_sizes_of_one(examples):
        try:
            wanted = _eagers(functions, example)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return  # The model does not take this size, and may have left its state half written.
        shapes = [list(x.shape) for x in pytree.tree_leaves(example[1:]) if isinstance(x, torch.Tensor)]
        cause = "Does the model branch on a size of 1?"
        _compare(program, wanted, example, f"a call on the shapes {shapes}", cause, tolerance)


def _with_sizes_of_one(examples: Sequence[Example]) -> Iterator[Example]:
    for name, last in {each.function: each for each in examples}.items():
        leaves, structure = pytree.tree_flatten(last[1:])
        for group in varying_sizes([each for each in examples if each.function == name]):
            narrowed = list(leaves)
            for at, axis in group:
                narrowed[at] = 1 if axis is None else narrowed[at].narrow(axis, 0, min(narrowed[at].shape[axis], 1))
            if any(axis is not None for _, axis in group):  # Export takes nothing for granted of an integer.
                yield Example(name, *structure.unflatten(narrowed))


def _called(function: Any, example: Example) -> Any:
    """Calls a function on copies of the arguments, since it may write them, with the other side's random numbers."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, example[1:])
    with torch.no_grad(), torch.random.fork_rng([]):
        return pytree.tree_map_only(torch.Tensor, torch.clone, torch_private.as_plain_tree(function(*args, **kwargs)))


def _eagers(functions: Functions, example: Example) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return _called(functions[example.function], example)


def _compare(program: Program, wanted: Any, example: Example, call: str, cause: str, tolerance: float | None) -> None:
    where = f"the program differs from the model in {call}, of {example.function!r}"
    try:
        got = _called(program[example.function].run, example)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise ValueError(f"{where}: it raises {error}. {cause}") from error
    if (structure := torch_private.structure_of(got)) != torch_private.structure_of(wanted):
        raise ValueError(f"{where}: the result has another structure. {cause}")
    for path in paths_of(structure):
        ours, theirs = (functools.reduce(operator.getitem, path, each) for each in (got, wanted))
        if problem := _difference(ours, theirs, tolerance):
            raise ValueError(f"{where}: result{''.join(f'[{key!r}]' for key in path)} {problem}. {cause}")


def _difference(got: Any, wanted: Any, tolerance: float | None) -> str | None:
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        is_same = got == wanted or (isinstance(got, float) and math.isclose(got, wanted, rel_tol=tolerance or 0))
        return None if is_same or tolerance is None else f"is {got!r}, and not {wanted!r}"
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, and not {wanted.dtype}{list(wanted.shape)}"
    if tolerance is None:
        return None
    if not (got.is_floating_point() or got.is_complex()):
        return None if got.equal(wanted) else f"differs in {int((got != wanted).sum())} of {got.numel()} elements"
    tolerance, finite = max(tolerance, _ROUNDINGS * torch.finfo(got.dtype).eps), wanted.isfinite()
    if not torch.allclose(got[~finite], wanted[~finite], equal_nan=True):
        return "is finite in other places"
    wide = torch.promote_types(got.dtype, torch.float64)
    error, size = (got[finite].to(wide) - wanted[finite].to(wide)).norm(), wanted[finite].to(wide).norm()
    return None if error <= tolerance * size else f"is {float(error / size):.1%} off"
