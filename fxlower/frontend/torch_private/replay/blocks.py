"""Decides for each call of a module whether Dynamo traces it, or an earlier call is replayed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import UnspecializedNNModuleVariable
from torch.fx import Graph, Node

from fxlower.frontend.torch_private.replay.pairing import Pairing, Sharing, Unlike
from fxlower.frontend.torch_private.replay.recording import Recording, last_of, nodes_after
from fxlower.frontend.torch_private.replay.replaying import replay
from fxlower.frontend.torch_private.replay.sources import Values
from fxlower.frontend.torch_private.replay.variables import PLAIN_OBJECTS, Call, Variable

_MOST_MISSES = 4
"""When so many blocks of a kind in a row are like no other, the modules inside the rest get their chance."""


@dataclasses.dataclass
class _Kind:
    """Modules of one class, with weights and submodules of the same kinds."""

    confirmed: dict[Recording, Sharing] = dataclasses.field(default_factory=dict)
    unconfirmed: list[Recording] = dataclasses.field(default_factory=list)
    misses: int = 0


@contextlib.contextmanager
def repeating_blocks(disturbs: Callable[[Node], bool]) -> Iterator[None]:
    """`disturbs` says whether a node changes how other nodes are traced, as one that turns gradients off does."""
    trace, mutate = UnspecializedNNModuleVariable.call_function, SideEffects.mutation
    mutations: list[Variable] = []
    blocks: dict[Graph, _Blocks] = {}  # Dynamo may start a frame again, with a new graph.

    def calling(module: Variable, tx: Any, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
        if (graph := tx.output.root_tracer.graph) not in blocks:
            blocks[graph] = _Blocks(tx.output, disturbs, mutations)
        call = Call(module, list(args), dict(kwargs))
        return blocks[graph].call(tx, call, functools.partial(trace, module, tx, args, kwargs))

    def mutating(effects: SideEffects, variable: Variable) -> None:
        mutations.append(variable)
        mutate(effects, variable)

    with (
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", calling),
        mock.patch.object(SideEffects, "mutation", mutating),
    ):
        yield


class _Blocks:
    """Those of one graph."""

    def __init__(self, output: Any, disturbs: Callable[[Node], bool], mutations: list[Variable]) -> None:
        self._output, self._disturbs, self._mutations = output, disturbs, mutations
        self._values, self._kinds = Values(output.root_tx), dict[object, _Kind]()
        self._is_recording = False
        self._last_node: Node | None = None

    def call(self, tx: Any, call: Call, trace: Callable[[], Variable]) -> Variable:
        if not (kind := self._kind_of(call.module)):
            return trace()
        self._forget_if_disturbed()
        for recording, sharing in kind.confirmed.items():
            if pairing := self._pair(tx, recording, call, sharing):
                kind.misses, result = 0, replay(tx, self._values, pairing)
                self._last_node = last_of(self._output.graph)
                return result
        pairing = next(filter(None, (self._pair(tx, each, call, {}) for each in reversed(kind.unconfirmed))), None)
        with mock.patch.object(self, "_is_recording", True):
            recording = Recording(tx, call, trace, self._mutations)
        kind.misses += 1
        if recording.is_repeatable and pairing and pairing.is_confirmed_by(recording):
            kind.unconfirmed.remove(pairing.recording)
            kind.confirmed[recording], kind.misses = pairing.sharing, 0
        elif recording.is_repeatable:
            kind.unconfirmed.append(recording)
        return recording.result

    def _kind_of(self, module: Variable) -> _Kind | None:
        """None for the first of a kind, which may well be the only one and hold the repeated ones."""
        if self._is_recording or self._output.current_tracer is not self._output.root_tracer:
            return None
        if not (type(module) in PLAIN_OBJECTS and module.source and module.value._modules):
            return None
        if (kind := self._kinds.get(structure := _structure(module.value))) is None:
            self._kinds[structure] = _Kind()
        return kind if kind and kind.misses < _MOST_MISSES else None

    def _forget_if_disturbed(self) -> None:
        nodes = nodes_after(self._last_node, self._output.graph)
        if any(map(self._disturbs, nodes)):
            for kind in self._kinds.values():
                kind.confirmed, kind.unconfirmed = {}, []
        self._last_node = nodes[-1] if nodes else self._last_node

    def _pair(self, tx: Any, recording: Recording, call: Call, sharing: Sharing) -> Pairing | None:
        try:
            return Pairing(tx, self._values, recording, call, sharing)
        except Unlike:
            return None


def _structure(module: nn.Module) -> object:
    parts = list(nn.Module.modules(module))
    return *map(type, parts), *(x.size() for part in parts for x in part._parameters.values() if x is not None)
