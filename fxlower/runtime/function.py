"""A loaded artifact, as a function of its caller's own arguments and results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fxlower.host.interrupts import interrupts_deferred
from fxlower.runtime import formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.artifact import Artifact, Result
from fxlower.runtime.binder import Binder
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
        self.plan = LoadedPlan(artifact.plan, Surroundings(arrays, foreign), list(map(arrays.from_numpy, bound)))
        self._arrays, self._bind, self._inputs = arrays, Binder(signature, arrays), picker(signature.inputs)
        self._tensors = picker([each.payload for each in signature.results if each.kind == "tensor"])
        self._others = [(at, _reader(each)) for at, each in enumerate(signature.results) if each.kind != "tensor"]
        self._targets, self._values = (picker([pair[at] for pair in signature.updates]) for at in range(2))
        self._writes_at_once = not self.plan.undos and len(signature.write_backs) + bool(signature.updates) <= 1

    def __call__(self, args: Sequence[Any]) -> list[Any]:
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
        if self._writes_at_once:
            outputs = self._run(args, inputs, sizes)
        else:
            with interrupts_deferred():
                outputs = self._run(args, inputs, sizes)
        results = self._tensors(outputs)
        for at, read in self._others:
            results.insert(at, read(outputs, sizes))
        return results

    def _run(self, args: Sequence[Any], inputs: list[Any], sizes: dict[str, int]) -> list[Any]:
        arrays, outputs = self._arrays, self.plan(inputs, sizes)
        if self._signature.updates:
            targets, values = self._targets(inputs), self._values(outputs)
            if not all(map(operator.is_, targets, values)):
                for target, value in zip(targets, values, strict=True):
                    if target is not value:
                        arrays.write_back(target, value, shares_memory=False)
            arrays.mark_written(targets)
        for at, output, shares_memory in self._signature.write_backs:
            arrays.write_back(args[at], outputs[output], shares_memory=shares_memory)
        return outputs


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
