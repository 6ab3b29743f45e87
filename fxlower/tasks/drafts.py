"""Guesses the next tokens from the context: what followed the last few tokens before may follow them again."""

from collections.abc import Sequence

LONGEST = 7
_SHORTEST = 2
_MATCHED = 3
"""Tokens that must have occurred together before."""


class Drafter:
    """Guesses the next tokens of one answer.

    Its drafts grow while they are right, since each guessed token costs a little.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed, self._length = _MATCHED, _SHORTEST

    def draft(self, tokens: Sequence[int], most: int) -> list[int]:
        """`tokens` go on from those of the last call."""
        for at in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[at - _MATCHED : at])] = at
        self._indexed = max(self._indexed, len(tokens))
        at = self._followers.get(tuple(tokens[-_MATCHED:]), len(tokens))
        return list(tokens[at : at + max(min(most, self._length), 0)])

    def note(self, drafted: int, right: int) -> None:
        if drafted:
            self._length = LONGEST if right == drafted else max(right + 1, _SHORTEST)
