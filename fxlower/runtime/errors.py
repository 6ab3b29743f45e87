"""The errors that a compiled graph can raise."""

from typing import NamedTuple


class ShapeError(RuntimeError):
    """Types or sizes that cannot fit together. A RuntimeError, as in eager."""


ERRORS = {
    each.__name__: each for each in (ShapeError, RuntimeError, IndexError, ValueError, ZeroDivisionError, OverflowError)
}


class Failure(NamedTuple):
    """An error as plain data."""

    error: str
    message: str

    @staticmethod
    def of(error: type[Exception], message: str) -> "Failure":
        assert ERRORS[error.__name__] is error
        return Failure(error.__name__, message)

    def exception(self, details: str = "") -> Exception:
        return ERRORS[self.error](self.message + details)
