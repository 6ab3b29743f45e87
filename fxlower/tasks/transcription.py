"""Text from speech."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

import fxlower
from fxlower.tasks import audio
from fxlower.tasks.audio import Audio, Samples
from fxlower.tasks.description import Description
from fxlower.tasks.engine import Deliver, Engine, Request
from fxlower.tasks.generation import Answer
from fxlower.tasks.sampling import Logits, Sampling
from fxlower.tasks.text import tokenizer_of

_WINDOWS_AT_ONCE = 4


class Transcriber:
    """A Whisper model. A long recording is cut at pauses, and several of its parts are decoded at once."""

    def __init__(
        self, program: "fxlower.Program", description: Description, context: int | None, parallel: int
    ) -> None:
        if description.speech is None:
            raise fxlower.ProgramFileError(f"the description of {description.name} says nothing of speech")
        self.description, self._speech = description, description.speech
        self.engine = Engine(program, description, tokenizer_of(description), context, parallel)

    def transcribe(self, sound: Audio | Samples, language: str | None = None) -> str:
        """Takes a path, an open binary file, or one channel of samples at the model's rate, from -1 to 1.

        `language` is a code such as "en". By default it is detected in each part.
        """
        return "".join(self.parts(sound, language)).strip()

    def parts(self, sound: Audio | Samples, language: str | None = None) -> Iterator[str]:
        """The text of each part in turn."""
        speech, answers = self._speech, collections.deque[Answer]()
        if language is not None and language not in (known := speech.languages or ["en"]):
            raise ValueError(f"the language {language!r} is not one of the model's: {', '.join(known)}")
        if isinstance(sound, np.ndarray) and not (
            sound.ndim == 1 and sound.dtype.kind == "f" and np.isfinite(sound).all()
        ):
            raise ValueError(f"samples must be one channel of finite floats, at {speech.sampling_rate} Hz")
        pieces = (
            [sound.astype(np.float32)] if isinstance(sound, np.ndarray) else audio.read(sound, speech.sampling_rate)
        )
        for window in audio.windows(pieces, speech.samples, speech.sampling_rate):
            answers.append(self._started(np.pad(window, (0, speech.samples - len(window))), language))
            if len(answers) == _WINDOWS_AT_ONCE:
                yield answers.popleft().text()
        while answers:
            yield answers.popleft().text()

    def warm_up(self) -> None:
        """Compiles the code for batches, which the first two simultaneous requests would otherwise wait for."""
        self.engine.warm_up()

    def _started(self, window: Samples, language: str | None) -> Answer:
        speech = self._speech
        languages = [token for code, token in speech.languages.items() if language in (None, code)]
        choices = [*([languages] if languages else []), *([each] for each in speech.after_language)]
        known = list(itertools.takewhile(lambda each: len(each) == 1, choices))
        prompt, choices = [speech.start, *(token for (token,) in known)], choices[len(known) :]

        def restrict(logits: Logits, count: int) -> Logits:
            """From a language that is to be detected on, the model chooses its own prompt among the tokens allowed."""
            if count < len(choices):
                return np.where(np.isin(np.arange(len(logits)), choices[count]), logits, -np.inf)
            logits[speech.banned + speech.banned_at_first * (count == len(choices))] = -np.inf
            return logits

        def submit(deliver: Deliver) -> Request:
            self.engine.submit(request := Request(prompt, Sampling(temperature=0), deliver, window, restrict))
            return request

        return Answer(submit)
