"""The bodies of requests, and the protocol's errors. A parameter that is not listed here is refused."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, StrictInt
from starlette.responses import JSONResponse

from fxlower.tasks.sampling import Sampling

MOST_INPUTS = 2048


class Refusal(Exception):
    """Becomes an error response."""

    def __init__(self, status: int, message: str, code: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {
            "error": {
                "message": message.encode(errors="replace").decode(),
                "type": kind,
                "param": parameter,
                "code": code,
            }
        }

    @staticmethod
    def of_invalid(error: pydantic.ValidationError) -> "Refusal":
        first = error.errors()[0]
        place, parameter = ".".join(map(str, first["loc"])), str(first["loc"][0]) if first["loc"] else None
        if first["type"] == "extra_forbidden":
            return Refusal(400, f"the parameter {place} is not supported", "unsupported_parameter", parameter)
        return Refusal(400, f"{place or 'the body'}: {first['msg']}", "invalid_value", parameter)

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)


class _Strict(pydantic.BaseModel, extra="forbid"):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null, or an empty list, for what they do not use."""
        return (
            {key: each for key, each in given.items() if each not in (None, [], {})}
            if isinstance(given, dict)
            else given
        )


class Body(_Strict):
    model: str = ""
    """There is only one model, so any name will do."""
    user: str = ""


class _StreamOptions(_Strict):
    include_usage: bool = False


class Generation(Body):
    """`Sampling` checks the ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    n: Literal[1] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def settings(self) -> dict[str, Any]:
        """The settings that were given, as `Sampling` names them."""
        return self.model_dump(include=set(Sampling.__dataclass_fields__), exclude_none=True)


class Completion(Generation):
    prompt: str | list[StrictInt] | tuple[str] | tuple[list[StrictInt]]
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def model_prompt(self) -> Any:
        return self.prompt[0] if isinstance(self.prompt, tuple) else self.prompt


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]
    name: str = ""


class _Format(_Strict):
    type: Literal["text"]


class Chat(Generation):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: _Format | None = None
    tool_choice: Literal["none"] = "none"

    def settings(self) -> dict[str, Any]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().settings() | limit | {"logprobs": self.top_logprobs if self.logprobs else None}

    def model_prompt(self) -> Any:
        return [
            {
                "role": "system" if each.role == "developer" else each.role,
                "content": each.content if isinstance(each.content, str) else "".join(one.text for one in each.content),
            }
            for each in self.messages
        ]


class Embedding(Body):
    input: (
        str
        | Annotated[list[str], Field(max_length=MOST_INPUTS)]
        | list[StrictInt]
        | Annotated[list[list[StrictInt]], Field(max_length=MOST_INPUTS)]
    )
    encoding_format: Literal["float", "base64"] = "float"


class Rerank(Body):
    query: str
    documents: Annotated[list[str], Field(max_length=MOST_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


class Transcription(Body):
    """The fields of the form, beside its file."""

    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
