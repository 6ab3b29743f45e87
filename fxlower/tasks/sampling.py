"""Chooses the next token from its logits."""

import collections
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import Field

Logits = NDArray[np.float32]

MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256
_BLOCK = 256


@pydantic.dataclasses.dataclass(frozen=True, config=pydantic.ConfigDict(extra="forbid", allow_inf_nan=False))
class Sampling:
    """How an answer is made. Penalties come first, then the temperature, and then top-k, top-p and min-p."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """The most tokens to generate. By default it goes on until the context is full."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """0 sets no limit."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """A penalty as in transformers, for each token of the prompt and the answer."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """This and the presence penalty are as in OpenAI's protocol: for each token of the answer."""
    seed: int | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)], ...],
        Field(max_length=MOST_STOPS),
        pydantic.BeforeValidator(lambda given: (given,) if isinstance(given, str) else given),
    ] = ()
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    """How many of the likeliest tokens to report at each step, beside the chosen one."""
    ignore_eos: bool = False


class Sampler:
    """Chooses the tokens of one answer. It draws one random number for each token, so drafts change nothing."""

    def __init__(self, settings: Sampling, prompt: Sequence[int]) -> None:
        self._settings, self._seen, self._counts = settings, set(prompt), collections.Counter[int]()
        self._random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)

    def __call__(self, logits: Logits) -> int:
        logits, temperature = self._penalised(logits), self._settings.temperature
        if not math.isfinite(peak := logits[token := int(logits.argmax())]):
            raise FloatingPointError("the model's logits are not finite")
        if temperature > np.finfo(np.float32).tiny:
            with np.errstate(over="ignore"):
                token = self._drawn(np.exp((logits - peak) / np.float32(min(temperature, 1e30))))
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalised(self, logits: Logits) -> Logits:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            logits, seen = logits.copy(), list(self._seen)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            logits, counts = logits.copy(), np.array(list(self._counts.values()))
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits

    def _drawn(self, weights: Logits) -> int:
        """The largest weight is 1."""
        settings, point = self._settings, self._random.random()
        if not settings.top_k and settings.top_p == 1 and not settings.min_p:
            return _place_of(point, weights)
        if 0 < settings.top_k < len(weights):
            tokens = np.flatnonzero(weights >= np.partition(weights, -settings.top_k)[-settings.top_k])
            total = weights[tokens].sum()
        else:  # Those that are left out weigh too little, all together, to be needed.
            total = weights.sum()
            tokens = np.flatnonzero(weights >= max((1 - settings.top_p) * total / len(weights), settings.min_p))
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        own = weights[tokens]
        is_kept = (own.cumsum(dtype=np.float64) - own < settings.top_p * total) & (own >= settings.min_p)
        return int(tokens[is_kept][_place_of(point, own[is_kept])])


def _place_of(point: float, weights: Logits) -> int:
    """The weight that covers that share of their total. Blocks come first, since a running sum is slow."""
    start, rest = 0, point
    if len(weights) > _BLOCK:
        block, rest = _search(point, np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        weights = weights[(start := block * _BLOCK) :][:_BLOCK]
    return start + _search(rest, weights)[0]


def _search(point: float, weights: Logits) -> tuple[int, float]:
    """A place, and how far into its weight the point lies."""
    totals = weights.cumsum(dtype=np.float64)
    at = int(totals.searchsorted(min(point * totals[-1], np.nextafter(totals[-1], 0)), "right"))
    return at, max(1 - (totals[at] - point * totals[-1]) / weights[at], 0)


def log_probabilities(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())  # type: ignore[no-any-return]
