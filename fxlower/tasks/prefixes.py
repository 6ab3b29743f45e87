"""Keeps sessions after their requests, so that a prompt's beginning need not be read again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import fxlower

FEWEST_COPIED_TOKENS = 16
_COPIES_FOR_ONE_READ = 16
"""Reading a token takes longer than copying this many."""


@dataclass(eq=False)
class Memory:
    """A session, and the tokens that it has read."""

    session: "fxlower.Program"
    tokens: list[int] = field(default_factory=list)

    def copy(self) -> "Memory":
        return Memory(self.session.copy(), list(self.tokens))

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's first tokens it has read. The last is always read anew, for its logits."""
        pairs = zip(self.tokens, prompt[:-1], strict=False)
        return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(self.tokens), len(prompt) - 1))


class Prefixes:
    """A KV cache goes back to any position. Recurrent state serves only a prompt that continues all it has read."""

    def __init__(self, new_session: Callable[[], "fxlower.Program"], limit: int, *, is_recurrent: bool) -> None:
        self._new_session, self._limit, self._is_recurrent = new_session, limit, is_recurrent
        self._idle: list[Memory] = []

    def keep(self, memory: Memory) -> None:
        """Keeps a session for later prompts. Beyond the limit, the one that was used longest ago is dropped."""
        if memory.tokens:
            self._idle = [*(each for each in self._idle if each.tokens != memory.tokens), memory][-self._limit :]

    def most_shared(self, prompt: Sequence[int], busy: Iterable[Memory]) -> int:
        """The longest beginning that the prompt has in common with another."""
        return max((each.shared_with(prompt) for each in (*self._idle, *busy)), default=0)

    def take(self, prompt: Sequence[int], busy: Iterable[Memory]) -> Memory:
        """A session that has read as much of the prompt as possible, and nothing else that counts."""
        usable = {each: self._usable(each, prompt) for each in (*self._idle, *busy)}
        best = max(usable, key=lambda each: (usable[each], -len(each.tokens)), default=None)
        if best is None or not (count := usable[best]):
            return Memory(self._new_session())
        if best in self._idle:
            self._idle.remove(best)
            if not self._is_recurrent and len(best.tokens) - count < FEWEST_COPIED_TOKENS:
                return Memory(best.session, best.tokens[:count])
            self._idle.append(best)
        is_worth = count >= max(FEWEST_COPIED_TOKENS, len(best.tokens) / _COPIES_FOR_ONE_READ)
        return Memory(best.session.copy(), best.tokens[:count]) if is_worth else Memory(self._new_session())

    def _usable(self, memory: Memory, prompt: Sequence[int]) -> int:
        count = memory.shared_with(prompt)
        return 0 if self._is_recurrent and count < len(memory.tokens) else count
