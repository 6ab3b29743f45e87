"""Vectors for texts, and scores for documents. Texts run together, each at its own length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fxlower
from fxlower.tasks.description import Description
from fxlower.tasks.text import checked_text, tokenizer_of

_TOKENS_AT_ONCE, _TEXTS_AT_ONCE = 1024, 64

Encoded = tuple[Sequence[int], Sequence[int]]
"""A text's tokens, and which text of a pair each belongs to."""


class _Encoder:
    def __init__(self, program: "fxlower.Program", description: Description) -> None:
        self.description, self.tokenizer, self._program = description, tokenizer_of(description), program
        self.tokenizer.enable_truncation(description.longest)

    def warm_up(self) -> None:
        """Compiles the code for batches, which the first call with several texts would otherwise wait for."""
        self._program["encode"].compile_for_batches()

    def _encoded(self, inputs: Sequence[Any]) -> list[Encoded]:
        return [(each.ids, each.type_ids) for each in self.tokenizer.encode_batch_fast(inputs)]

    def run(self, texts: Sequence[Encoded]) -> NDArray[np.float32]:
        """The model's result for each."""
        longest, vocabulary = self.description.longest, self.description.vocabulary
        if not texts or not all(0 < len(ids) <= longest and 0 <= min(ids) <= max(ids) < vocabulary for ids, _ in texts):
            raise ValueError(f"there must be a text, and each must be 1 to {longest} tokens from 0 to {vocabulary - 1}")
        results = []
        for batch in _batches(texts):
            requests = [(self._program, tuple(map(np.array, each))) for each in batch]
            results += self._program.run_together(requests) if len(batch) > 1 else [self._program.run(*requests[0][1])]
        if error := next((each for each in results if isinstance(each, Exception)), None):
            raise error
        return np.stack(results)


def _batches(texts: Sequence[Encoded]) -> Iterator[Sequence[Encoded]]:
    start = tokens = 0
    for at, (ids, _) in enumerate(texts):
        if at > start and (tokens + len(ids) > _TOKENS_AT_ONCE or at - start == _TEXTS_AT_ONCE):
            yield texts[start:at]
            start, tokens = at, 0
        tokens += len(ids)
    yield texts[start:]


def _listed(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("expected a list of texts, not one text")
    return list(map(checked_text, texts))


class Embedder(_Encoder):
    """A sentence-transformers model, with its pooling. As there, a text is cut off after the model's longest."""

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A row for each text."""
        return self.run(self.encode(texts))

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        return self._encoded([self.description.prefix + each for each in _listed(texts)])


class Reranker(_Encoder):
    """A cross-encoder. The longer text of a pair is cut off, if together they exceed the model's longest."""

    def rerank(self, query: str, documents: Sequence[str]) -> NDArray[np.float32]:
        """How relevant each document is, from 0 to 1, in the order given."""
        return self.run(self.encode(query, documents))

    def encode(self, query: str, documents: Sequence[str]) -> list[Encoded]:
        return self._encoded([(checked_text(query), each) for each in _listed(documents)])
