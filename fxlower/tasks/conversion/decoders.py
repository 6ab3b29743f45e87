"""Models that generate text from text."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

import fxlower
from fxlower.tasks.conversion.caches import EXAMPLE_CAPACITY, Cache
from fxlower.tasks.conversion.recipe import Call, ConversionError, Recipe, sample_tokens, tokenizer_text
from fxlower.tasks.conversion.recurrences import as_scans
from fxlower.tasks.description import Description
from fxlower.tasks.engine import SPARE_ROWS

_NO_LIMIT = 1 << 20
_SAMPLES, _SAMPLES_AT_ONCE, _SAMPLE_LENGTH = 48, 8, 128
_UNBIASED = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
_FIXED_LENGTHS = [32, 2, 1]
"""Any prompt can be cut into these. Its first call needs at least 2 tokens."""
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


class _WithPlainStrides(torch.overrides.TorchFunctionMode):
    """Drops a mask's leading axes of 1, and copies sliding windows.

    Where two axes have one stride, export compares their sizes, and so would rule out a single token.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        mask = kwargs.get("attn_mask") if function is nn.functional.scaled_dot_product_attention else None
        if mask is not None and mask.shape[:-2] == (1, 1):
            kwargs["attn_mask"] = mask[0, 0]
        result = function(*args, **kwargs)
        return result.contiguous() if function is Tensor.unfold else result


class Decoder(nn.Module):
    """Reads tokens from a position on, and gives the logits after those at `rows`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        used = getattr(model(input_ids=torch.arange(4)[None], use_cache=True), "cache", None)
        if used is None:
            raise ConversionError("it returns no cache of the kind that transformers' other decoders use")
        self.model, self.cache = model, Cache(getattr(used, "self_attention_cache", used), dtype)
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(self, tokens: Tensor, position: int, rows: Tensor) -> Tensor:
        call = functools.partial(self.model, input_ids=tokens[None], cache=self.cache.at(position), use_cache=True)
        with _WithPlainStrides():
            logits: Tensor = call(logits_to_keep=rows).logits[0] if self._picks_rows else call().logits[0, rows]
        return logits

    def with_a_spare_token(self, tokens: Tensor, position: int, rows: Tensor) -> Tensor:
        """For a model whose trace rules out a single token. The next call overwrites the spare one's row."""
        return self.forward(torch.cat([tokens, tokens[:1]]), position, rows - (rows < 0).long())


class EncoderDecoder(nn.Module):
    """`encode` leaves in the state what the decoder attends to, and gives its length."""

    def __init__(self, model: Any, dtype: torch.dtype, example: Tensor) -> None:
        super().__init__()
        self.model = model
        encoded = self.encoded(example)
        used, self._width = self._decoded(encoded, torch.arange(4), None).cache, encoded.shape[2]
        capacity = max(encoded.shape[1] + SPARE_ROWS, EXAMPLE_CAPACITY)
        self.cache = Cache(used.self_attention_cache, dtype)
        self.source = Cache(used.cross_attention_cache, dtype, "source", capacity)

    def encoded(self, source: Tensor) -> Tensor:
        states: Tensor = self.model.get_encoder()(source[None])[0]
        return states

    def _decoded(self, encoded: Tensor, tokens: Tensor, cache: Any) -> Any:
        return self.model(encoder_outputs=(encoded,), decoder_input_ids=tokens[None], cache=cache, use_cache=True)

    def encode(self, source: Tensor) -> int:
        """The decoder projects the keys and values as it reads its first tokens. The rest of that call is dead code."""
        encoded, cache = self.encoded(source), EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._decoded(encoded, torch.arange(2), cache)
        for own, new in zip(self.source.at(0).layers, cache.cross_attention_cache.layers, strict=True):
            own.update(new.keys, new.values)
        return encoded.shape[1]

    def decode(self, tokens: Tensor, position: int, rows: Tensor, source_length: int) -> Tensor:
        cache = EncoderDecoderCache(self.cache.at(position), source := self.source.at(1))
        for layer in source.layers:
            layer.keys, layer.values = (each.read(0, source_length) for each in layer.rows)
        logits: Tensor = self._decoded(torch.zeros(1, source_length, self._width), tokens, cache).logits[0, rows]
        return logits


def generation_description(model: Any, tokenizer: Any, name: str) -> Description:
    config, settings = model.config.get_text_config(decoder=True), model.generation_config
    stops = [*torch.tensor(settings.eos_token_id or []).reshape(-1).tolist(), tokenizer.eos_token_id]
    given = {key: value for key in _SAMPLING if (value := getattr(settings, key, None)) is not None}
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    return Description(
        "generate",
        name,
        tokenizer_text(tokenizer),
        longest if isinstance(longest, int) and longest > 0 else _NO_LIMIT,
        config.vocab_size,
        sorted({int(each) for each in stops if each is not None}),
        given if settings.do_sample else {key: given[key] for key in given.keys() & {"repetition_penalty"}},
        tokenizer.get_chat_template() if tokenizer.chat_template else None,
        {key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )


def decoding_examples(tokens: Tensor, *sizes: tuple[int, ...]) -> list[Call]:
    """`sizes` are the further arguments of the first call and of the others."""
    first, later = sizes or ((), ())
    return [
        ("decode", (tokens[:7], 0, torch.tensor([-1]), *first)),
        ("decode", (tokens[7:12], 7, torch.tensor([-3, -2, -1]), *later)),
        ("decode", (tokens[12:13], 12, torch.tensor([-1]), *later)),
    ]


def _calls(description: Description, tokens: Tensor, stops: Iterable[int], most_rows: int = 1) -> Iterator[Call]:
    """The calls that read the tokens, up to each stop in turn."""
    start = 0
    for stop in stops:
        while start < stop:
            function, count = description.decoder_for(stop - start)
            rows = torch.arange(-1 if description.fixed_lengths else -min(count, most_rows), 0)
            yield function, (tokens[start : start + count], start, rows)
            start += count


def decoding_comparisons(
    description: Description, session: "fxlower.Program", tokens: Tensor, logits: Tensor, *sizes: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A prompt, a few tokens, single ones, and a long stretch. `logits` are transformers' for all tokens at once."""
    count = len(tokens)
    stops = sorted({min(each, count) for each in (2, 9, 10, 11, count - 3, count - 1, count)})
    for function, (own, start, rows) in _calls(description, tokens, stops, most_rows=32):
        stop = start + len(own)
        yield f"after {stop} tokens", session[function].run(own, start, rows, *sizes), logits[stop + rows]


def decoder_recipe(model: Any, tokenizer: Any, name: str, cache: torch.dtype) -> Recipe:
    decoder, description = Decoder(model, cache), generation_description(model, tokenizer, name)
    description = dataclasses.replace(description, is_recurrent=decoder.cache.is_recurrent)
    tokens = sample_tokens(tokenizer, min(decoder.cache.window + 48, description.longest))
    texts = functools.cache(lambda: _own_texts(model, min(description.vocabulary, len(tokenizer)), description.longest))

    def recipe(description: Description, function: Any, examples: list[Call], alternative: Recipe | None) -> Recipe:
        def comparisons(program: "fxlower.Program") -> Iterator[tuple[str, Tensor, Tensor]]:
            session = program.new_session(**dict.fromkeys(program.sizes, len(tokens) + SPARE_ROWS))
            logits = model(input_ids=tokens[None], use_cache=False).logits[0]
            return decoding_comparisons(description, session, tokens, logits)

        def calibration() -> list[Call]:
            return [call for each in texts() for call in _calls(description, each, [len(each)], len(each))]

        functions = {name: function for name, _ in examples}
        return Recipe(description, functions, examples, comparisons, calibration, lambda: as_scans(model), alternative)

    fixed, stops = dataclasses.replace(description, fixed_lengths=_FIXED_LENGTHS), accumulate(_FIXED_LENGTHS * 2)
    last = recipe(fixed, decoder, list(_calls(fixed, sample_tokens(tokenizer, 2 * sum(_FIXED_LENGTHS)), stops)), None)
    if not description.is_recurrent:
        last = recipe(description, decoder.with_a_spare_token, decoding_examples(tokens), last)
    return recipe(description, decoder, decoding_examples(tokens), last)


def _own_texts(model: Any, vocabulary: int, longest: int) -> Tensor:
    """Rows of tokens that the model writes itself, from random first ones."""
    shared = {id(each): each for each in (*model.parameters(), *model.buffers())}
    writer: Any = fxlower.compile(copy.deepcopy(model, shared))
    settings = _UNBIASED | dict.fromkeys(("min_length", "max_length"), min(_SAMPLE_LENGTH, longest))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        firsts = torch.randint(vocabulary, (_SAMPLES, 1))
        batches = firsts.split(_SAMPLES_AT_ONCE)
        return torch.cat([writer.generate(x, attention_mask=torch.ones_like(x), **settings) for x in batches])


def encoder_decoder_recipe(model: Any, tokenizer: Any, name: str, cache: torch.dtype) -> Recipe:
    tokens = sample_tokens(tokenizer, 48)
    both = EncoderDecoder(model, cache, tokens[:4])
    if (start := model.generation_config.decoder_start_token_id) is None:
        raise ConversionError("it does not say which token its decoder starts with")
    description = dataclasses.replace(generation_description(model, tokenizer, name), start_token=start)
    first, *later = decoding_examples(tokens, (6,), (9,))

    def comparisons(program: "fxlower.Program") -> Iterator[tuple[str, Tensor, Tensor]]:
        logits = model(input_ids=tokens[None, :30], decoder_input_ids=tokens[None], use_cache=False).logits[0]
        return decoding_comparisons(description, program, tokens, logits, program["encode"].run(tokens[:30]))

    examples = [("encode", (tokens[:6],)), first, ("encode", (tokens[:9],)), *later]
    return Recipe(description, {"encode": both.encode, "decode": both.decode}, examples, comparisons)
