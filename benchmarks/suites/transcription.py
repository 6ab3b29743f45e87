"""Whisper-base on synthesised speech, decoded greedily, beside faster-whisper at the same precision."""

import difflib
from functools import partial

import torch
import transformers

from benchmarks import contenders, measure, peers, servers
from benchmarks.report import Table
from benchmarks.suites.jobs import SENTENCE, speech
from fxlower import tasks
from fxlower.tasks import audio

MODEL = "openai/whisper-base"
RIVALS = {"exact": "float32", "int8": "int8"}
STORY = """People counted with stones long before they could write. Later they built machines with wheels, which could
add and subtract. The first electronic computers filled whole rooms, and needed many people to keep them running.
Today a telephone is faster than all of them together. Most of its time is spent waiting for memory, and not on
arithmetic. A good program therefore reads each number once, and does as much as it can with it. That is easy to say,
and hard to do. Many students learn this only after they have measured their own work. The results are often a
surprise to them. It is wise to measure again after every change, and to write down what was found."""
RATE, WINDOW_SECONDS = 16000, 30


def rival(compute_type: str) -> peers.Runner:
    import ctranslate2
    import faster_whisper

    if not (folder := peers.kept_files() / "whisper-base-ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(str(folder))
    model = faster_whisper.WhisperModel(str(folder), compute_type=compute_type, cpu_threads=torch.get_num_threads())
    settings = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda sound: "".join(each.text for each in model.transcribe(sound, **settings)[0]).strip()


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    runners, table = {}, Table("From samples to text")
    for name in names:
        precision = contenders.options_of(name).get("precision", "exact")
        transcriber = tasks.load(servers.converted_file(MODEL, precision), threads=torch.get_num_threads())
        runners[name] = partial(transcriber.transcribe, language="en")
        if kind := RIVALS.get(precision):
            runners[f"faster-whisper {kind}"] = rival(kind)
    pipeline = transformers.pipeline("automatic-speech-recognition", MODEL)
    for sound in map(speech, (SENTENCE, " ".join(STORY.split()))):
        windows = audio.windows([sound], WINDOW_SECONDS * RATE, RATE)
        parts = (pipeline(each, generate_kwargs={"language": "en", "num_beams": 1})["text"] for each in windows)
        wanted, texts = "".join(parts).split(), {name: each(sound).split() for name, each in runners.items()}
        times = measure.interleave({name: partial(each, sound) for name, each in runners.items()}, rounds)
        table.rows += (
            {
                "seconds of speech": len(sound) / RATE,
                "contender": name,
                "ms": 1e3 * times[name],
                "words as transformers'": difflib.SequenceMatcher(None, words, wanted, autojunk=False).ratio(),
            }
            for name, words in texts.items()
        )
    return [table]
