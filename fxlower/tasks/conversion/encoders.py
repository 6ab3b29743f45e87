"""Models that embed a text, or score a pair of texts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import fxlower
from fxlower.tasks.conversion.recipe import TEXT, Recipe, sample_tokens, tokenizer_text
from fxlower.tasks.description import Description
from fxlower.tasks.embedding import Embedder, Reranker

_TEXTS = ["Lamp oil.", TEXT[:90], "", TEXT * 8]


class _Encoder(nn.Module):
    """Takes one text's tokens, and which text of a pair each belongs to."""

    def __init__(self, model: Any, tokenizer: Any, result: Callable[[Any, dict[str, Tensor]], Tensor]) -> None:
        super().__init__()
        self.model, self._result, self._has_segments = model, result, "token_type_ids" in tokenizer.model_input_names

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}
        return self._result(self.model, inputs | ({"token_type_ids": segments[None]} if self._has_segments else {}))


def _recipe(encoder: _Encoder, tokenizer: Any, description: Description, comparisons: Any) -> Recipe:
    calls = [
        ("encode", (tokens, torch.zeros_like(tokens))) for tokens in (sample_tokens(tokenizer, n) for n in (9, 20))
    ]
    return Recipe(description, {"encode": encoder}, list(calls), comparisons)


def embedder_recipe(model: Any, name: str) -> Recipe:
    """The model is a `SentenceTransformer`."""
    tokenizer, prefix = model.tokenizer, model.prompts.get(model.default_prompt_name) or ""
    description = Description(
        "embed", name, tokenizer_text(tokenizer), model.max_seq_length, len(tokenizer), prefix=prefix
    )

    def comparisons(program: "fxlower.Program") -> Iterator[tuple[str, Tensor, Tensor]]:
        results = map(torch.from_numpy, Embedder(program, description).embed(_TEXTS))
        wanted = model.encode(_TEXTS, convert_to_tensor=True)
        return zip((f"on a text of {len(each)} characters" for each in _TEXTS), results, wanted, strict=True)

    encoder = _Encoder(model, tokenizer, lambda model, inputs: model(inputs)["sentence_embedding"][0])
    return _recipe(encoder, tokenizer, description, comparisons)


def reranker_recipe(model: Any, tokenizer: Any, name: str) -> Recipe:
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1 << 20))
    description, query = Description("rerank", name, tokenizer_text(tokenizer), longest, len(tokenizer)), "Who rowed?"

    def comparisons(program: "fxlower.Program") -> Iterator[tuple[str, Tensor, Tensor]]:
        pairs = (
            tokenizer([query], [each], truncation=True, max_length=longest, return_tensors="pt") for each in _TEXTS
        )
        scores = torch.from_numpy(Reranker(program, description).rerank(query, _TEXTS))
        yield "on some documents", scores.logit(), torch.cat([model(**each).logits[0] for each in pairs])

    encoder = _Encoder(model, tokenizer, lambda model, inputs: model(**inputs).logits[0, 0].sigmoid())
    return _recipe(encoder, tokenizer, description, comparisons)
