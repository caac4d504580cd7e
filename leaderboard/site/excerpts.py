"""The audio of a row's errors, cut to a length that a page can carry."""

import io
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import soundfile

from ..._utils.files import digest
from ...tasks import audio
from ...tasks.audio import SAMPLE_RATE
from ..record.summary import Mistake
from .output import SiteFolder

_EXCERPT_SECONDS = 15
_SEARCHED_SECONDS = 600


class Excerpt(NamedTuple):
    file: str
    """Its name in the site."""
    span_seconds: tuple[float, float] | None
    """Within the clip, unless it is the whole."""


def write_excerpt(folder: SiteFolder, mistake: Mistake, domain: str) -> Excerpt | None:
    """None if the audio that was scored is not at its path."""
    if not (key := re.fullmatch(r"(.+):(\d+):(\d+)", mistake["audio_key"])):
        return None
    path, start, end = mistake["path"], int(key[2]), int(key[3])
    size = min(end - start, _EXCERPT_SECONDS * SAMPLE_RATE)
    is_cut, first = size < end - start, start

    def encode() -> bytes:
        _check_content(path, key[1])
        encoded, wave = io.BytesIO(), audio.read(path, first, first + size)
        soundfile.write(encoded, wave, SAMPLE_RATE, format="MP3")
        return encoded.getvalue()

    try:
        if is_cut and domain == "singing":
            first += _most_sung_second(path, key[1], start, end) * SAMPLE_RATE
        name = f"audio/{digest([mistake['audio_key'], first])}.mp3"
        folder.write(name, encode, stamp="whole")
    except audio.AudioError:
        return None
    offset = (first - start) / SAMPLE_RATE
    return Excerpt(name, (offset, offset + _EXCERPT_SECONDS) if is_cut else None)


def _check_content(path: str, content: str) -> None:
    if audio.inspect(path).content != content:
        raise audio.AudioError(path, "it is not the audio that was scored")


@lru_cache(maxsize=1 << 12)  # rows tend to fail on the same songs
def _most_sung_second(path: str, content: str, start: int, end: int) -> int:
    """The second of a clip from which an excerpt holds most of what a voice seems to sing."""
    from ...tasks.vocals import FRAMES_PER_SECOND, LEVEL_EXPONENT, glide_and_level  # slow to import

    _check_content(path, content)
    wave = audio.read(path, start, min(end, start + _SEARCHED_SECONDS * SAMPLE_RATE))
    glide, level = glide_and_level(wave)
    frames = (glide * level**LEVEL_EXPONENT)[: len(wave) // SAMPLE_RATE * FRAMES_PER_SECOND]
    by_second = frames.reshape(-1, FRAMES_PER_SECOND).mean(axis=1)
    return int(np.convolve(by_second, np.ones(_EXCERPT_SECONDS), "valid").argmax())
