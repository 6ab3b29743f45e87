"""The routes that generate text, whole or as a stream of events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from fxlower.tasks.engine import Piece, Token
from fxlower.tasks.generation import Generator
from fxlower.tasks.server.protocol import Chat, Completion, Refusal

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""
_watchers: set[asyncio.Task[None]] = set()


async def complete(generator: Generator, body: Chat | Completion, http: Request) -> Response:
    sampling, loop = generator.sampling(**body.settings()), asyncio.get_running_loop()
    prompt = await run_in_threadpool(generator.encode, body.model_prompt())
    pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()

    def deliver(piece: Piece | Exception) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

    async def until_the_client_leaves() -> None:
        """The server says the same once the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            request.is_cancelled = True
            pieces.put_nowait(ClientDisconnect())

    async def answer() -> AsyncIterator[Piece]:
        while not isinstance(piece := await pieces.get(), Exception):
            yield piece
            if piece.finish_reason:
                return
        raise piece if isinstance(piece, ClientDisconnect) else Refusal(500, f"generation failed: {piece!r}")

    request = generator.submit(prompt, sampling, deliver)
    _watchers.add(watcher := loop.create_task(until_the_client_leaves()))
    watcher.add_done_callback(_watchers.discard)
    reply = _Reply(generator, body, len(prompt), request)
    if body.stream:
        return StreamingResponse(
            reply.events(answer()), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    return JSONResponse(reply.whole([each async for each in answer()]))


class _Reply:
    def __init__(self, generator: Generator, body: Chat | Completion, prompt_tokens: int, request: Any) -> None:
        self._tokenizer, self._body, self._is_chat = generator.tokenizer, body, isinstance(body, Chat)
        self._prompt_tokens, self._request = prompt_tokens, request
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._is_chat else "text_completion"
        number = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": number, "object": kind, "created": int(time.time()), "model": generator.description.name}

    def whole(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        tokens = [token for each in pieces for token in each.tokens]
        piece = Piece("".join(each.text for each in pieces), tokens, pieces[-1].finish_reason)
        return self._head | {"choices": [self._choice(piece, is_first=True)], "usage": self._usage(len(tokens))}

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        count = 0
        try:
            async for piece in pieces:
                yield _event(self._head | {"choices": [self._choice(piece, is_first=not count)]})
                count += len(piece.tokens)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        if self._body.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage(count)})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, *, is_first: bool) -> dict[str, Any]:
        choice = {"index": 0, "finish_reason": piece.finish_reason, "logprobs": self._logprobs(piece.tokens)}
        if not self._is_chat:
            return choice | {"text": piece.text}
        message = ({"role": "assistant"} if is_first else {}) | {"content": piece.text}
        return choice | {"delta" if self._body.stream else "message": message}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if tokens[0].logprob is None:
            return None
        chosen = [self._entry(each.id, each.logprob or 0) for each in tokens]
        others = [[self._entry(*pair) for pair in each.likeliest] for each in tokens]
        if self._is_chat:
            return {"content": [own | {"top_logprobs": best} for own, best in zip(chosen, others, strict=True)]}
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [{each["token"]: each["logprob"] for each in reversed(best)} for best in others],
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        return {
            "token": text,
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": None if "\ufffd" in text else list(text.encode()),
        }

    def _usage(self, count: int) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": count,
            "total_tokens": self._prompt_tokens + count,
            "prompt_tokens_details": {"cached_tokens": self._request.reused},
        }


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
