"""Download the Slingua videos that are not on disk yet, as 16 kHz audio."""

import logging
import shutil
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ... import UserError
from ..._utils.files import atomic, write_json
from ..._utils.progress import duration, progress, say, say_once
from .. import audio
from . import slingua
from .common import read_state

VIDEO_URL = "https://www.youtube.com/watch?v={}"
_PEAK = 10 ** (-5 / 20)  # the publisher normalises to -5 dBFS
# YouTube blocks a guest who asks for more.
_VIDEOS_PER_HOUR = 300
_RUNTIMES = ("deno", "node")
_INSTALL = 'Run: pip install "yt-dlp[default,deno]"'
_BLOCK_SAMPLES = 600 * audio.SAMPLE_RATE
# So many new failures in a row mean that the connection is at fault, not the videos.
_MAX_FAILURES_IN_A_ROW = 50


def download_missing(source: Path, files: Path) -> None:
    """Download videos into `files`. A second call continues, and retries those that failed."""
    if find_spec("yt_dlp") is None:
        raise UserError(f"Downloading Slingua needs yt-dlp. {_INSTALL}")
    targets = _missing_videos(source, files)
    log = slingua.download_folder(files) / "failures.json"
    earlier = read_state(log)
    failures = {video: reason for video, reason in earlier.items() if video in targets}
    videos = sorted(targets, key=lambda video: video in earlier)
    if videos:
        _check_javascript()
        hours = len(videos) / _VIDEOS_PER_HOUR
        say(f"At {_VIDEOS_PER_HOUR} videos an hour, this takes at least {duration(3600 * hours)}.")
    in_a_row, next_start, logger = 0, 0.0, _Warnings("yt-dlp")
    try:
        with progress("Downloading Slingua", len(videos)) as advance:
            for video in videos:
                time.sleep(max(0.0, next_start - time.monotonic()))
                next_start = time.monotonic() + 3600 / _VIDEOS_PER_HOUR
                reason = _download(video, targets[video], logger)
                advance(1)
                failures.pop(video, None)
                if reason:
                    failures[video] = reason
                in_a_row = in_a_row + 1 if reason and video not in earlier else 0
                if in_a_row == _MAX_FAILURES_IN_A_ROW:
                    raise UserError(
                        f"{in_a_row} videos in a row failed, the last with: {reason}\n"
                        "Check the connection, update yt-dlp and repeat the command to continue."
                    )
    finally:
        write_json(log, failures)
    say(f"Downloaded {len(videos) - len(failures):,} of {len(videos):,} missing videos.")
    if failures:
        say(f"The reasons for the rest are in {log}.")


def _check_javascript() -> None:
    """Without it yt-dlp only warns, and YouTube withholds some or all of a video's formats."""
    import yt_dlp.globals  # pyright: ignore[reportMissingImports] - the stubs lack it

    if find_spec("yt_dlp_ejs") is None:
        raise UserError(f"For YouTube, yt-dlp needs its default extra. {_INSTALL}")
    runtimes = (yt_dlp.globals.supported_js_runtimes.value[name]().info for name in _RUNTIMES)
    if not any(runtime and runtime.supported for runtime in runtimes):
        raise UserError(
            "For YouTube, yt-dlp needs a JavaScript runtime, and finds no Deno or Node.js that is "
            f"new enough. {_INSTALL}"
        )


class _Warnings(logging.Logger):
    """Says each of yt-dlp's warnings once. Its errors are kept as the reasons for failures."""

    def handle(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            say_once(f"{self.name}: {record.getMessage()}")


def _missing_videos(source: Path, files: Path) -> dict[str, Path]:
    """Each missing video's target path. Evaluation videos without labels are not needed."""
    lists, on_disk = slingua.read_lists(source), slingua.audio_on_disk(source, files)
    return {
        entry.video: slingua.download_folder(files) / split / f"{entry.video_file_stem}.wav"
        for split, entries in (("eval", lists.segments), ("train", lists.train))
        for entry in entries
        if entry.video_file_stem not in on_disk and entry.name not in on_disk
    }


def _download(video: str, target: Path, logger: logging.Logger) -> str | None:
    """Download a video to `target`. Returns the error message if that fails."""
    from yt_dlp import YoutubeDL
    from yt_dlp.utils import DownloadError

    # An interrupted transfer stays in this hidden folder, where yt-dlp continues it.
    unfinished = target.with_name(f".{video}")
    options: Any = {
        "format": "bestaudio/best",
        "paths": {"home": str(unfinished)},
        "outtmpl": "original.%(ext)s",
        "noplaylist": True,
        "fixup": "never",
        "retries": 3,
        "logger": logger,
        "js_runtimes": {name: {} for name in _RUNTIMES},
        "color": "no_color",
    }
    reason = None
    try:
        with YoutubeDL(options) as downloader:
            info = downloader.extract_info(VIDEO_URL.format(video))
            _convert(downloader.prepare_filename(info), target)
    except DownloadError as error:
        return str(error).removeprefix("ERROR: ")
    except audio.AudioError as error:
        reason = error.fault
    shutil.rmtree(unfinished, ignore_errors=True)
    return reason


def _convert(original: str, target: Path) -> None:
    # In blocks, since some videos last hours and would fill memory at their own sample rate.
    num_samples = audio.inspect(original).num_samples
    blocks = [
        audio.read(original, start, min(start + _BLOCK_SAMPLES, num_samples))
        for start in range(0, num_samples, _BLOCK_SAMPLES)
    ]
    peak = max(float(np.abs(block).max()) for block in blocks)
    with (
        atomic(target) as scratch,
        soundfile.SoundFile(scratch, "w", audio.SAMPLE_RATE, 1, "PCM_16", format="WAV") as file,
    ):
        for block in blocks:
            file.write(block * (_PEAK / peak) if peak else block)
