"""`freeze=True`: a compiled function for each set of weights, with copies of them that all graphs share.

One graph serves every instance of a model's class, so the functions are found by the parameters of each call.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlower.adapter.watch import MOST_ELEMENTS_COMPARED, Seen, Stamp, Watch, refreshes_so_far
from fxlower.frontend import torch_private
from fxlower.runtime.artifact import Derivation
from fxlower.runtime.bulk import picker
from fxlower.runtime.dtypes import Array
from fxlower.runtime.function import Function

_Key = tuple[int, ...]


@dataclass(eq=False)
class _Copies:
    arrays: list[Array]
    sources: list[Seen]


_copies: weakref.WeakValueDictionary[tuple[str, tuple[Stamp, ...]], _Copies] = weakref.WeakValueDictionary()
"""The frozen copies that graphs share. Each lives as long as some function that reads it."""


class Frozen(dict[int, torch.Tensor]):
    """The weights that one function is compiled for, by their positions among its arguments."""

    def __init__(self, weights: Mapping[int, torch.Tensor] = {}) -> None:
        super().__init__(weights)
        self.copies: list[_Copies] = []
        self.seen: dict[int, Seen] = {}
        """Those that have been copied from. The others are read in place, and need no watching."""

    def derived(
        self, derivation: Derivation, positions: Sequence[int], compute: Callable[[], list[Array]]
    ) -> list[Array]:
        """`positions` are those of the derivation's inputs."""
        for at in positions:
            if at not in self.seen:
                self.seen[at] = Seen(self[at])
        sources = [self.seen[at] for at in positions]
        key = derivation.recipe, tuple(each.stamp for each in sources)
        copies = _copies.get(key)
        if copies is None or not all(each.is_counted_unwritten for each in copies.sources):
            copies = _copies[key] = _Copies(compute(), sources)
        self.copies.append(copies)
        return copies.arrays


class _Entry:
    def __init__(self, function: Function, frozen: Frozen, refreshes: int, release: Callable[..., None]) -> None:
        self.function, self._copies, self._seen = function, frozen.copies, frozen.seen
        self._pick = picker(list(self._seen))
        self._watch = Watch([frozen[at] for at in self._seen], list(self._seen.values()), refreshes)
        # A weak reference to a tensor would break `swap_tensors`.
        watched = (at for at, x in frozen.items() if at in self._seen or _is_parameter(x))
        self._storages = [weakref.ref(frozen[at].untyped_storage(), functools.partial(release, at)) for at in watched]
        self.identity = _identity([x for x in frozen.values() if _is_parameter(x)])

    def is_fresh(self, args: Sequence[Any]) -> bool:
        return not self._seen or self._watch.still_holds(self._pick(args))

    def changed(self, args: Sequence[Any]) -> list[int]:
        """The slow way. If none has changed, the quick one holds again."""
        refreshes = refreshes_so_far()
        changed = [at for at, seen in self._seen.items() if not seen.is_still(Seen(args[at]))]
        if not changed:
            self._watch = Watch(self._pick(args), list(self._seen.values()), refreshes)
        return changed

    def copies_without(self, changed: Sequence[int]) -> list[_Copies]:
        stale = {self._seen[at].stamp for at in changed}
        return [each for each in self._copies if stale.isdisjoint(source.stamp for source in each.sources)]


def _is_parameter(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter)


def _identity(parameters: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """What tells a weight from others. It stays the same when a storage is resized, and so moves."""
    return [(id(x.untyped_storage()), int(x.storage_offset())) for x in parameters]


class FrozenFunctions:
    def __init__(self, positions: Sequence[int], compile: Callable[[Frozen], Function]) -> None:
        """`positions` are the weights' among the arguments. `compile` must keep nothing of them but what it derives."""
        self._positions, self._compile = positions, compile
        self._parameters: Callable[[Sequence[Any]], list[Any]] | None = None
        self._state: set[int] = set()
        """Buffers that have been seen to change. They are not frozen again, or each call might compile."""
        self._entries: dict[_Key, _Entry] = {}
        self._replaced: dict[_Key, int] = {}
        """For the last entry that lost a weight, which one. If its parameters come again, that was a buffer."""
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if self._parameters is None:
            self._parameters = picker([at for at in self._positions if _is_parameter(args[at])])
        parameters = self._parameters(args)
        key = tuple(map(torch_private.address_of, parameters))
        entry = self._entries.get(key)
        if entry is None or not entry.is_fresh(args):
            del entry  # The stale copies go before new ones are made.
            entry = self._freeze(key, parameters, args)
        return entry.function(args)

    def _freeze(self, key: _Key, parameters: Sequence[torch.Tensor], args: Sequence[Any]) -> _Entry:
        this = weakref.ref(self)

        def release(at: int, _: object) -> None:
            """Another tensor may get the address of one that is gone."""
            if (functions := this()) is not None and functions._entries.pop(key, None) is not None:
                functions._replaced = {key: at}

        with self._lock:
            still_good = []
            if (replaced := self._replaced.pop(key, None)) is not None:
                self._state.add(replaced)
            if old := self._entries.get(key):
                if not (changed := old.changed(args)):
                    return old
                self._state.update(changed)
                still_good = old.copies_without(changed)
            del old
            identity = _identity(parameters)
            self._entries = {k: e for k, e in self._entries.copy().items() if k != key and e.identity != identity}
            frozen = Frozen(
                {at: args[at] for at in self._positions if self._may_freeze(at, args[at], bool(parameters))}
            )
            refreshes = refreshes_so_far()
            entry = self._entries[key] = _Entry(self._compile(frozen), frozen, refreshes, release)
            del still_good
            return entry

    def _may_freeze(self, at: int, x: torch.Tensor, has_parameters: bool) -> bool:
        """A buffer needs a parameter to be released with, and a way to see that a few of its elements have changed."""
        is_watchable = not x.is_inference() or x.numel() <= MOST_ELEMENTS_COMPARED
        return _is_parameter(x) or (has_parameters and is_watchable and at not in self._state)
