"""The base of index and element expressions: immutable graphs that are compared by a structural key."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

_LONGEST_KEY = 80

T = TypeVar("T", bound="Term")


class Term:
    """The key is the same in every process, so a kernel's terms also name it in the disk cache."""

    key: str
    parts: tuple[Term, ...]
    variables: frozenset[Term]
    """The loop variables on which it depends."""

    def _identify(self, parts: Sequence[Term] = ()) -> None:
        self.parts = tuple(parts)
        self.variables = frozenset().union(*(part.variables for part in parts))
        text = self.spell([part.key for part in parts])
        self.key = text if len(text) <= _LONGEST_KEY else "#" + hashlib.sha256(text.encode()).hexdigest()[:32]

    def spell(self, parts: Sequence[str]) -> str:
        """Everything that sets this term apart, given the text of its parts."""
        raise NotImplementedError

    def rebuild(self, parts: Sequence[Any]) -> Term:
        """The same operation on other parts, simplified."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


def walk(*roots: Term) -> Iterator[Term]:
    """Each distinct term once, parents first, in an order that depends only on structure."""
    seen: set[str] = set()
    pending = list(reversed(roots))
    while pending:
        term = pending.pop()
        if term.key not in seen:
            seen.add(term.key)
            yield term
            pending.extend(reversed(term.parts))


def find(kind: type[T], roots: Iterable[Term]) -> list[T]:
    return [term for term in walk(*roots) if isinstance(term, kind)]


def terms_in(thing: object) -> Iterator[Term]:
    """The terms in a tuple or in the fields of a dataclass, however nested."""
    if isinstance(thing, Term):
        yield thing
    elif isinstance(thing, tuple):
        for item in thing:
            yield from terms_in(item)
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        for field in dataclasses.fields(thing):
            yield from terms_in(getattr(thing, field.name))


class Rewriter:
    """Rebuilds terms top-down. `rule` returns a term's final replacement, or None to rewrite its parts."""

    def __init__(self, rule: Callable[[Term], Term | None]) -> None:
        self._rule = rule
        self._done: dict[str, Term] = {}

    def __call__(self, term: T) -> T:
        result = self._done.get(term.key)
        if result is None:
            result = self._rule(term)
            if result is None:
                parts = tuple(map(self, term.parts))
                result = term if parts == term.parts else term.rebuild(parts)
            self._done[term.key] = result
        return cast(T, result)

    def within(self, thing: Any) -> Any:
        """Rewrite all that `terms_in` finds."""
        if isinstance(thing, Term):
            return self(thing)
        if isinstance(thing, tuple):
            return tuple(map(self.within, thing))
        if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            return type(thing)(*(self.within(getattr(thing, field.name)) for field in dataclasses.fields(thing)))
        return thing
