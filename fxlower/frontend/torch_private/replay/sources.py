"""Dynamo's sources, which say how a frame reaches a value, moved from one block to another."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import NNModuleSource
from torch._guards import Guard, Source

MISSING = object()


def _parts(source: Source) -> dict[str, Source]:
    return {name: part for name, part in vars(source).items() if isinstance(part, Source)}


def bare(source: Source) -> Source:
    """Without the marks that say that its value is a module."""
    return bare(source.base) if isinstance(source, NNModuleSource) else source


def root_finder(roots: Collection[Source]) -> Callable[[Source], Source | None]:
    """The function gives the nearest of the roots through which a source goes."""

    @functools.cache
    def root_of(source: Source) -> Source | None:
        return source if source in roots else next(filter(None, map(root_of, _parts(source).values())), None)

    return root_of


class Relocation:
    def __init__(self, moves: Mapping[Source, Source]) -> None:
        self._moved = dict(moves)

    def __call__(self, source: Source) -> Source:
        if (moved := self._moved.get(source)) is None:
            parts = {name: self(part) for name, part in _parts(source).items()}
            moved = self._moved[source] = dataclasses.replace(source, **parts) if parts else source
        return moved

    def of_guard(self, guard: Guard) -> Guard:
        """A guard takes the value that it expects from its source, once tracing has ended."""
        create = guard.create_fn
        if isinstance(create, functools.partial) and "source_b" in create.keywords:
            create = functools.partial(create, source_b=self(create.keywords["source_b"]))
        return Guard(self(guard.originating_source), create, stack=guard.stack, user_stack=guard.user_stack)


class Values:
    """What sources hold. Tracing changes no real object."""

    def __init__(self, frame: Any) -> None:
        self._scope, self._known = {"G": frame.f_globals, "L": frame.f_locals, **_get_closure_vars()}, dict[Any, Any]()

    def __getitem__(self, source: Source) -> Any:
        try:
            return source.get_value(self._scope, {}, self._known)
        except (AttributeError, LookupError, NameError, TypeError):
            return MISSING
