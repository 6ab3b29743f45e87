"""A loaded artifact, as a function of its caller's own arguments and results."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fxlower.host.interrupts import interrupts_deferred
from fxlower.runtime import formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.artifact import Artifact, Result
from fxlower.runtime.binder import Binder, size_error
from fxlower.runtime.bulk import picker
from fxlower.runtime.preparation import Weights, prepare
from fxlower.runtime.steps import Foreign, LoadedPlan, Surroundings

Function = Callable[[Sequence[Any]], list[Any]]
"""Takes a graph's arguments as one sequence, and gives its results."""


class LoadedFunction:
    def __init__(
        self,
        artifact: Artifact,
        arrays: Arrays,
        foreign: Sequence[Foreign] = (),
        weights: Weights | None = None,
    ) -> None:
        bound = prepare(artifact.preparation, weights or Weights(), arrays.threads()) if artifact.preparation else []
        signature = self._signature = artifact.signature
        surroundings = Surroundings(arrays, foreign, functools.partial(size_error, signature))
        self.plan = LoadedPlan(artifact.plan, surroundings, list(map(arrays.from_numpy, bound)))
        self._arrays, self._bind, self._inputs = arrays, Binder(signature, arrays), picker(signature.inputs)
        self._tensors = picker([each.payload for each in signature.results if each.kind == "tensor"])
        self._others = [(at, _reader(each)) for at, each in enumerate(signature.results) if each.kind != "tensor"]
        self._targets, self._values = (picker([pair[at] for pair in signature.updates]) for at in range(2))
        self._writes_at_once = not self.plan.undos and len(signature.write_backs) + bool(signature.updates) <= 1

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        _, _, inputs, sizes = self.begin(args)
        if self._writes_at_once:
            return self._finish(args, inputs, sizes, self.plan(inputs, sizes))
        with interrupts_deferred():
            return self._finish(args, inputs, sizes, self.plan(inputs, sizes))

    def begin(self, args: Sequence[Any]) -> "Call":
        """Checks the arguments, and runs nothing yet."""
        signature, arrays = self._signature, self._arrays
        sizes, inputs = self._bind(args), self._inputs(args)
        for slot, order in signature.orders:
            inputs[slot] = arrays.permuted(inputs[slot], order)
        for slot, dtype in signature.numbers:
            inputs[slot] = arrays.from_number(inputs[slot], arrays.dtype(dtype))
        for at, length, names in signature.spanned:
            memory, strides = arrays.spanned(args[at])
            sizes |= {length: memory.shape[0]} | {name: strides[axis] for axis, name in names}
            inputs.append(memory)
        return Call(self, args, inputs, sizes)

    def _finish(self, args: Sequence[Any], inputs: list[Any], sizes: dict[str, int], outputs: list[Any]) -> list[Any]:
        arrays = self._arrays
        if self._signature.updates:
            targets, values = self._targets(inputs), self._values(outputs)
            if not all(map(operator.is_, targets, values)):
                for target, value in zip(targets, values, strict=True):
                    if target is not value:
                        arrays.write_back(target, value, shares_memory=False)
            arrays.mark_written(targets)
        for at, output, shares_memory in self._signature.write_backs:
            arrays.write_back(args[at], outputs[output], shares_memory=shares_memory)
        results = self._tensors(outputs)
        for at, read in self._others:
            results.insert(at, read(outputs, sizes))
        return results


class Call(NamedTuple):
    """A call that has been checked, and waits to be run."""

    function: LoadedFunction
    args: Sequence[Any]
    inputs: list[Any]
    sizes: dict[str, int]


def run_together(calls: Sequence[Call]) -> list[list[Any] | Exception]:
    """The results of each call, or its error. Those of one function share its steps."""
    outcomes: dict[int, list[Any] | Exception] = {}
    with interrupts_deferred():
        for function in dict.fromkeys(each.function for each in calls):
            own = {at: each for at, each in enumerate(calls) if each.function is function}
            found = function.plan.together([(each.inputs, each.sizes) for each in own.values()])
            for (at, call), outputs in zip(own.items(), found, strict=True):
                outcomes[at] = outputs if isinstance(outputs, Exception) else function._finish(*call[1:], outputs)
    return [outcomes[at] for at in range(len(calls))]


def _reader(result: Result) -> Callable[[list[Any], dict[str, int]], Any]:
    payload = result.payload
    match result.kind:
        case "number":
            return lambda outputs, sizes: outputs[payload].item()
        case "size":
            evaluate = formulas.evaluator((payload,))
            return lambda outputs, sizes: evaluate(sizes)[0]
        case _:
            return lambda outputs, sizes: payload
