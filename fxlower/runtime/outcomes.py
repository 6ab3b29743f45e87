"""In a batch, each request ends as its result or as its error, and the error of one does not stop the others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def outcomes_of(function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> list[T | Exception]:
    """What each call returns or raises. Each call is a sequence of arguments."""

    def outcome(args: Sequence[Any]) -> T | Exception:
        try:
            return function(*args)
        except Exception as error:
            return error

    return list(map(outcome, calls))


def with_the_rest(proceed: Callable[[list[T]], Iterable[U]], outcomes: Sequence[T | Exception]) -> list[U | Exception]:
    """Errors keep their places. The other outcomes go through `proceed`, all at once."""
    going = [each for each in outcomes if not isinstance(each, Exception)]
    results = iter(proceed(going) if going else ())
    return [each if isinstance(each, Exception) else next(results) for each in outcomes]
