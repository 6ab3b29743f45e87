"""Whisper against transformers. The recording was synthesised with eSpeak NG."""

import io
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import transformers

from fxlower import tasks
from fxlower.tasks import audio
from fxlower.tasks.conversion import convert
from tests.tasks.serving import served

NAME, SPEECH, RATE = "openai/whisper-tiny", Path(__file__).parent / "fixtures" / "speech.ogg", 16000


def samples_of(file):
    return np.concatenate(list(audio.read(file, RATE)))


def encoded(sound, form, codec, rate, layout):
    frame, file = av.AudioFrame.from_ndarray((sound[None] * 32767).astype(np.int16), "s16", "mono"), io.BytesIO()
    frame.rate = RATE
    with av.open(file, "w", form) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "how",
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_f32le", 44100, "stereo"),
        ("flac", "flac", 48000, "5.1"),
        ("mp3", "mp3", 22050, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
    ],
)
def test_formats_rates_and_channels(how):
    tone = np.sin(np.arange(RATE) * 2 * np.pi * 440 / RATE) / 2
    sound = samples_of(encoded(tone, *how))
    assert abs(len(sound) - RATE) < RATE / 10
    assert np.abs(np.fft.rfft(sound, RATE)).argmax() == 440
    assert 0.1 < np.abs(sound).max() < 0.6


def test_a_tag_that_is_not_utf8():
    plain = encoded(np.zeros(RATE), "wav", "pcm_s16le", RATE, "mono").getvalue()
    assert b"Lavf" in plain
    assert len(samples_of(io.BytesIO(plain.replace(b"Lavf", b"caf\xe9")))) == RATE


@pytest.mark.parametrize("content", [b"", b"not a sound", b"ffconcat version 1.0\nfile speech.ogg\n"])
def test_what_is_no_recording(content, monkeypatch):
    monkeypatch.chdir(SPEECH.parent)
    with pytest.raises(ValueError, match="cannot be read"):
        samples_of(io.BytesIO(content))


def test_whisper(tmp_path):
    convert(NAME, path := tmp_path / "model.fxl")
    processor, sound = transformers.AutoProcessor.from_pretrained(NAME), samples_of(SPEECH)
    features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
    tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME).generate(features)
    wanted = processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert "the park" in wanted
    transcriber = tasks.load(path)
    assert transcriber.transcribe(SPEECH) == wanted
    padded = np.pad(sound, (0, 27 * RATE - len(sound)))
    assert transcriber.transcribe(np.tile(padded, 2)[: 36 * RATE], "en").count("the park") == 2
    assert transcriber.transcribe(sound[:0]) == ""
    with served(path) as client:
        assert client.audio.transcriptions.create(model="", file=SPEECH, language="en").text == wanted
        for bad in ({"file": b"noise"}, {"file": SPEECH, "language": "xx"}, {"file": SPEECH, "response_format": "srt"}):
            with pytest.raises(openai.BadRequestError):
                client.audio.transcriptions.create(model="", **bad)
