"""Reads sound of any length, a window at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | BinaryIO

_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,mp4,m4a,matroska,webm,asf,amr,avi,mpeg,mpegts"
"""Playlists are left out, since they would have other files and addresses opened."""
_SEARCHED_SHARE = 1 / 5
"""The share of a window, at its end, that is searched for the quietest place to cut it."""
_QUIET_SECONDS = 0.2


def read(audio: Audio, rate: int) -> Iterator[Samples]:
    """A file's first audio stream as one channel at that rate, in short pieces."""
    import av

    if isinstance(audio, str | os.PathLike):
        with open(audio, "rb") as file:
            yield from read(file, rate)
        return
    try:
        with av.open(audio, "r", options={"format_whitelist": _FORMATS}) as container:
            if not container.streams.audio:
                raise ValueError("the file has no sound")
            resampler = av.AudioResampler("s16", "mono", rate)  # Only for integers is a mix of channels their mean.
            for frame in itertools.chain(container.decode(audio=0), [None]):
                yield from (each.to_ndarray()[0].astype(np.float32) / 2**15 for each in resampler.resample(frame))
    except av.FFmpegError as error:
        raise ValueError(f"the audio cannot be read: {error.strerror}") from error


def windows(pieces: Iterable[Samples], length: int, rate: int) -> Iterator[Samples]:
    """Consecutive parts of at most that length. Each ends in a pause if there is one, so that no word is cut."""
    held, count = list[Samples](), 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count > length:
            sound = np.concatenate(held)
            end = _quietest(sound[:length], int(_QUIET_SECONDS * rate))
            yield sound[:end]
            held, count = [sound[end:]], count - end
    if count:
        yield np.concatenate(held)


def _quietest(sound: Samples, width: int) -> int:
    start = int(len(sound) * (1 - _SEARCHED_SHARE))
    energy = np.square(sound[start:], dtype=np.float64).cumsum()
    return start + int((energy[width:] - energy[:-width]).argmin()) + width // 2
