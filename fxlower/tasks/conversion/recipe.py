"""What each task's converter provides."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import fxlower
from fxlower.tasks.description import Description

TEXT = (
    "The lighthouse stood at the end of a narrow spit of land, and its keeper rowed to the village every Thursday for "
    "bread, lamp oil and letters. In the winter of 1911 the bay froze over, so he walked instead, counting 4,312 steps "
    "each way. Nobody asked why he counted. When the ice broke up in March, he wrote in the log that the sea had been "
    "returned in good condition, and that he expected the usual weather."
)
"""What a program is compared with its model on."""
Call = tuple[str, tuple[Any, ...]]
"""A function's name, and its arguments."""


class ConversionError(ValueError):
    """A model cannot be converted. The message says why."""


@dataclass
class Recipe:
    description: Description
    functions: dict[str, Callable[..., Any]]
    examples: list[Call]
    comparisons: Callable[["fxlower.Program"], Iterator[tuple[str, torch.Tensor, torch.Tensor]]]
    """Gives comparisons. Each says what was run, and has the program's result and transformers'."""
    calibration: Callable[[], list[Call]] | None = None
    while_lowering: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    alternative: "Recipe | None" = None
    """A slower way to the same results, for a model that cannot be traced in this one."""


def tokenizer_text(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConversionError(f"its {type(tokenizer).__name__} is not one that the `tokenizers` package can run")
    return str(tokenizer.backend_tokenizer.to_str())


def sample_tokens(tokenizer: Any, count: int) -> torch.Tensor:
    """`TEXT`, over and over."""
    tokens = torch.tensor(tokenizer(TEXT)["input_ids"])
    return tokens[torch.arange(count) % len(tokens)]
