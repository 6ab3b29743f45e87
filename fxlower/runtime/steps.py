"""The steps of a plan. Each reads and writes numbered slots that hold torch tensors, and may bind size symbols."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from fxlower import ops
from fxlower.executors import Dump
from fxlower.frontend import torch_private
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.host import openmp
from fxlower.ir import CompilerBug, DType, Graph, Node, SizeCheck, Value, dims
from fxlower.runtime import bulk
from fxlower.runtime.schedule import Run
from fxlower.runtime.vetting import require_memory

Slots = list[Any]
SymbolValues = dict[str, int]
Subplan = Callable[[Sequence[Any], SymbolValues], list[Any]]

_RELATIONS = {"==": operator.eq, ">=": operator.ge, "!=": operator.ne}


class Step(Protocol):
    name: str

    def __call__(self, slots: Slots, sizes: SymbolValues) -> None: ...


class CheckSizes:
    name = "fxlower::check_sizes"

    def __init__(self, checks: Sequence[SizeCheck]) -> None:
        self._checks = checks
        self._relations = [_RELATIONS[check.relation] for check in checks]
        self._lefts = dims.evaluator(tuple(check.left for check in checks))
        self._rights = dims.evaluator(tuple(check.right for check in checks))

    def __call__(self, slots: Slots, sizes: SymbolValues) -> None:
        try:
            if all(map(operator.call, self._relations, self._lefts(sizes), self._rights(sizes))):
                return
        except ZeroDivisionError:
            pass  # An earlier check forbids that divisor; going one by one reaches it first.
        for check, holds in zip(self._checks, self._relations, strict=True):
            left, right = dims.evaluate(check.left, sizes), dims.evaluate(check.right, sizes)
            if not holds(left, right):
                raise check.error(f"{check.origin}: {check.message}: needs {check}, but got {left} and {right}")


class RunStep:
    """Hands an executor the addresses of its inputs, and of fresh tensors for its outputs."""

    def __init__(
        self,
        run: Run,
        slot_of: Mapping[Value, int],
        overwrites: Mapping[Value, Value],
        dense: Collection[Value],
        dump: Dump | None,
    ) -> None:
        self.run = run
        self.name = f"fxlower::{run.executor.name}"
        self._executable = run.executor.compile(run.graph, dump)
        self._read = bulk.picker([slot_of[value] for value in run.reads])
        self._writes = [slot_of[value] for value in run.writes]
        self._in_place = [
            (at, run.reads.index(overwrites[value]))
            for at, value in enumerate(run.writes)
            if run.executor.updates_in_place and overwrites.get(value) in run.reads
        ]
        reused = {at for at, _ in self._in_place}
        self._allocate = bulk.allocator([value for at, value in enumerate(run.writes) if at not in reused])
        self._unvouched = [(at, value) for at, value in enumerate(run.reads) if _is_from_torch(value)]
        self._passing = [at for at, value in enumerate(run.reads) if value not in dense]
        self._steady = bulk.picker([at for at, value in enumerate(run.reads) if value in dense])
        self._known_addresses: list[int] = []

    def __call__(self, slots: Slots, sizes: SymbolValues) -> None:
        inputs = self._read(slots)
        for at, value in self._unvouched:
            inputs[at] = _vouched(inputs[at], value, sizes)
        for at in self._passing:
            inputs[at] = require_memory(inputs[at]).contiguous()
        addresses = list(map(torch_private.address_of, inputs))
        if (steady := self._steady(addresses)) != self._known_addresses:  # Resizing a storage moves it.
            for tensor in self._steady(inputs):
                require_memory(tensor)
            self._known_addresses = steady
        outputs = self._allocate(sizes)
        for at, source in self._in_place:
            outputs.insert(at, inputs[source])
            addresses[source] = inputs[source].data_ptr()  # A copy-on-write storage moves now.
        threads = torch.get_num_threads()
        if threads > 1 and self.run.executor.has_own_threads:
            openmp.rest()
        self._executable(sizes, addresses, list(map(torch.Tensor.data_ptr, outputs)), threads)
        for slot, tensor in zip(self._writes, outputs, strict=True):
            slots[slot] = tensor


def _is_from_torch(value: Value) -> bool:
    return value.node is not None and isinstance(value.node.op, ops.TorchCall)


def _vouched(tensor: torch.Tensor, value: Value, sizes: SymbolValues) -> torch.Tensor:
    """An executor reads raw memory, so a custom op's fake implementation is not taken at its word."""
    assert value.node is not None
    shape, origin = dims.evaluator(value.type.shape)(sizes), value.node.origin
    if tensor.shape != shape or tensor.dtype is not TORCH_DTYPES[value.type.dtype] or not tensor.is_cpu:
        raise RuntimeError(
            f"{origin} returned {tensor.dtype}{list(tensor.shape)} on {tensor.device}, "
            f"but declares {value.type.dtype}{list(shape)} on the CPU"
        )
    return (
        tensor if torch_private.is_plain(tensor) else torch.empty(shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    )


class HostStep:
    def __init__(self, node: Node, slot_of: Mapping[Value, int], plan: Callable[[Graph], Subplan]) -> None:
        self.node = node
        self.name = f"fxlower::{node.op.target if isinstance(node.op, ops.TorchCall) else node.op.name}"
        self._perform = _performer(node, plan)
        self._reads = [slot_of[value] for value in node.inputs]
        self._tensors = [at for at, value in enumerate(node.inputs) if value.type.dtype is not DType.OPAQUE]
        self._writes = [slot_of[value] for value in node.outputs]
        self._new_sizes = [
            (dims.show(dim), at, axis)
            for at, result in enumerate(node.op.results if isinstance(node.op, ops.Declared) else ())
            for axis, dim in enumerate(result.shape)
            if isinstance(node.op, ops.Declared) and dims.show(dim) in node.op.binds
        ]

    def __call__(self, slots: Slots, sizes: SymbolValues) -> None:
        operands = [slots[slot] for slot in self._reads]
        for at in self._tensors:
            if torch_private.is_plain(operands[at]):
                require_memory(operands[at])
        results = self._perform(operands, sizes)
        for name, at, axis in self._new_sizes:
            sizes[name] = results[at].shape[axis]
        for slot, result in zip(self._writes, results, strict=True):
            slots[slot] = result


def _performer(node: Node, plan: Callable[[Graph], Subplan]) -> Callable[[list[Any], SymbolValues], Sequence[Any]]:
    match node.op:
        case ops.TorchCall(function=function, integers=integers):
            evaluate = dims.evaluator(integers)

            def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
                # A backward graph may be called under autocast, although it was traced without.
                with torch_private.autocast_disabled():
                    return function(operands, evaluate(sizes))

        case ops.Item(symbol):

            def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
                sizes[symbol] = int(operands[0])
                return ()

        case ops.Nonzero(symbol):

            def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
                coordinates = torch.from_numpy(np.argwhere(np.from_dlpack(operands[0].detach())))
                sizes[symbol] = len(coordinates)
                return (coordinates,)

        case ops.Cond(then=then, otherwise=otherwise):
            branches = plan(otherwise), plan(then)

            def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
                return branches[bool(operands[0])](operands[1:], dict(sizes))

        case ops.While(results=results, condition=condition, body=body):
            proceeds, advance = plan(condition), plan(body)

            def perform(operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
                carried, others = operands[: len(results)], operands[len(results) :]
                while proceeds(carried + others, dict(sizes))[0]:
                    carried = advance(carried + others, dict(sizes))
                return carried

        case _:
            raise CompilerBug(f"the runtime cannot perform {node.op.name}")
    return perform
