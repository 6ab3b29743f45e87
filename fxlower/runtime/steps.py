"""Performs a plan's steps. Each takes its operands and the values of the symbols, to which it may add."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fxlower.host import openmp
from fxlower.runtime import artifact, formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.bulk import picker
from fxlower.runtime.formulas import SymbolValues
from fxlower.runtime.outcomes import outcomes_of, with_the_rest

Perform = Callable[[list[Any], SymbolValues], Sequence[Any]]
Foreign = Callable[[Sequence[Any], Sequence[int]], Sequence[Any]]
"""Takes operands and integers."""


class Surroundings(NamedTuple):
    arrays: Arrays
    foreign: Sequence[Foreign]
    explain: Callable[[artifact.SizeCondition, SymbolValues], Exception | None] = lambda condition, sizes: None
    """The error for a condition that does not hold, in terms of the caller's inputs."""


class LoadedPlan:
    """Called with the graph's inputs, and with the values of their symbols. It keeps no state."""

    def __init__(self, plan: artifact.Plan, surroundings: Surroundings, bound: Sequence[Any] = ()) -> None:
        assert len(bound) == plan.bound
        self._blank, self._outputs = [*bound, *[None] * (plan.slots - plan.inputs)], picker(plan.outputs)
        self._recorder = surroundings.arrays.recorder

        def loaded(step: artifact.Step) -> tuple[artifact.Step, Callable[[Sequence[Any]], list[Any]], Perform]:
            if not isinstance(step, artifact.RunCode):
                return step, picker(step.reads), _load(step, surroundings)
            count = len(step.reads) - step.bound
            operands = [bound[slot - plan.inputs] for slot in step.reads[count:]]
            return step, picker(step.reads[:count]), _Run(step, surroundings, operands)

        self.steps = list(map(loaded, plan.steps))
        self.undos = [step.writes[0] for step in reversed(plan.steps) if isinstance(step, artifact.OnFailure)]

    def __call__(self, inputs: Sequence[Any], sizes: SymbolValues) -> list[Any]:
        slots, record = [*inputs, *self._blank], self._recorder()
        try:
            for step, read, perform in self.steps:
                if record:
                    with record(step.name):
                        results = perform(read(slots), sizes)
                else:
                    results = perform(read(slots), sizes)
                _keep(step, results, slots, sizes)
        except BaseException:
            self._undo(slots)
            raise
        return self._outputs(slots)

    def together(self, calls: Sequence[tuple[Sequence[Any], SymbolValues]]) -> list[list[Any] | Exception]:
        """Takes the calls through each step together. One that fails is undone, and gives its error."""
        going = {at: ([*inputs, *self._blank], sizes) for at, (inputs, sizes) in enumerate(calls)}
        errors: dict[int, Exception] = {}
        try:
            for step, read, perform in self.steps:
                given = [(read(slots), sizes) for slots, sizes in going.values()]
                outcomes = perform.together(given) if isinstance(perform, _Run) else outcomes_of(perform, given)
                for at, outcome in zip(list(going), outcomes, strict=True):
                    if isinstance(outcome, Exception):
                        errors[at] = outcome
                        self._undo(going.pop(at)[0])
                    else:
                        _keep(step, outcome, *going[at])
        except BaseException:
            for slots, _ in going.values():
                self._undo(slots)
            raise
        return [errors.get(at) or self._outputs(going[at][0]) for at in range(len(calls))]

    def _undo(self, slots: list[Any]) -> None:
        for undo in filter(None, (slots[at] for at in self.undos)):
            undo()


def _keep(step: artifact.Step, results: Sequence[Any], slots: list[Any], sizes: SymbolValues) -> None:
    for name, at, axis in step.binds:
        sizes[name] = results[at].shape[axis]
    for slot, result in zip(step.writes, results, strict=True):
        slots[slot] = result
    for slot in step.spent:
        slots[slot] = None


@singledispatch
def _load(step: artifact.Step, surroundings: Surroundings) -> Perform:
    raise NotImplementedError(type(step).__name__)


@_load.register
def _(step: artifact.CheckSizes, surroundings: Surroundings) -> Perform:
    lefts, relations, rights, _ = zip(*step.conditions, strict=True)
    tests, evaluate = [formulas.RELATIONS[each] for each in relations], formulas.evaluator_of_each([lefts, rights])

    def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        try:
            if all(map(operator.call, tests, *evaluate(sizes))):
                return ()
        except ZeroDivisionError:
            pass  # An earlier check forbids that divisor; going one by one reaches it first.
        for condition, holds in zip(step.conditions, tests, strict=True):
            left, right = formulas.evaluator((condition.left, condition.right))(sizes)
            if not holds(left, right):
                plain = condition.failure.exception(f", but got {left} and {right}")
                raise surroundings.explain(condition, sizes) or plain
        return ()

    return perform


class _Run:
    """Hands an executor the addresses of its inputs, and of fresh tensors for its outputs."""

    def __init__(self, step: artifact.RunCode, surroundings: Surroundings, bound: Sequence[Any]) -> None:
        arrays = self._arrays = surroundings.arrays
        self._step, self._executable = step, step.code.load()
        self._batching = self._executable if isinstance(self._executable, artifact.Batching) else None
        self._promises = [(each, formulas.evaluator(each.shape)) for each in step.promises]
        self._bound = list(map(arrays.dense, bound))
        self._bound_addresses = list(map(arrays.address, self._bound))
        self._passing = [at for at in range(len(step.reads) - step.bound) if at not in step.steady]
        self._pick_passing, self._steady = picker(self._passing), picker(sorted(step.steady))
        self._updated = picker(step.updated)
        self._known_addresses: list[int] = []
        self._shapes = formulas.evaluator_of_each(each.shape for each in step.allocations)
        self._strides = formulas.evaluator_of_each(each.strides for each in step.allocations)
        self._dtypes = [arrays.dtype(each.dtype) for each in step.allocations]

    def __call__(self, inputs: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        (request, outputs), threads = self._prepare(inputs, sizes), self._arrays.threads()
        if threads > 1 and self._step.has_own_threads:
            openmp.rest()
        self._executable(*request, threads)
        return outputs

    def together(self, calls: Sequence[tuple[list[Any], SymbolValues]]) -> list[Sequence[Any] | Exception]:
        if (executable := self._batching) is None:
            return outcomes_of(self, calls)

        def run(prepared: list[tuple[artifact.Request, Sequence[Any]]]) -> list[Sequence[Any] | Exception]:
            failures = executable.together([request for request, _ in prepared], self._arrays.threads())
            return [failure or outputs for failure, (_, outputs) in zip(failures, prepared, strict=True)]

        return with_the_rest(run, outcomes_of(self._prepare, calls))

    def _prepare(self, inputs: list[Any], sizes: SymbolValues) -> tuple[artifact.Request, Sequence[Any]]:
        """Makes a request, and also gives its outputs.

        `inputs` comes to hold the dense copies, which keeps them alive.
        """
        arrays = self._arrays
        for promise, shape in self._promises:
            self._hold_to(promise, shape(sizes), inputs[promise.operand])
        if not arrays.are_dense(self._pick_passing(inputs)):
            for at in self._passing:
                inputs[at] = arrays.dense(inputs[at])
        outputs = list(map(arrays.empty, self._shapes(sizes), self._strides(sizes), self._dtypes))
        outputs += self._updated(inputs)
        written = list(map(arrays.address_for_writing, outputs))  # First, since it moves a copy-on-write storage.
        addresses = list(map(arrays.address, inputs))
        if (steady := self._steady(addresses)) != self._known_addresses:  # Resizing a storage moves it.
            for tensor in self._steady(inputs):
                arrays.require_memory(tensor)
            self._known_addresses = steady
        return artifact.Request(sizes, addresses + self._bound_addresses, written[: len(self._dtypes)]), outputs

    def _hold_to(self, promise: artifact.Promise, shape: tuple[int, ...], x: Any) -> None:
        """An executor reads raw memory, so a custom op's fake implementation is not taken at its word."""
        if x.shape != shape or x.dtype != self._arrays.dtype(promise.dtype) or not x.is_cpu:
            raise RuntimeError(
                f"{promise.origin} returned {x.dtype}{list(x.shape)} on {x.device}, "
                f"but declares {promise.dtype}{list(shape)} on the CPU"
            )


@_load.register
def _(step: artifact.CallForeign, surroundings: Surroundings) -> Perform:
    function, integers = surroundings.foreign[step.function], formulas.evaluator(step.integers)

    def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        for at in step.tensors:
            surroundings.arrays.require_memory(operands[at])
        return function(operands, integers(sizes))

    return perform


@_load.register
def _(step: artifact.ReadItem, surroundings: Surroundings) -> Perform:
    def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        sizes[step.symbol] = int(surroundings.arrays.require_memory(operands[0]))
        return ()

    return perform


@_load.register
def _(step: artifact.FindNonzero, surroundings: Surroundings) -> Perform:
    arrays = surroundings.arrays
    return lambda operands, sizes: [arrays.from_numpy(_coordinates(arrays.to_numpy(operands[0])))]


def _coordinates(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`np.argwhere`, which is several times slower on more than one axis."""
    places = np.flatnonzero(mask)
    found = np.empty((len(places), mask.ndim), np.int64)
    for axis in range(mask.ndim - 1, 0, -1):
        outer = places // mask.shape[axis]
        found[:, axis], places = places - outer * mask.shape[axis], outer
    found[:, :1] = places[:, None]
    return found


@_load.register
def _(step: artifact.Branch, surroundings: Surroundings) -> Perform:
    branches = LoadedPlan(step.otherwise, surroundings), LoadedPlan(step.then, surroundings)
    return lambda operands, sizes: branches[bool(operands[0])](operands[1:], dict(sizes))


@_load.register
def _(step: artifact.Repeat, surroundings: Surroundings) -> Perform:
    advance, proceeds = LoadedPlan(step.body, surroundings), step.condition and LoadedPlan(step.condition, surroundings)
    count = None if step.count is None else formulas.evaluator((step.count,))

    def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        carried, others = operands[: len(step.writes)], operands[len(step.writes) :]
        for _ in range(*count(sizes)) if count else itertools.count():
            if proceeds and not proceeds(carried + others, dict(sizes))[0]:
                break
            carried = advance(carried + others, dict(sizes))
        return carried

    return perform


@_load.register
def _(step: artifact.OnFailure, surroundings: Surroundings) -> Perform:
    undo = LoadedPlan(step.undo, surroundings)
    return lambda operands, sizes: [partial(undo, operands, sizes)]
