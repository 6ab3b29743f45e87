"""Models that transcribe speech."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fxlower
from fxlower.tasks.conversion import decoders
from fxlower.tasks.conversion.recipe import ConversionError, Recipe, sample_tokens
from fxlower.tasks.description import Speech

_FLOOR, _DECADES = 1e-10, 8


class Listener(decoders.EncoderDecoder):
    """A speech model whose encoder takes the sound itself, so the log-mel spectrogram is part of the program."""

    def __init__(self, model: Any, dtype: torch.dtype, extractor: Any) -> None:
        self._size, self._hop = extractor.n_fft, extractor.hop_length
        self._window, self._filters = torch.hann_window(self._size), torch.tensor(extractor.mel_filters.T).float()
        super().__init__(model, dtype, torch.zeros(extractor.n_samples))

    def encoded(self, source: Tensor) -> Tensor:
        spectrum = torch.stft(source, self._size, self._hop, window=self._window, return_complex=True)[:, :-1]
        levels = (self._filters @ spectrum.abs().square()).clamp(min=_FLOOR).log10()
        return super().encoded((levels.maximum(levels.max() - _DECADES) + 4) / 4)


def speech_recipe(model: Any, processor: Any, name: str, cache: torch.dtype) -> Recipe:
    extractor, settings = processor.feature_extractor, model.generation_config
    if not (hasattr(extractor, "n_samples") and hasattr(settings, "no_timestamps_token_id")):
        raise ConversionError("only speech models that work as Whisper does are supported")
    listener, tokens = Listener(model, cache, extractor), sample_tokens(processor.tokenizer, 48)
    languages = {code.strip("<|>"): token for code, token in getattr(settings, "lang_to_id", {}).items()}
    speech = Speech(
        extractor.sampling_rate,
        extractor.n_samples,
        settings.decoder_start_token_id,
        languages,
        [*([settings.task_to_id["transcribe"]] if languages else []), settings.no_timestamps_token_id],
        list(settings.suppress_tokens or ()),
        list(settings.begin_suppress_tokens or ()),
    )
    description = decoders.generation_description(model, processor.tokenizer, name)
    times = torch.arange(extractor.n_samples) / extractor.sampling_rate
    sound = (900 * times + 40 * (5 * times).sin()).sin() * (3 * times).sin() / 4 + (times * 1e6).sin().square() / 50
    length = listener.encoded(sound).shape[1]

    def comparisons(program: "fxlower.Program") -> Iterator[tuple[str, Tensor, Tensor]]:
        features = extractor(sound.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=tokens[None], use_cache=False).logits[0]
        return decoders.decoding_comparisons(description, program, tokens, logits, program["encode"].run(sound))

    return Recipe(
        dataclasses.replace(description, task="transcribe", sampling={}, speech=speech),
        {"encode": listener.encode, "decode": listener.decode},
        [("encode", (sound,)), *decoders.decoding_examples(tokens, (length,), (length,))],
        comparisons,
    )
