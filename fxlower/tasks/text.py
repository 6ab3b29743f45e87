"""From text and conversations to tokens, and back."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from fxlower.tasks.description import Description

Message = Mapping[str, str]
"""A turn of a chat, which has a `role` and a `content`."""


def tokenizer_of(description: Description) -> Tokenizer:
    tokenizer = Tokenizer.from_str(description.tokenizer)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    text.encode()  # Raises for half of a surrogate pair.
    return text


class ChatTemplate:
    def __init__(self, description: Description, tokenizer: Tokenizer) -> None:
        self._description, self._tokenizer, added = (
            description,
            tokenizer,
            tokenizer.get_added_tokens_decoder().values(),
        )
        special = [each.content for each in added if each.special]
        used = [each.content for each in added if each.content.strip() and each.content in (description.template or "")]
        # A template may itself look for its other tokens, such as the end of a thought, in the model's answers.
        self._in_answers, self._elsewhere = _starts_of(special), _starts_of(special + used)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if self._description.template is None:
            raise ValueError(f"{self._description.name} has no chat template: give it a plain prompt")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: f"{datetime.datetime.now():{form}}",
        }
        return environment.from_string(_GENERATION_TAG.sub(_as_condition, self._description.template))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the next answer. A control token in a message is cut in two, and so stays text."""
        cut = secrets.token_hex(16)

        def escaped(message: Any) -> dict[str, str]:
            if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
                raise ValueError("each message must be a dict with a role and a content")
            pattern = self._in_answers if message["role"] == "assistant" else self._elsewhere
            return {key: pattern.sub(rf"\g<0>{cut}", checked_text(text)) for key, text in message.items()}

        if not messages:
            raise ValueError("there must be at least one message")
        try:
            text = self._template.render(
                messages=list(map(escaped, messages)), add_generation_prompt=True, **self._description.special_tokens
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        pieces = self._tokenizer.encode_batch_fast(text.split(cut), add_special_tokens=False)
        return [token for each in pieces for token in each.ids]


_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")
"""transformers' mark around the parts of a template that are trained on."""


def _as_condition(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _starts_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of each."""
    return re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).", re.DOTALL)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class Transcript:
    """An answer's text as it grows. What could be the start of a stop string is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self._held, self.has_stopped = tokenizer, stops, "", False
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in prompt[-_CONTEXT_TOKENS:]:
            self._stream.step(tokenizer, token)

    def add(self, token: int) -> str:
        """The text that is now certain."""
        text = self._held + (self._stream.step(self._tokenizer, token) or "")
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end, self.has_stopped = min(found) if found else next(starts, len(text)), bool(found)
        self._held = "" if found else text[end:]
        return text[:end]

    def rest(self) -> str:
        return self._held


_CONTEXT_TOKENS = 4
"""Whether an answer begins with a space can depend on what comes before it."""
