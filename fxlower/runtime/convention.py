"""A model's own arguments and result, to and from the flat lists that a graph has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

DEFAULT_FUNCTION = "forward"
"""The name of a program's function, if it was not given one."""

Tree: TypeAlias = "tuple[Tree, ...] | list[Tree] | dict[Any, Tree] | None"
"""A structure of containers, with None for each leaf."""


class Convention(NamedTuple):
    parameters: dict[str, Tree]
    positional: int
    """How many of the first parameters may be given without their names."""
    returns: Tree

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.parameters, args, strict=False))
        if len(args) > self.positional:
            raise self._misuse(f"it was given {len(args)} positional argument(s)")
        for name in kwargs:
            if name in given or name not in self.parameters:
                raise self._misuse(f"it was given {name!r}{' twice' * (name in given)}")
        given.update(kwargs)
        if missing := [name for name in self.parameters if name not in given]:
            raise self._misuse(f"it was not given {missing[0]!r}")
        return [leaf for name, tree in self.parameters.items() for leaf in _leaves(tree, given[name], name)]

    def unflatten(self, results: Sequence[Any]) -> Any:
        return _filled(self.returns, iter(results))

    def _misuse(self, problem: str) -> TypeError:
        names = list(self.parameters)
        if self.positional < len(names):
            names.insert(self.positional, "*")
        return TypeError(f"the program takes ({', '.join(names)}), but {problem}")


def _filled(tree: Tree, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(each, leaves) for key, each in tree.items()}
    return next(leaves) if tree is None else type(tree)([_filled(each, leaves) for each in tree])


def paths_of(tree: Tree) -> list[tuple[Any, ...]]:
    """The keys and positions that lead to each leaf."""
    return [()] if tree is None else [(key, *path) for key, each in _items(tree) for path in paths_of(each)]


def _items(tree: tuple[Tree, ...] | list[Tree] | dict[Any, Tree]) -> Iterable[tuple[Any, Tree]]:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def _leaves(tree: Tree, value: Any, path: str) -> Iterator[Any]:
    if tree is None:
        yield value
        return
    if isinstance(tree, dict):
        if not isinstance(value, Mapping) or value.keys() != tree.keys():
            raise TypeError(f"input {path} must be a dict with the keys {list(tree)}")
    elif not isinstance(value, tuple | list) or len(value) != len(tree):
        raise TypeError(f"input {path} must be a {type(tree).__name__} of {len(tree)}")
    for key, each in _items(tree):
        yield from _leaves(each, value[key], f"{path}[{key!r}]")
