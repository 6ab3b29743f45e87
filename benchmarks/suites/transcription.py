"""Whisper-base on synthesised speech, decoded greedily, beside faster-whisper at the same precision."""

from functools import partial

import numpy as np
import torch
import transformers

from benchmarks import contenders, measure, peers, servers
from benchmarks.report import Table
from benchmarks.suites.jobs import speech
from fxlower import tasks

MODEL = "openai/whisper-base"
RIVALS = {"exact": "float32", "int8": "int8"}
SENTENCES = 1, 12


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
    sentence = pipeline(speech(), generate_kwargs={"language": "en", "num_beams": 1})["text"].strip()
    for count in SENTENCES:
        sound = np.tile(speech(), count)
        texts = {name: each(sound) for name, each in runners.items()}
        times = measure.interleave({name: partial(each, sound) for name, each in runners.items()}, rounds)
        table.rows += (
            {
                "seconds of speech": len(sound) / 16000,
                "contender": name,
                "ms": 1e3 * times[name],
                "words": len(text.split()),
                "begins as transformers'": text.startswith(sentence),
            }
            for name, text in texts.items()
        )
    return [table]
