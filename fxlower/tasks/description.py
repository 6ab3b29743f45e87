"""What a converted file holds beside its program: which task it does, its tokenizer, and its settings."""

import gzip
import os
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic

import fxlower

_NAME = "task.json.gz"


@dataclass(frozen=True)
class Speech:
    """What a transcriber needs."""

    sampling_rate: int
    samples: int
    """The samples that the encoder takes at once."""
    start: int
    languages: dict[str, int]
    """The token of each. It is empty for a model of one language."""
    after_language: list[int]
    """The rest of the decoder's prompt."""
    banned: list[int]
    banned_at_first: list[int]


@dataclass(frozen=True)
class Description:
    task: Literal["generate", "embed", "rerank", "transcribe"]
    name: str
    tokenizer: str
    """The tokenizer, as the `tokenizers` package saves one."""
    longest: int
    """The most tokens that the model takes."""
    vocabulary: int = 0
    stop_tokens: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    """The model's own defaults."""
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The tokens that the template knows by name."""
    is_recurrent: bool = False
    """Whether the state cannot be taken back to an earlier position."""
    start_token: int | None = None
    """For an encoder-decoder, what its decoder begins with."""
    prefix: str = ""
    """What an embedder puts before each text."""
    speech: Speech | None = None
    fixed_lengths: list[int] = field(default_factory=list)
    """If the decoder could not be traced for any number of tokens, the numbers for which it has a function."""

    def decoder_for(self, count: int) -> tuple[str, int]:
        """The function that reads the first of so many tokens, and how many that is."""
        if not self.fixed_lengths:
            return "decode", count
        length = max(each for each in self.fixed_lengths if each <= count)
        return f"decode_{length}", length

    @staticmethod
    def of(program: "fxlower.Program", path: str | os.PathLike[str]) -> "Description":
        if _NAME not in program.attachments:
            raise fxlower.ProgramFileError(f"{path} is a plain program: a task needs a file from `fxlower convert`")
        try:
            return _ADAPTER.validate_json(gzip.decompress(program.attachments[_NAME]))
        except (pydantic.ValidationError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise fxlower.ProgramFileError(f"cannot load {path}: its description is damaged: {error}") from error

    def attachments(self) -> dict[str, bytes]:
        return {_NAME: gzip.compress(_ADAPTER.dump_json(self), mtime=0)}


_ADAPTER = pydantic.TypeAdapter(Description)
