"""Generates many answers at once. At each step requests may join and leave, and all share one pass over the weights.

A step gives each answer its next token, and spends what is left of a budget of tokens on prompts and on drafts.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import Tokenizer

import fxlower
from fxlower.tasks import drafts
from fxlower.tasks.description import Description
from fxlower.tasks.prefixes import FEWEST_COPIED_TOKENS, Memory, Prefixes
from fxlower.tasks.sampling import Logits, Sampler, Sampling, log_probabilities
from fxlower.tasks.text import Transcript

USUAL_CONTEXT = 4096
MOST_WAITING = 64
SPARE_ROWS = 2
"""The rows of a cache, beyond the context. Export takes for granted that a slice of one is never the whole."""
_PROMPT_TOKENS, _PROMPT_TOKENS_BESIDE_ANSWERS = 512, 128
"""The tokens of prompts that one step reads."""


class Busy(RuntimeError):
    """Too many requests are waiting already."""


class TooLong(ValueError):
    """A prompt does not fit the context."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    """The log-probability under the model itself, before penalties and temperature.

    Only if `logprobs` was asked for.
    """
    likeliest: tuple[tuple[int, float], ...] = ()


class Piece(NamedTuple):
    """The next part of an answer."""

    text: str
    tokens: list[Token]
    finish_reason: Literal["stop", "length"] | None = None
    """Set in the last piece."""


Deliver = Callable[[Piece | Exception], None]
"""The engine's thread calls it with each piece of an answer, or with the error that ends it."""


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    deliver: Deliver
    source: Any = None
    """For an encoder-decoder, what its encoder takes."""
    restrict: Callable[[Logits, int], Logits] | None = None
    """May rule tokens out. It is also told how many the answer has so far."""
    reused: int = 0
    """How many of the prompt's tokens did not have to be read."""
    is_cancelled: bool = False


class _Job:
    """A request that is under way."""

    def __init__(self, request: Request, memory: Memory, limit: int, tokenizer: Tokenizer) -> None:
        self.request, self.memory, self.limit, self.tokens = request, memory, limit, list(request.prompt)
        self.sampler, self.drafter = Sampler(request.sampling, request.prompt), drafts.Drafter()
        self.transcript = Transcript(tokenizer, request.prompt, request.sampling.stop)
        self.source_sizes: tuple[int, ...] = ()
        self.snapshots: list[int] = []
        """The positions at which a copy of its recurrent state is to be kept."""

    @property
    def unread(self) -> list[int]:
        return self.tokens[len(self.memory.tokens) :]


class _Turn(NamedTuple):
    """A job's part in a step."""

    job: _Job
    tokens: list[int]
    draft: list[int]

    @property
    def is_too_short(self) -> bool:
        """Export takes for granted that attention has two keys or more. So a lone first token is given twice."""
        return len(self.job.memory.tokens) + len(self.tokens) + len(self.draft) == 1

    def arguments(self) -> tuple[Any, ...]:
        tokens, rows = self.tokens + self.draft, range(-1 - len(self.draft), 0)
        tokens, rows = (tokens * 2, range(-2, -1)) if self.is_too_short else (tokens, rows)
        return np.array(tokens), len(self.job.memory.tokens), np.array(rows), *self.job.source_sizes


class Engine:
    """Generates for many requests at once.

    One thread steps it while it has requests. It holds at most 2 * `parallel` sessions of `context` tokens.
    """

    def __init__(
        self,
        program: "fxlower.Program",
        description: Description,
        tokenizer: Tokenizer,
        context: int | None,
        parallel: int,
    ) -> None:
        self.context = min(USUAL_CONTEXT, description.longest) if context is None else context
        if not 2 <= self.context <= description.longest:
            raise ValueError(f"a context of {context} is not valid: this model takes from 2 to {description.longest}")
        if parallel < 1:
            raise ValueError(f"parallel={parallel} is not valid: use a positive integer")
        self._program, self._description, self._tokenizer, self._parallel = program, description, tokenizer, parallel
        sizes = {name: max(size, self.context + SPARE_ROWS) for name, size in program.sizes.items()}
        self._new_session = functools.partial(program.new_session, **sizes)
        self._prefixes = Prefixes(self._new_session, parallel, is_recurrent=description.is_recurrent)
        self._takes_drafts = not (description.is_recurrent or description.fixed_lengths)
        self._waiting, self._jobs = collections.deque[Request](), list[_Job]()
        self._lock, self._is_running = threading.Lock(), False

    def require_fit(self, prompt: Sequence[int]) -> None:
        count, vocabulary = len(prompt), self._description.vocabulary
        if not all(0 <= token < vocabulary for token in prompt) or not count:
            raise ValueError(f"a prompt must be one or more tokens, each from 0 to {vocabulary - 1}")
        if count >= self.context:
            raise TooLong(f"the prompt has {count} tokens, which leaves no room in the context of {self.context}")

    def submit(self, request: Request) -> None:
        """Raises at once if the request cannot be served."""
        self.require_fit(request.prompt)
        with self._lock:
            self._waiting = collections.deque(each for each in self._waiting if not each.is_cancelled)
            if len(self._waiting) >= MOST_WAITING:
                raise Busy(f"{MOST_WAITING} requests are waiting already")
            self._waiting.append(request)
            if not self._is_running:
                threading.Thread(target=self._run, name="fxlower-engine", daemon=True).start()
                self._is_running = True

    def warm_up(self) -> None:
        for count in self._description.fixed_lengths or [1]:
            self._program[self._description.decoder_for(count)[0]].compile_for_batches()

    def _run(self) -> None:
        while self._admit():
            try:
                self._step()
            except Exception as error:  # Such as a lack of memory. No session can be trusted after it.
                for job in list(self._jobs):
                    self._fail(job, error)

    def _admit(self) -> bool:
        """Whether there is anything to do. One prompt is read at a time, so the next can reuse its beginning."""
        for job in [each for each in self._jobs if each.request.is_cancelled]:
            self._release(job)
        while len(self._jobs) < self._parallel and sum(
            len(each.unread) for each in self._jobs
        ) < _PROMPT_TOKENS_BESIDE_ANSWERS + len(self._jobs):
            with self._lock:
                if not self._waiting:
                    self._is_running = bool(self._jobs)
                    return self._is_running
                request = self._waiting.popleft()
            try:
                self._jobs += [] if request.is_cancelled else [self._job_for(request)]
            except Exception as error:
                request.deliver(error)
        return True

    def _job_for(self, request: Request) -> _Job:
        prompt, busy = request.prompt, [each.memory for each in self._jobs]
        fork = self._prefixes.most_shared(prompt, busy) if self._description.is_recurrent else 0
        memory = self._prefixes.take(prompt, busy) if request.source is None else Memory(self._new_session())
        limit = min(self.context, len(prompt) + (request.sampling.max_tokens or self.context))
        job, request.reused = _Job(request, memory, limit, self._tokenizer), len(memory.tokens)
        if request.source is not None:
            job.source_sizes = (int(memory.session["encode"].run(request.source)),)
        elif self._description.is_recurrent:  # Where it parts from an earlier prompt, and for another answer to itself.
            job.snapshots = sorted(
                {at for at in (fork, len(prompt) - 1) if at > max(request.reused, FEWEST_COPIED_TOKENS - 1)}
            )
        return job

    def _step(self) -> None:
        by_function = collections.defaultdict(list)
        for turn in self._turns():
            by_function[self._description.decoder_for(len(turn.arguments()[0]))[0]].append(turn)
        for name, turns in by_function.items():
            self._take(name, turns)

    def _take(self, function: str, turns: Sequence[_Turn]) -> None:
        sessions = [
            self._new_session() if each.is_too_short and self._description.is_recurrent else each.job.memory.session
            for each in turns
        ]
        if len(self._jobs) == 1:
            outcomes = [sessions[0][function].run(*turns[0].arguments())]
        else:
            outcomes = self._program[function].run_together(zip(sessions, map(_Turn.arguments, turns), strict=True))
        for turn, outcome in zip(turns, outcomes, strict=True):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                self._advance(turn, outcome)
            except Exception as error:
                self._fail(turn.job, error)

    def _turns(self) -> Iterator[_Turn]:
        answering = [each for each in self._jobs if len(each.unread) == 1]
        budget = _PROMPT_TOKENS_BESIDE_ANSWERS if answering else _PROMPT_TOKENS
        may_draft = len(answering) == len(self._jobs) and self._takes_drafts
        spare = (drafts.LONGEST + 1 - len(answering)) * may_draft
        for job in self._jobs:
            if job in answering:
                draft = job.drafter.draft(job.tokens, min(spare, job.limit - len(job.tokens) - 1))
                spare -= len(draft)
                yield _Turn(job, job.unread, draft)
            elif budget > 1:
                count = min([budget, *(at - len(job.memory.tokens) for at in job.snapshots)])
                _, count = self._description.decoder_for(min(count, len(job.unread)))
                yield (turn := _Turn(job, job.unread[:count], []))
                budget -= len(turn.tokens)

    def _advance(self, turn: _Turn, logits: Logits) -> None:
        job, is_answering = turn.job, len(turn.tokens) == len(turn.job.unread)
        if not (turn.is_too_short and self._description.is_recurrent):
            job.memory.tokens += turn.tokens
        if job.snapshots and job.snapshots[0] == len(job.memory.tokens):
            self._prefixes.keep(job.memory.copy())
            del job.snapshots[0]
        if not is_answering:
            return
        pieces = []
        for row, guess in zip(logits, [*turn.draft, None], strict=True):
            pieces.append(self._next_piece(job, row))
            if pieces[-1].finish_reason or job.tokens[-1] != guess:
                break
            job.memory.tokens.append(job.tokens[-1])
        job.drafter.note(len(turn.draft), len(pieces) - 1)
        if reason := pieces[-1].finish_reason:
            self._release(job)
        job.request.deliver(Piece("".join(each.text for each in pieces), [each.tokens[0] for each in pieces], reason))

    def _next_piece(self, job: _Job, logits: Logits) -> Piece:
        request, settings = job.request, job.request.sampling
        count = len(job.tokens) - len(request.prompt)
        token = Token(job.sampler(request.restrict(logits, count) if request.restrict else logits))
        job.tokens.append(token.id)
        if settings.logprobs is not None:
            own = log_probabilities(logits)
            best = np.argpartition(-own, min(settings.logprobs, len(own) - 1))[: settings.logprobs]
            likeliest = sorted(zip(best.tolist(), own[best].tolist(), strict=True), key=lambda each: -each[1])
            token = Token(token.id, float(own[token.id]), tuple(likeliest))
        if token.id in self._description.stop_tokens and not settings.ignore_eos:
            return Piece(job.transcript.rest(), [token], "stop")
        text = job.transcript.add(token.id)
        if job.transcript.has_stopped:
            return Piece(text, [token], "stop")
        return (
            Piece(text + job.transcript.rest(), [token], "length")
            if len(job.tokens) >= job.limit
            else Piece(text, [token])
        )

    def _release(self, job: _Job) -> None:
        self._jobs.remove(job)
        if job.request.source is None:
            self._prefixes.keep(job.memory)

    def _fail(self, job: _Job, error: Exception) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            job.request.deliver(error)
