"""Reads any common audio file, whole or in part, as 16 kHz mono float32."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ..limits import MAX_FILE_HOURS
from . import sound
from .containers import TRUNCATED, chain, container_fault
from .decoders import Decoder, channel_weights, mono, open_audio
from .errors import AudioError, as_audio_error
from .paths import file_of, missing_or_empty
from .paths import with_channel as with_channel
from .sketch import Sketcher
from .spans import SAMPLE_RATE as SAMPLE_RATE
from .spans import read_spans

SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".opus", ".ogg", ".oga", ".m4a", ".mp4", ".aac", ".webm", ".mka"}
    | {".aif", ".aiff", ".au", ".caf", ".sph", ".wma", ".amr"}
)
_MAX_PEAK = 1000
_LENGTH_TOLERANCE_SECONDS = 1


class AudioInfo(NamedTuple):
    content: str
    """A fingerprint of the audio that is the same on every machine."""
    num_samples: int
    lost_seconds: float = 0.0
    """How much audio could not be decoded, because of damage."""
    sketch: bytes = b""
    """From a `Sketcher`. The index stores it apart."""


def read(path: str | Path, start_sample: int = 0, end_sample: int | None = None) -> np.ndarray:
    """Samples `start_sample:end_sample` at 16 kHz, decoding little more than that span."""
    end = None if end_sample is None else int(end_sample)
    return read_spans(str(path), [(int(start_sample), end)])[0]


def seconds_of(num_samples: float) -> float:
    """To the millisecond."""
    return round(float(num_samples) / SAMPLE_RATE, 3)


def num_channels(path: str) -> int:
    """How many channels the file's header states."""
    with open_audio(file_of(path)) as decoder:
        return decoder.num_channels


def pieces(path: str | Path, start_sample: int, end_sample: int) -> Iterator[np.ndarray]:
    """A span in pieces of 5 s, each decoded when it is asked for."""
    step = 5 * SAMPLE_RATE
    for start in range(start_sample, end_sample, step):
        yield read(path, start, min(end_sample, start + step))


def is_silent(path: str | Path, start_sample: int, end_sample: int) -> bool:
    return all(map(sound.is_silent, pieces(path, start_sample, end_sample)))


def inspect(path: str | Path) -> AudioInfo:
    """Decode a whole file to get its fingerprint and true length, or raise `AudioError`."""
    path, file = str(path), file_of(str(path))
    if fault := missing_or_empty(path):
        raise AudioError(path, fault)
    with as_audio_error(path, OSError):
        if fault := container_fault(file):
            raise AudioError(path, fault)
    with open_audio(file) as decoder:
        _check_length(path, decoder.header_seconds)
        weights = channel_weights(path, decoder)
        samples_hash, num_frames = xxhash.xxh3_128(str(decoder.rate).encode()), 0
        sketcher = Sketcher(decoder.rate)
        for channels in decoder.blocks(0, math.inf):
            block = mono(channels, weights)
            samples_hash.update(block.tobytes())
            num_frames += len(block)
            if fault := sample_fault(block):
                raise AudioError(path, fault)
            _check_length(path, num_frames / decoder.rate)
            sketcher.add(block)
        if num_frames == 0:
            raise AudioError(path, "it holds no samples")
        missing_seconds = decoder.header_seconds - num_frames / decoder.rate
        # A cut in Ogg shows in its container, so what else it lacks at its end is damage.
        is_short = missing_seconds > _LENGTH_TOLERANCE_SECONDS and chain(file).is_plain
        if decoder.is_truncated or is_short:
            raise AudioError(path, TRUNCATED)
    lost_seconds = decoder.lost_seconds + (max(0, missing_seconds) if decoder.is_mended else 0)
    if lost_seconds > decoder.decoded_seconds:
        raise AudioError(path, "most of it is damaged and cannot be decoded")
    content = samples_hash.hexdigest() if decoder.lossless else _hash_bytes(file, decoder, weights)
    num_samples = max(1, round(num_frames * SAMPLE_RATE / decoder.rate))
    return AudioInfo(content, num_samples, round(lost_seconds, 3), sketcher.to_bytes())


def infos_or_errors(paths: Iterable[str]) -> list[AudioInfo | AudioError]:
    outcomes = []
    for path in paths:
        try:
            outcomes.append(inspect(path))
        except AudioError as error:
            outcomes.append(error.with_traceback(None))
    return outcomes


def _hash_bytes(file: str, decoder: Decoder, weights: np.ndarray | None) -> str:
    """Lossy decoders round differently from one version to the next; the bytes do not."""
    with Path(file).open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256")
    if decoder.track or decoder.is_mended or weights is not None:
        mix = b"" if weights is None else weights.astype("<f4").tobytes()
        digest.update(f"track {decoder.track}, mended {decoder.is_mended}".encode() + mix)
    return digest.hexdigest()[:32]


def _check_length(path: str, seconds: float) -> None:
    if seconds > MAX_FILE_HOURS * 3600:
        raise AudioError(path, f"it lasts over {MAX_FILE_HOURS} hours, which is the limit")


def sample_fault(samples: np.ndarray) -> str | None:
    peak = np.abs(samples).max(initial=0)
    if not np.isfinite(peak):
        return "it holds NaN or infinite samples"
    return f"its samples reach {peak:g}, where full scale is 1" if peak > _MAX_PEAK else None
