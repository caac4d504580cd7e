"""Slingua: YouTube songs in 13 languages, as its own download scripts leave them."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from ..manifest.corpus import Listing
from .common import Row, files_under, length_seconds, make_listing, numbered_lines
from .slingua_vocals import vocal_spans

LAYOUT = "train_videoid.txt, eval_videoid.txt and labels.txt"
_SEGMENT_SECONDS = 60
_SHORTEST_TAIL_SECONDS = 30
_VIDEO = r"[A-Za-z0-9_-]{11}"
_VIDEO_LIST = (_VIDEO, "an 11-character video id")
_SEGMENT_LIST = (rf"{_VIDEO}_16k_\d+", "a segment name (<video id>_16k_<number>)")


class Entry(NamedTuple):
    name: str
    language: str
    origin: str

    @property
    def video(self) -> str:
        return self.name[:11]  # ids may hold `_` anywhere

    @property
    def video_file_stem(self) -> str:
        return f"{self.video}_16k"


class Lists(NamedTuple):
    train: list[Entry]
    evaluation: list[Entry]
    segments: list[Entry]
    """The corrected labels, which overrule the language of a segment's video."""


def fits(folder: Path) -> bool:
    return (folder / "train_videoid.txt").is_file()


def read(folder: Path, files: Path, vocal_threshold: float) -> Listing:
    lists, on_disk = read_lists(folder), audio_on_disk(folder, files)
    if not on_disk:
        raise UserError(
            f"{folder} has Slingua's lists but no audio under data/train or data/eval. "
            "Get it with `lidbench data prepare slingua SOURCE --out DIR --download`."
        )
    rows = [
        _row(song, "train", on_disk[song.video_file_stem])
        for song in lists.train
        if song.video_file_stem in on_disk
    ]
    excluded = Counter({"training videos not on disk": len(lists.train) - len(rows)})
    labelled = {segment.video for segment in lists.segments}
    excluded["evaluation videos with no labelled segment"] = len(
        {video.name for video in lists.evaluation} - labelled
    )
    rows += _segment_rows(lists.segments, on_disk, excluded)
    listing = make_listing("slingua", rows, folder, official=True, excluded=excluded)

    vocals = vocal_spans(folder, {song.name for song in lists.train}, vocal_threshold)
    return replace(listing, rows=listing.rows.join(vocals, "id", "left", maintain_order="left"))


def read_lists(folder: Path) -> Lists:
    return Lists(
        _read_list(folder / "train_videoid.txt", *_VIDEO_LIST),
        _read_list(folder / "eval_videoid.txt", *_VIDEO_LIST),
        _read_list(folder / "labels.txt", *_SEGMENT_LIST),
    )


def download_folder(files: Path) -> Path:
    return files / "slingua"


def audio_on_disk(folder: Path, files: Path) -> dict[str, str]:
    """Each audio file's path by its stem. Folders are ignored, as they may name wrong labels."""
    roots = (download_folder(files), folder, folder / "data")
    paths = (p for root in roots for s in ("train", "eval") for p in sorted(files_under(root / s)))
    return {path[path.rfind("/") + 1 : path.rfind(".")]: path for path in paths}


def _read_list(path: Path, name_pattern: str, expected: str) -> list[Entry]:
    pattern = re.compile(rf'"?({name_pattern})"?[\s,;|]+"?([A-Za-z][\w-]*)"?[\s,;|]*')
    entries, malformed = [], []
    for origin, line in numbered_lines(path, path.parent):
        if match := pattern.fullmatch(line.strip()):
            entries.append(Entry(match[1], match[2], origin))
        elif re.search(r"\w", line):  # spreadsheets save an empty row as bare separators
            malformed.append(f"{origin}: {line[:60]}")
    if malformed:
        raise UserError.listing(
            f"These lines are not {expected} followed by a language code",
            malformed,
            "Correct or delete them. The lists have no header.",
        )
    return entries


def _segment_rows(
    segments: list[Entry], on_disk: dict[str, str], excluded: Counter[str]
) -> list[Row]:
    """Spans of the whole video while it is there, else the files that eval_split.py cut."""
    uncut_videos = {segment.video_file_stem for segment in segments} & on_disk.keys()
    seconds = {name: length_seconds(on_disk[name]) for name in uncut_videos}
    rows, missing = [], []
    for segment in segments:
        if segment.video_file_stem in uncut_videos:
            start = float(segment.name.rpartition("_")[2]) * _SEGMENT_SECONDS
            end = min(start + _SEGMENT_SECONDS, seconds[segment.video_file_stem])
            if end - start > _SHORTEST_TAIL_SECONDS:
                rows.append(_row(segment, "test", on_disk[segment.video_file_stem], start, end))
            else:
                excluded["evaluation segments past the end of their video"] += 1
        elif segment.name in on_disk:
            rows.append(_row(segment, "test", on_disk[segment.name]))
        else:
            missing.append(segment.video)
    excluded["evaluation videos not on disk"] = len(set(missing) - {r["speaker"] for r in rows})
    excluded["evaluation segments not on disk"] = len(missing)
    return rows


def _row(
    entry: Entry, split: str, path: str, start: float | None = None, end: float | None = None
) -> Row:
    return {
        "id": entry.name,
        "path": path,
        "language": entry.language,
        "split": split,
        "speaker": entry.video,
        "start": start,
        "end": end,
        "origin": entry.origin,
    }
