"""Any common audio file as 16 kHz mono float32, whole or in part, in bounded memory."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import xxhash

from .. import UserError

SAMPLE_RATE = 16_000
SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".opus", ".ogg", ".oga", ".m4a", ".mp4", ".aac", ".webm", ".mka"}
    | {".aif", ".aiff", ".au", ".caf", ".sph", ".wma", ".amr"}
)
_BLOCK_FRAMES = 1 << 18
_OGG_PAGE_BYTES = 1 << 16
# Lossy decoders and the resampler need this much context to settle on either side of a span.
_CONTEXT_SECONDS = 0.25


class AudioError(UserError):
    """A file cannot be used as audio."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path}: {self.fault}. Replace the file or leave it out."


class AudioInfo(NamedTuple):
    content: str
    """A fingerprint of the audio that is the same on every machine."""
    num_samples: int


def read(path: str | Path, start_sample: int = 0, end_sample: int | None = None) -> np.ndarray:
    """Samples `start_sample:end_sample` at 16 kHz, decoding little more than that span."""
    with _open(str(path)) as decoder:
        rate = decoder.rate
        context = 0 if decoder.lossless and rate == SAMPLE_RATE else _CONTEXT_SECONDS * SAMPLE_RATE
        # Start where both sample grids meet, so that a span is a slice of the whole file.
        grid = SAMPLE_RATE // math.gcd(rate, SAMPLE_RATE)
        first_sample = max(0, int(start_sample - context)) // grid * grid
        first_frame = first_sample * rate // SAMPLE_RATE
        num_frames = math.inf
        if end_sample is not None:
            num_frames = math.ceil((end_sample + context - first_sample) * rate / SAMPLE_RATE)
        wave = np.concatenate([np.zeros(0, np.float32), *decoder.blocks(first_frame, num_frames)])
    if rate != SAMPLE_RATE:
        wave = soxr.resample(wave, rate, SAMPLE_RATE)
    wave = wave[start_sample - first_sample :]
    if end_sample is None:
        return wave
    shortfall = end_sample - start_sample - len(wave)
    if shortfall > _CONTEXT_SECONDS * SAMPLE_RATE:
        raise AudioError(str(path), f"it ends before {end_sample / SAMPLE_RATE:.2f} s")
    # Container timestamps are rounded, so a span at the very end can come a few samples short.
    return np.pad(wave, (0, shortfall)) if shortfall > 0 else wave[: end_sample - start_sample]


def inspect(path: str | Path) -> AudioInfo:
    """Decode a whole file once: headers misstate lengths and hide damage."""
    path = str(path)
    with _open(path) as decoder:
        samples_hash, num_frames = xxhash.xxh3_128(str(decoder.rate).encode()), 0
        for block in decoder.blocks(0, math.inf):
            if not np.isfinite(block).all():
                raise AudioError(path, "it holds NaN or infinite samples")
            samples_hash.update(block.tobytes())
            num_frames += len(block)
        if num_frames == 0:
            raise AudioError(path, "it holds no samples")
        if decoder.is_truncated(num_frames):
            raise AudioError(path, "it is cut short, as by an unfinished copy or download")
    if _joins_ogg_streams(path):
        raise AudioError(path, "it is several Ogg files joined, of which only one would be read")
    if decoder.lossless:
        content = samples_hash.hexdigest()
    else:
        # Lossy decoders round differently from one version to the next; the bytes do not.
        with Path(path).open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return AudioInfo(content, max(1, round(num_frames * SAMPLE_RATE / decoder.rate)))


def _joins_ogg_streams(path: str) -> bool:
    """Whether an Ogg file's last page belongs to a stream that was not there at its start."""
    with Path(path).open("rb") as file:
        head = file.read(_OGG_PAGE_BYTES)
        if not head.startswith(b"OggS"):
            return False
        file.seek(max(0, file.seek(0, 2) - _OGG_PAGE_BYTES))
        tail = file.read()
    serial = re.compile(rb"OggS\0.{9}(.{4})", re.DOTALL)
    opening = itertools.takewhile(lambda page: page[0][5] & 2, serial.finditer(head))
    return not set(serial.findall(tail)[-1:]) <= {page[1] for page in opening}


class _Sndfile:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self.rate: int = file.samplerate
        self.lossless = file.subtype.startswith(("PCM", "FLOAT", "DOUBLE"))

    def blocks(self, first_frame: int, num_frames: float) -> Iterator[np.ndarray]:
        if first_frame:
            self._file.seek(min(first_frame, self._file.frames))
        while num_frames > 0:
            block = self._file.read(int(min(num_frames, _BLOCK_FRAMES)), "float32", always_2d=True)
            if not len(block):
                return
            num_frames -= len(block)
            yield _mono(block.T)

    def is_truncated(self, decoded_frames: int) -> bool:
        # libsndfile quietly shortens a file to what is there, and says so only in its log.
        log = self._file.extra_info
        if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log):
            declared, present = map(int, sizes.groups())
            is_placeholder = declared >= 0x7FFF0000  # written by programs that stream to a pipe
            return declared > present + 1 and not is_placeholder
        ends_inside_a_page = "lacks an end-of-stream" in log and "Junk after the last page" in log
        return ends_inside_a_page or decoded_frames < self._file.frames - self.rate


class _FFmpeg:
    lossless = False

    def __init__(self, path: str) -> None:
        import av

        # A playlist under an audio file's name must not make FFmpeg open a connection.
        self._container = av.open(f"file:{path}", options={"protocol_whitelist": "file"})
        if not self._container.streams.audio:
            self._container.close()
            raise AudioError(path, "it has no audio track")
        self._stream = self._container.streams.audio[0]
        self._to_float = av.AudioResampler(format="fltp")
        self.rate: int = self._stream.rate

    def blocks(self, first_frame: int, num_frames: float) -> Iterator[np.ndarray]:
        position = 0
        frames = self._container.decode(self._stream)
        origin_seconds = None
        if first_frame:
            origin_seconds = next(frames).time or 0.0
            seconds = origin_seconds + first_frame / self.rate
            self._container.seek(int(seconds / (self._stream.time_base or 1)), stream=self._stream)
            frames = self._container.decode(self._stream)
        for frame in frames:
            if origin_seconds is not None:
                position = round(((frame.time or 0.0) - origin_seconds) * self.rate)
                origin_seconds = None
                yield np.zeros(max(0, position - first_frame), np.float32)
            for converted in self._to_float.resample(frame):
                block = _mono(converted.to_ndarray())
                yield block[max(0, first_frame - position) :]
                position += len(block)
            if position >= first_frame + num_frames:
                return

    def is_truncated(self, decoded_frames: int) -> bool:
        # A raw stream's length is only FFmpeg's guess from the bit rate, unless an MP3 has an
        # encoder's header, which also delays its start.
        is_raw = self._container.format.name in ("aac", "mp3", "amr")
        states_length = not is_raw or bool(self._stream.start_time)
        alone = len(self._container.streams) == 1
        declared_seconds = (self._container.duration or 0) / 1e6
        return states_length and alone and decoded_frames / self.rate < declared_seconds - 1

    def close(self) -> None:
        self._container.close()


def _mono(channels: np.ndarray) -> np.ndarray:
    if len(channels) == 1:
        return channels[0]
    # Row by row: numpy's mean over a short, interleaved axis is several times slower.
    return functools.reduce(np.add, channels) / len(channels)


@contextmanager
def _open(path: str) -> Iterator[_Sndfile | _FFmpeg]:
    """Open with libsndfile, or with FFmpeg for what that cannot read, or not whole."""
    if not Path(path).is_file():
        raise AudioError(path, "there is no such file")
    try:
        file = soundfile.SoundFile(path)
    except (soundfile.LibsndfileError, TypeError):
        file = None
    # libsndfile ends an MP3 where its first frames suggest, and cannot seek in GSM.
    if file is not None and (file.format == "MP3" or not file.seekable()):
        file.close()
        file = None
    if file is not None:
        with file, _faults_named(path, soundfile.LibsndfileError):
            yield _Sndfile(file)
    else:
        import av

        with _faults_named(path, av.FFmpegError):
            decoder = _FFmpeg(path)
            try:
                yield decoder
            finally:
                decoder.close()


@contextmanager
def _faults_named(path: str, library_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except library_error as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise AudioError(path, f"it cannot be decoded ({str(reason).rstrip('.')})") from error
