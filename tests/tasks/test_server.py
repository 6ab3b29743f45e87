"""`fxlower serve` for a decoder, through OpenAI's own client."""

import contextlib

import openai
import pytest
from starlette.testclient import TestClient

from fxlower import tasks
from fxlower.tasks import engine
from fxlower.tasks.server.app import MOST_BODY_BYTES, application
from tests.tasks.serving import served

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def client(converted):
    with served(converted("window")[1], "--context", "100000", "--parallel", "2", key="secret") as client:
        yield client


def test_answers_whole_and_streamed(client, converted):
    generator, settings = tasks.load(converted("window")[1]), {"max_tokens": 30, "seed": 5, "top_p": 0.9}
    wanted = generator.generate(HELLO["messages"], **settings).text()
    whole = client.chat.completions.create(**HELLO, **settings, logprobs=True, top_logprobs=2)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted, "length")
    assert [len(each.top_logprobs) for each in whole.choices[0].logprobs.content] == [2] * 30
    *chunks, last = client.chat.completions.create(
        **HELLO, **settings, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == wanted
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (8, 30)
    usages = [client.completions.create(model="", prompt="again " * 5, max_tokens=1).usage for _ in range(2)]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 29]
    assert [each.id for each in client.models.list()] == [whole.model]

    wanted = generator.generate([7, 8, 9], ignore_eos=True, **settings).text()
    stop = next(each for each in wanted[3:] if each.isascii())
    completion = client.completions.create(
        model="", prompt=[7, 8, 9], stop=stop, extra_body={"ignore_eos": True}, **settings
    )
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (wanted.partition(stop)[0], "stop")


def test_bad_requests_get_the_protocols_errors(client):
    tool = {"type": "function", "function": {"name": "f"}}
    for changes, status, code in [
        ({"tools": [tool]}, 400, "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, 400, "invalid_value"),
        ({"n": 2}, 400, "invalid_value"),
        ({"temperature": -1}, 400, "invalid_value"),
        ({"messages": []}, 400, "invalid_value"),
        ({"messages": [{"role": "user", "content": "x" * 100_000}]}, 400, "context_length_exceeded"),
        ({"user": "x" * MOST_BODY_BYTES}, 413, "request_too_large"),
        ({"extra_headers": {"Authorization": "Bearer guess"}}, 401, "invalid_api_key"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            client.chat.completions.create(**HELLO | changes)
        assert (caught.value.status_code, caught.value.code) == (status, code)
    with pytest.raises(openai.BadRequestError, match="its task is to generate"):
        client.embeddings.create(model="", input="a")
    with pytest.raises(openai.NotFoundError) as caught:
        client.files.list()
    assert caught.value.type == "invalid_request_error"
    assert client.chat.completions.create(**HELLO, max_tokens=1).usage.completion_tokens == 1


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(client):
    endless = {"model": "", "prompt": "a", "extra_body": {"ignore_eos": True}}
    with contextlib.ExitStack() as streams:
        for at in range(2 + engine.MOST_WAITING):
            stream = streams.enter_context(client.completions.create(**endless, stream=True))
            if at < 2:
                next(stream)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**endless)
    for _ in range(2):
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**endless, timeout=0.3)
    assert client.completions.create(**endless, max_tokens=3, timeout=10).usage.completion_tokens == 3


def test_without_a_key_web_pages_are_refused(converted):
    app = application(tasks.load(converted("window")[1]), hosts={"localhost"})
    with TestClient(app, "http://localhost") as http:
        assert http.get("/v1/models").status_code == http.get("/health").status_code == 200
        assert http.get("/v1/models", headers={"Host": "example.test"}).status_code == 403
        assert http.post("/v1/completions", headers={"Origin": "https://example.test"}).status_code == 403
        assert http.post("/v1/completions", content=b"{").json()["error"]["code"] == "invalid_value"
