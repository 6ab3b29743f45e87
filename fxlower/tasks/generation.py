"""Text from a prompt or a conversation."""

import dataclasses
import queue
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import fxlower
from fxlower.tasks.description import Description
from fxlower.tasks.engine import Deliver, Engine, Piece, Request
from fxlower.tasks.sampling import Sampling
from fxlower.tasks.text import ChatTemplate, Message, checked_text, tokenizer_of

Prompt = str | Sequence[int] | Sequence[Message]


class Answer(Iterator[Piece]):
    """An answer's pieces, as they are made. Generating stops if it is closed or dropped before its end."""

    def __init__(self, submit: Callable[[Deliver], Request]) -> None:
        self._pieces: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        self.request = submit(self._pieces.put)
        weakref.finalize(self, setattr, self.request, "is_cancelled", True)

    def __next__(self) -> Piece:
        if self.request.is_cancelled:
            raise StopIteration
        if isinstance(piece := self._pieces.get(), Exception):
            self.close()
            raise piece
        if piece.finish_reason:
            self.close()
        return piece

    def close(self) -> None:
        self.request.is_cancelled = True

    def text(self) -> str:
        """Waits for the rest, and gives it as one string."""
        return "".join(each.text for each in self)


class Generator:
    """A decoder, or an encoder-decoder such as T5. Any number of threads may use it, and their requests are batched."""

    def __init__(
        self, program: "fxlower.Program", description: Description, context: int | None, parallel: int
    ) -> None:
        self.description, self.tokenizer = description, tokenizer_of(description)
        self.engine = Engine(program, description, self.tokenizer, context, parallel)
        self._template = ChatTemplate(description, self.tokenizer)

    def generate(self, prompt: Prompt, **settings: Any) -> Answer:
        """Continues a text or a list of tokens, or answers a list of messages. The settings are those of `Sampling`."""
        return Answer(lambda deliver: self.submit(self.encode(prompt), self.sampling(**settings), deliver))

    def warm_up(self) -> None:
        """Compiles the code for batches, which the first two simultaneous requests would otherwise wait for."""
        self.engine.warm_up()

    def sampling(self, **settings: Any) -> Sampling:
        """The settings of sampling, with the model's own defaults for what is not given."""
        return Sampling(**(self.description.sampling | settings))

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer.encode_batch_fast([checked_text(prompt)])[0].ids)
        if all(isinstance(each, int | np.integer) for each in prompt):
            return list(map(int, prompt))
        return self._template.encode(prompt)

    def submit(self, tokens: list[int], sampling: Sampling, deliver: Deliver) -> Request:
        """Starts a request, for a caller that must not block. Set the request's `is_cancelled` to stop it."""
        request, start = Request(tokens, sampling, deliver), self.description.start_token
        if start is not None:
            self.engine.require_fit(tokens)
            if len(tokens) < 2:
                raise ValueError("an encoder-decoder needs a prompt of at least two tokens")
            request = dataclasses.replace(request, prompt=[start], source=np.array(tokens))
        self.engine.submit(request)
        return request
