"""libsndfile and FFmpeg behind one interface: mono blocks at the file's own rate."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np
import soundfile

from ... import UserError
from .containers import MIN_PLACEHOLDER_BYTES, bytes_after_mp3, is_mp3
from .paths import missing_or_empty

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

_BLOCK_FRAMES = 1 << 18
_UNKNOWN_FRAMES = 1 << 62
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MP3_RESERVOIR_FRAMES = 32


class AudioError(UserError):
    """A file cannot be used as audio."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path}: {self.fault}. Replace the file or leave it out."


class _Sndfile:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self.rate: int = file.samplerate
        self.num_channels: int = file.channels
        self.lossless = file.subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
        self.header_seconds = file.frames / self.rate if file.frames < _UNKNOWN_FRAMES else 0.0

    def blocks(self, first_frame: int, num_frames: float) -> Iterator[np.ndarray]:
        if first_frame:
            self._file.seek(min(first_frame, self._file.frames))
        while num_frames > 0:
            block = self._file.read(int(min(num_frames, _BLOCK_FRAMES)), "float32", always_2d=True)
            if not len(block):
                return
            num_frames -= len(block)
            yield _mono(block.T)

    @property
    def is_truncated(self) -> bool:
        # libsndfile quietly shortens a file to what is there, and says so only in its log.
        sizes = r"(?:SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)"
        found = re.search(sizes, self._file.extra_info)
        return bool(found and int(found[2]) + 1 < int(found[1]) < MIN_PLACEHOLDER_BYTES)


def open_container(path: str) -> "InputContainer":
    import av

    # A playlist under an audio file's name must not make FFmpeg open a connection.
    return av.open(
        f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace"
    )


class _FFmpeg:
    lossless = is_truncated = False

    def __init__(self, path: str) -> None:
        import av

        self._container = open_container(path)
        if not self._container.streams.audio or not self._container.streams.audio[0].codec_context:
            self._container.close()
            raise AudioError(path, "it has no audio track that can be decoded")
        self._path, self._stream = path, self._container.streams.audio[0]
        # One for each layout, since a broadcast may switch between mono and stereo.
        self._to_float = defaultdict(functools.partial(av.AudioResampler, format="fltp"))
        self.rate: int = self._stream.rate
        self.num_channels: int = self._stream.channels
        # A raw stream's length is only FFmpeg's guess, and a video's may not be its sound's.
        is_raw = self._container.format.name in ("aac", "mp3", "amr")
        has_duration = not is_raw and len(self._container.streams) == 1
        self.header_seconds = (self._container.duration or 0) / 1e6 if has_duration else 0.0

    def blocks(self, first_frame: int, num_frames: float) -> Iterator[np.ndarray]:
        position = 0
        frames = self._frames()
        origin_seconds = None
        if (seek_frame := self._seek_frame(first_frame)) > 0:
            origin_seconds = next((frame.time for frame in frames), None) or 0.0
            seconds = origin_seconds + seek_frame / self.rate
            self._container.seek(int(seconds / (self._stream.time_base or 1)), stream=self._stream)
            frames = self._frames()
        for frame in frames:
            if frame.rate != self.rate:
                raise AudioError(self._path, "its sample rate changes midway, as in joined files")
            if origin_seconds is not None:
                position = round(((frame.time or 0.0) - origin_seconds) * self.rate)
                origin_seconds = None
                yield np.zeros(max(0, position - first_frame), np.float32)
            for converted in self._to_float[frame.layout.name].resample(frame):
                block = _mono(converted.to_ndarray())
                yield block[max(0, first_frame - position) :]
                position += len(block)
            if position >= first_frame + num_frames:
                return

    def _frames(self) -> Iterator["AudioFrame"]:
        is_raw_mp3 = self._container.format.name == "mp3"
        for packet in self._container.demux(self._stream):
            # Zeros after the stated audio are padding; within it, an unfinished download.
            is_zeros = is_raw_mp3 and packet.size and not any(memoryview(packet))
            if not (is_zeros and packet.size <= bytes_after_mp3(self._path)):
                yield from self._stream.decode(packet)

    def _seek_frame(self, first_frame: int) -> int:
        """Where decoding must start for `first_frame` to come out right."""
        if self._container.format.name == "mp3":  # a frame's bits may lie in those before it
            return first_frame - _MP3_RESERVOIR_FRAMES * (self._stream.frame_size or 1152)
        # After a seek, FLAC in Ogg can have timestamps that are a frame off.
        return 0 if self._container.format.name == "ogg" else first_frame

    def close(self) -> None:
        self._container.close()


def _mono(channels: np.ndarray) -> np.ndarray:
    if len(channels) == 1:
        return channels[0]
    # Row by row: numpy's mean over a short, interleaved axis is several times slower.
    return functools.reduce(np.add, channels) / len(channels)


@contextmanager
def open_audio(path: str) -> Iterator[_Sndfile | _FFmpeg]:
    """Open with libsndfile, or with FFmpeg if libsndfile cannot read all of the file."""
    if fault := missing_or_empty(path):
        raise AudioError(path, fault)
    if (file := _open_sndfile(path)) is not None:
        with file, as_audio_error(path, soundfile.LibsndfileError):
            _check_rate(path, file.samplerate)
            yield _Sndfile(file)
    else:
        import av

        with as_audio_error(path, av.FFmpegError), closing(_FFmpeg(path)) as decoder:
            _check_rate(path, decoder.rate)
            yield decoder


def _open_sndfile(path: str) -> soundfile.SoundFile | None:
    try:
        # libsndfile ends an MP3 where its first frames suggest, and prints warnings about it.
        file = None if is_mp3(path) else soundfile.SoundFile(path)
    except (soundfile.LibsndfileError, TypeError, OSError):
        return None
    # It cannot seek in GSM, and takes a streamed WAV's size of 0 at its word.
    if file is not None and (file.format == "MP3" or not file.seekable() or not file.frames):
        file.close()
        return None
    return file


def _check_rate(path: str, rate: int) -> None:
    if not rate:
        raise AudioError(path, "it cannot be decoded (its header is incomplete)")
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise AudioError(path, f"its header gives a sample rate of {rate:,} Hz")


@contextmanager
def as_audio_error(path: str, library_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except library_error as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise AudioError(path, f"it cannot be decoded ({str(reason).rstrip('.')})") from error
