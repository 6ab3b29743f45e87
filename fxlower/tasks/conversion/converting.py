"""Finds a model's task, lowers it, and writes the file only if that agrees with transformers."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

import fxlower
from fxlower.tasks.conversion import decoders, encoders, speech
from fxlower.tasks.conversion.recipe import ConversionError as ConversionError
from fxlower.tasks.conversion.recipe import Recipe

LIMITS = {"exact": 0.001, "bfloat16": 0.1, "int8": 0.3, "int4": 0.6}
"""The limits of the relative error in any one call. A program that has lost track of its state is off by about 1."""
_TOLERANCE_OF_CODES = 0.03
"""How far apart two exact runs may be with an 8-bit cache, where a value may round to either of two codes."""

Say = Callable[[str], None]


class Report(NamedTuple):
    task: str
    nbytes: int
    error: float
    """The root mean square of the difference from transformers' results, relative to that of those."""


def convert(
    model: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    precision: str = "exact",
    int8_cache: bool = False,
    trust_remote_code: bool = False,
    say: Say = lambda step: None,
) -> Report:
    """`model` is a name on the Hugging Face hub, or a folder. `say` is told each step as it begins."""
    if precision not in LIMITS:
        raise ValueError(f"precision={precision!r} is not valid: use one of {', '.join(map(repr, LIMITS))}")
    if (path := Path(path)).is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it must be a file in a folder that exists")
    with torch.no_grad(), reasons_for_failure():
        say(f"loading {model}")
        cache = torch.int8 if int8_cache else torch.float32 if precision == "exact" else torch.float16
        return written(_recipe_for(os.fspath(model), cache, trust_remote_code), path, precision, int8_cache, say)


@contextlib.contextmanager
def reasons_for_failure() -> Iterator[None]:
    """A model's own code and torch's tracing can raise anything, in many lines."""
    try:
        yield
    except (ConversionError, OSError, MemoryError):
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise ConversionError(f"{type(error).__name__}: {reason}") from error


def _recipe_for(source: str, cache: torch.dtype, trust_remote_code: bool) -> Recipe:
    name, trust = (
        Path(source).resolve().name if Path(source).is_dir() else source,
        {"trust_remote_code": trust_remote_code},
    )

    def loaded(kind: Any) -> Any:
        model, found = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **trust)
        if missing := sorted(found["missing_keys"]):
            raise ConversionError(f"as a {type(model).__name__} it lacks weights, such as {missing[0]}")
        return model

    config = transformers.AutoConfig.from_pretrained(source, **trust)
    if any(each.endswith("ForSequenceClassification") for each in config.architectures or ()):
        if config.num_labels != 1:
            raise ConversionError(f"it is a classifier of {config.num_labels} labels, and a reranker has one")
        model = loaded(transformers.AutoModelForSequenceClassification)
        return encoders.reranker_recipe(model, transformers.AutoTokenizer.from_pretrained(source, **trust), name)
    if transformers.utils.cached_file(source, "modules.json", _raise_exceptions_for_missing_entries=False):
        from sentence_transformers import SentenceTransformer

        return encoders.embedder_recipe(SentenceTransformer(source, device="cpu", **trust).float().eval(), name)
    if config.model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        processor = transformers.AutoProcessor.from_pretrained(source, **trust)
        return speech.speech_recipe(loaded(transformers.AutoModelForSpeechSeq2Seq), processor, name, cache)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **trust)
    if config.is_encoder_decoder:
        return decoders.encoder_decoder_recipe(loaded(transformers.AutoModelForSeq2SeqLM), tokenizer, name, cache)
    return decoders.decoder_recipe(loaded(transformers.AutoModelForCausalLM), tokenizer, name, cache)


def _lowered(recipe: Recipe, precision: str, int8_cache: bool, say: Say) -> "fxlower.Program":
    samples = None
    if precision == "int4" and recipe.calibration:
        say("writing text to calibrate on")
        samples = recipe.calibration()
    say("compiling" if samples is None else "compiling and calibrating")
    with recipe.while_lowering():
        return fxlower.lower(
            recipe.functions,
            examples=recipe.examples,
            calibration=samples,
            tolerance=_TOLERANCE_OF_CODES if int8_cache else LIMITS["exact"],
            precision=precision,
            freeze=True,
            fallback=False,
        )


def written(recipe: Recipe, path: Path, precision: str, int8_cache: bool, say: Say) -> Report:
    try:
        program = _lowered(recipe, precision, int8_cache, say)
    except ValueError as reason:
        if recipe.alternative is None:
            raise
        say(f"trying another way, since {reason}")
        return written(recipe.alternative, path, precision, int8_cache, say)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        say("saving")
        program.save(draft := Path(folder, path.name), recipe.description.attachments())
        del program
        say("comparing with transformers")
        error = _error(recipe, fxlower.load(draft), max(LIMITS[precision], LIMITS["int8"] * int8_cache))
        draft.replace(path)
    return Report(recipe.description.task, path.stat().st_size, error)


def _error(recipe: Recipe, program: "fxlower.Program", limit: float) -> float:
    squares = torch.zeros(2, dtype=torch.float64)
    for what, got, wanted in recipe.comparisons(program):
        if got.dim() == 2:  # Only the differences between logits matter.
            is_possible = wanted > torch.finfo(wanted.dtype).min / 2
            got, wanted = (x.where(is_possible, torch.nan) for x in (got, wanted))
            got, wanted = ((x - x.nanmean(1, keepdim=True))[is_possible] for x in (got, wanted))
        own = torch.stack([(got - wanted).double().square().sum(), wanted.double().square().sum()])
        if not own[0] <= limit**2 * own[1]:
            raise ConversionError(f"{what} the program is {(own[0] / own[1]).sqrt():.1%} off transformers' result")
        squares += own
    return float((squares[0] / squares[1]).sqrt())
