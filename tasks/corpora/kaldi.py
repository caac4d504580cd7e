"""Kaldi data folders: one, or one for each split."""

import functools
import re
from collections import Counter
from os.path import expanduser
from pathlib import Path

from ... import UserError
from .. import audio
from ..audio.paths import per_file, split_channel
from ..manifest import labels
from ..manifest.corpus import Listing
from . import pipes
from .common import Row, folders_containing, make_listing, split_names
from .kaldi_tables import Line, Table, add_labels, label_tables, read_table, refuse

LAYOUT = "wav.scp and utt2lang, directly or in a folder for each split"
_LANGUAGE_TAG = re.compile(r"\[([\w-]+)\]\s*(.*)")
_SOUNDS = ("sil", "spn", "nsn", "unk")  # Kaldi's marks, which are also codes of small languages


def fits(folder: Path) -> bool:
    return bool(_data_folders(folder))


def read(folder: Path, files: Path) -> Listing:
    parts = _data_folders(folder)
    if len({part.parent for part in parts}) > 1:
        raise UserError.listing(
            f"{folder} has Kaldi folders in several places",
            [str(part) for part in parts],
            "Name the folder whose subfolders are the splits.",
        )
    splits = split_names((part.name for part in parts), folder)
    rows: list[Row] = []
    excluded: Counter[str] = Counter()
    notes: list[str] = []
    for part in parts:
        if part.name in splits:
            own = _rows(part, folder, excluded, notes)
            rows += [row | {"split": splits[part.name] or row.get("split")} for row in own]
        else:
            excluded["further training folders"] += 1
    return make_listing(folder.name, rows, folder, excluded=excluded, notes=notes)


def _data_folders(root: Path) -> list[Path]:
    return folders_containing(root, ["wav.scp"], max_depth=2)


def _rows(folder: Path, root: Path, excluded: Counter[str], notes: list[str]) -> list[Row]:
    scp, segments, texts = (read_table(folder / n, root) for n in ("wav.scp", "segments", "text"))
    paths = _audio_paths(scp, folder, root)
    if segments:
        rows = _segment_rows(segments, scp, paths)
    else:
        rows = [
            {"id": key, "path": paths[key], "origin": line.origin, "recording": key}
            for key, line in scp.items()
        ]
    recordings = [row.pop("recording") for row in rows]
    excluded["recordings with no segments"] += len(scp.keys() - recordings)
    excluded["lines of text with no utterance"] += len(texts.keys() - {row["id"] for row in rows})
    tables = label_tables(folder, root, notes)
    # ESPnet's multilingual recipes have no utt2lang, and start each text with a tag.
    tags = {} if "language" in tables else _language_tags(texts)
    for row in rows:
        if tagged := tags.get(row["id"]):
            row["language"] = tagged[1]
        elif not tables.keys() - {"speaker", "gender"}:
            raise UserError(
                f"{folder} has no utt2lang. Add it, with a line 'utterance language' for "
                "each utterance."
            )
    add_labels(rows, recordings, tables, excluded, notes)
    for row in rows:
        if line := texts.get(row["id"]):
            row["text"] = tagged[2] if (tagged := tags.get(row["id"])) else line.rest
    place = folder.relative_to(root)
    notes += [
        f"{place / file.name} is not read: spans come from segments, and speakers from utt2spk."
        for file in sorted([*folder.glob("*rttm"), *folder.glob("*stm")])
    ]
    notes += [
        f"{place / file.name} is empty."
        for file in sorted([*folder.glob("segments"), *folder.glob("*[a-z]2[a-z]*")])
        if file.is_file() and not file.stat().st_size
    ]
    return rows


def _language_tags(texts: Table) -> dict[str, re.Match[str]]:
    tags = {key: tag for key, line in texts.items() if (tag := _LANGUAGE_TAG.fullmatch(line.rest))}
    names = {tag[1] for tag in tags.values()}
    if languages := set(filter(_is_language, names)):
        refuse(
            [texts[key] for key, tag in tags.items() if tag[1] not in languages],
            "These texts start with a tag that is no language, unlike the others",
            "Put the language's tag first, or add a utt2lang.",
        )
    return tags


def _is_language(tag: str) -> bool:
    """ML-SUPERB has tags such as `org_jpn`."""
    return tag.lower() not in _SOUNDS and any(map(labels.standard, [tag, tag.rpartition("_")[2]]))


def _audio_paths(scp: Table, folder: Path, root: Path) -> dict[str, str]:
    inputs = {key: found for key, line in scp.items() if (found := _input(line.rest))}
    refuse(
        [line for key, line in scp.items() if key not in inputs],
        "These entries do not name an audio file to be used as it is",
        pipes.NEXT_STEP,
    )
    base = pipes.recipe_folder(folder, (found.path for found in inputs.values()))
    stated, paths = read_table(folder / "reco2file_and_channel", root), {}
    sides = functools.cache(lambda: _sides(stated))  # beside mono files it may hold anything
    for key, found in inputs.items():
        path = str(base / expanduser(found.path))  # noqa: PTH111
        if found.side:
            path = _with_channel(path, found.side - 1)
        elif key in stated and _has_choice(path, scp[key]):
            path = audio.with_channel(path, sides()[key])
        paths[key] = path
    return paths


def _input(entry: str) -> pipes.Input | None:
    if entry.endswith("|"):
        return pipes.command_input(entry)
    is_archive_offset = re.search(r"\.ark:\d+$", entry)
    return pipes.Input(entry.strip("\"'")) if entry and not is_archive_offset else None


def _sides(table: Table) -> dict[str, int]:
    """Each recording's channel."""
    names = {key: ["", *line.rest.split()][-1] for key, line in table.items()}
    first_number = 0 if "0" in names.values() else 1
    sides = {key: _channel(name, first_number) for key, name in names.items()}
    refuse(
        [table[key] for key, side in sides.items() if side is None],
        "These lines do not end in a channel",
        "Write 'recording file A' or 'recording file B'.",
    )
    return {key: side or 0 for key, side in sides.items()}


def _channel(name: str, first_number: int) -> int | None:
    if re.fullmatch(r"[0-9]{1,3}", name):
        return int(name) - first_number
    return {"A": 0, "B": 1}.get(name.upper())


@per_file
def _is_mono(path: str) -> bool:
    try:
        return audio.num_channels(path) == 1
    except audio.AudioError:
        return False  # reported with all other unreadable audio, when that is indexed


def _has_choice(path: str, entry: Line) -> bool:
    """Whether an entry of wav.scp gives several channels."""
    is_mixed = entry.rest.endswith("|") and pipes.makes_mono(entry.rest)
    return split_channel(path)[1] is None and not is_mixed and not _is_mono(path)


def _with_channel(path: str, channel: int) -> str:
    return path if channel == 0 and _is_mono(path) else audio.with_channel(path, channel)


def _segment_rows(segments: Table, scp: Table, paths: dict[str, str]) -> list[Row]:
    fields = {key: line.rest.split() for key, line in segments.items()}
    refuse(
        [segments[key] for key, found in fields.items() if len(found) not in (3, 4)],
        "These lines are not 'utterance recording start end'",
        "Give these four fields, and at most a channel, with spaces between them.",
    )
    refuse(
        [segments[key] for key, found in fields.items() if found[0] not in paths],
        "The recordings of these segments are not in wav.scp",
        "Add them there, or delete the segments.",
    )

    @functools.cache
    def path_of(recording: str, name: str | None = None) -> str | None:
        path = paths[recording]
        if name is None or (channel := _channel(name, 0)) is None:
            return path if name is None else None
        if _has_choice(path, scp[recording]):
            return audio.with_channel(path, channel)
        return path if channel in (0, split_channel(path)[1]) else None

    rows = [
        {
            "id": key,
            "path": path_of(recording, *channel),
            "start": start,
            "end": None if re.fullmatch(r"-1(\.0*)?", end) else end,
            "origin": segments[key].origin,
            "recording": recording,
        }
        for key, (recording, start, end, *channel) in fields.items()
    ]
    refuse(
        [segments[row["id"]] for row in rows if row["path"] is None],
        "These segments end in no channel of what wav.scp and reco2file_and_channel give",
        "Count channels from 0, or delete the field.",
    )
    return rows
