"""The routes, and what every request must pass: the key, the host's name, and the limits on its size."""

import asyncio
import base64
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic
from starlette.applications import Starlette
from starlette.datastructures import URL, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message

from fxlower.tasks import Embedder, Generator, Reranker, Task, Transcriber
from fxlower.tasks.engine import MOST_WAITING, Busy, TooLong
from fxlower.tasks.server import protocol
from fxlower.tasks.server.completions import complete
from fxlower.tasks.server.protocol import Refusal

MOST_BODY_BYTES, MOST_AUDIO_BYTES = 4 << 20, 25 << 20
_CLIENT_LEFT = 499

T = TypeVar("T")
B = TypeVar("B", bound=protocol.Body)
Handler = Callable[[Request], Awaitable[Response]]
_log = logging.getLogger(__name__)


def application(task: Task, api_key: str | None = None, hosts: Collection[str] | None = None) -> Starlette:
    """The server's routes.

    With `hosts`, a request that names another is refused, as one from a web page in the user's browser would.
    """
    server = _Server(task, api_key, hosts)
    posts = {
        "/v1/chat/completions": server.chat,
        "/v1/completions": server.completion,
        "/v1/embeddings": server.embeddings,
        "/v1/rerank": server.rerank,
        "/v1/audio/transcriptions": server.transcription,
    }
    routes = [
        Route("/health", lambda http: JSONResponse({"status": "ok"})),
        Route("/v1/models", server.guarded(server.models)),
        *(Route(path, server.guarded(handler), methods=["POST"]) for path, handler in posts.items()),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: lambda http, error: _refusal(error).response()})


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case ClientDisconnect():
            return Refusal(_CLIENT_LEFT, "the client left")
        case pydantic.ValidationError():
            return Refusal.of_invalid(error)
        case TooLong():
            return Refusal(400, str(error), "context_length_exceeded")
        case ValueError():
            return Refusal(400, str(error), "invalid_value")
        case Busy():
            return Refusal(429, str(error), "queue_full")
    _log.error("a request failed", exc_info=error)
    return Refusal(500, f"the request failed: {error!r}")


class _Server:
    def __init__(self, task: Task, api_key: str | None, hosts: Collection[str] | None) -> None:
        self._task, self._api_key, self._hosts, self._started = task, api_key, hosts, int(time.time())
        self._worker, self._waiting = ThreadPoolExecutor(1, "fxlower-worker"), 0

    def guarded(self, handler: Handler) -> Handler:
        async def handle(http: Request) -> Response:
            try:
                self._admit(http)
                return await handler(http)
            except Exception as error:
                return _refusal(error).response()

        return handle

    def _admit(self, http: Request) -> None:
        given = http.headers.get("authorization", "").encode("latin-1")
        if self._api_key is not None and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        names = [http.url.hostname, *(URL(each).hostname for each in http.headers.getlist("origin"))]
        if self._hosts is not None and not all(each in self._hosts for each in names):
            raise Refusal(403, "without an API key, only requests for and from this machine are served")

    def _task_of(self, kind: type[T]) -> T:
        if not isinstance(self._task, kind):
            description = self._task.description
            raise Refusal(400, f"{description.name} cannot do this: its task is to {description.task}", "wrong_task")
        return self._task

    async def models(self, http: Request) -> Response:
        model = {"id": self._task.description.name, "object": "model", "created": self._started, "owned_by": "fxlower"}
        return JSONResponse({"object": "list", "data": [model]})

    async def chat(self, http: Request) -> Response:
        return await complete(self._task_of(Generator), await _body(http, protocol.Chat), http)

    async def completion(self, http: Request) -> Response:
        return await complete(self._task_of(Generator), await _body(http, protocol.Completion), http)

    async def embeddings(self, http: Request) -> Response:
        embedder, body = self._task_of(Embedder), await _body(http, protocol.Embedding)
        inputs: Any = [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input

        def work(has_left: threading.Event) -> Response:
            texts = embedder.encode(inputs) if isinstance(inputs[0], str) else [(x, [0] * len(x)) for x in inputs]
            rows = (
                base64.b64encode(row.tobytes()).decode() if body.encoding_format == "base64" else row.tolist()
                for row in embedder.run(texts)
            )
            data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)]
            return self._listing("data", data, texts)

        return await self._in_turn(http, work)

    async def rerank(self, http: Request) -> Response:
        reranker, body = self._task_of(Reranker), await _body(http, protocol.Rerank)

        def work(has_left: threading.Event) -> Response:
            pairs = reranker.encode(body.query, body.documents)
            ranked = sorted(enumerate(reranker.run(pairs).tolist()), key=lambda each: -each[1])[: body.top_n]
            results = [
                {"index": at, "relevance_score": score}
                | ({"document": {"text": body.documents[at]}} if body.return_documents else {})
                for at, score in ranked
            ]
            return self._listing("results", results, pairs)

        return await self._in_turn(http, work)

    def _listing(self, key: str, items: list[Any], texts: list[Any]) -> Response:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(tokens) for tokens, _ in texts))
        return JSONResponse({"object": "list", key: items, "model": self._task.description.name, "usage": usage})

    async def transcription(self, http: Request) -> Response:
        transcriber = self._task_of(Transcriber)
        async with _limited(http, MOST_AUDIO_BYTES).form(max_files=1, max_fields=16) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise Refusal(400, "the form must have a file", "invalid_value", "file")
            body = protocol.Transcription.model_validate({key: each for key, each in form.items() if key != "file"})

            def work(has_left: threading.Event) -> Response:
                parts = transcriber.parts(file.file, body.language)
                text = "".join(itertools.takewhile(lambda part: not has_left.is_set(), parts)).strip()
                return JSONResponse({"text": text}) if body.response_format == "json" else PlainTextResponse(text)

            return await self._in_turn(http, work)

    async def _in_turn(self, http: Request, work: Callable[[threading.Event], Response]) -> Response:
        """One request at a time has the cores. One whose client leaves gives up its place."""
        if self._waiting > MOST_WAITING:
            raise Busy(f"{MOST_WAITING} requests are waiting already")
        has_left = threading.Event()
        done, left = asyncio.wrap_future(self._worker.submit(work, has_left)), asyncio.ensure_future(http.receive())
        self._waiting += 1
        try:
            await asyncio.wait(list[asyncio.Future[Any]]([done, left]), return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise ClientDisconnect
            return done.result()
        finally:
            self._waiting -= 1
            has_left.set()
            done.cancel()
            left.cancel()


async def _body(http: Request, kind: type[B]) -> B:
    return kind.model_validate_json(await _limited(http, MOST_BODY_BYTES).body())


def _limited(http: Request, most: int) -> Request:
    """The same request, whose body is refused once it is known to exceed so many bytes."""
    declared, count = int(http.headers.get("content-length", 0)), 0

    async def receive() -> Message:
        nonlocal count
        if declared <= most:
            count += len((message := await http.receive()).get("body", b""))
            if count <= most:
                return message
        raise Refusal(413, f"the body may have at most {most} bytes", "request_too_large")

    return Request(http.scope, receive)
