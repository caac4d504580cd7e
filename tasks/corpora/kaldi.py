"""Kaldi data folders: one, or one for each split."""

import re
from collections import Counter
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from ..manifest.corpus import Listing
from . import pipes
from .common import Row, folders_containing, make_corpus, numbered_lines, split_names

LAYOUT = "wav.scp and utt2lang, directly or in a folder for each split"
_LANGUAGE_TAG = re.compile(r"\[([\w-]+)\]\s*(.*)")


class _Line(NamedTuple):
    rest: str
    origin: str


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
    for part in parts:
        if part.name in splits:
            rows += [row | {"split": splits[part.name]} for row in _rows(part, folder, excluded)]
        else:
            excluded["further training folders"] += 1
    return make_corpus(folder.name, rows, folder, excluded=excluded)


def _data_folders(root: Path) -> list[Path]:
    return folders_containing(root, ["wav.scp"], max_depth=2)


def _rows(folder: Path, root: Path, excluded: Counter[str]) -> list[Row]:
    tables = {
        name: _read_table(folder / name, root) if (folder / name).is_file() else {}
        for name in ("wav.scp", "segments", "utt2lang", "utt2spk", "text")
    }
    paths = _audio_paths(tables["wav.scp"], folder)
    if tables["segments"]:
        rows = _segment_rows(tables["segments"], paths)
    else:
        rows = [
            {"id": key, "path": paths[key], "origin": line.origin}
            for key, line in tables["wav.scp"].items()
        ]
    for name, column in (("utt2lang", "language"), ("utt2spk", "speaker")):
        _check_labels(tables[name], rows, name)
        for row in rows if tables[name] else ():
            row[column] = tables[name][row["id"]].rest
    for row in rows:
        if line := tables["text"].get(row["id"]):
            row["text"] = line.rest
        # ESPnet's multilingual recipes have no utt2lang, and start each text with a tag.
        if "language" not in row:
            if not (tagged := _LANGUAGE_TAG.fullmatch(row.get("text", ""))):
                raise UserError(
                    f"{folder} has no utt2lang. Add it, with a line 'utterance language' for "
                    "each utterance."
                )
            row["language"], row["text"] = tagged.groups()
    excluded["utterances of utt2lang with no audio"] += len(
        tables["utt2lang"].keys() - {row["id"] for row in rows}
    )
    return rows


def _read_table(path: Path, root: Path) -> dict[str, _Line]:
    table: dict[str, _Line] = {}
    for origin, line in numbered_lines(path, root):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            raise UserError(
                f"{origin} repeats '{key}' of {table[key].origin}. Delete one of the two."
            )
        table[key] = _Line("".join(rest).strip(), origin)
    return table


def _refuse(lines: list[_Line], fault: str, next_step: str) -> None:
    if lines:
        items = [f"{line.origin}: {line.rest[:200]}" for line in lines]
        raise UserError.listing(fault, items, next_step)


def _check_labels(table: dict[str, _Line], rows: list[Row], name: str) -> None:
    _refuse(
        [line for line in table.values() if len(line.rest.split()) != 1],
        f"These lines of {name} are not an utterance and one label",
        "Put a space between the two, and none inside the label.",
    )
    _refuse(
        [_Line(row["id"], row["origin"]) for row in rows if table and row["id"] not in table],
        f"These utterances are not in {name}",
        "Add them there, or delete them here.",
    )


def _audio_paths(scp: dict[str, _Line], folder: Path) -> dict[str, str]:
    inputs = {key: found for key, line in scp.items() if (found := _input(line.rest))}
    _refuse(
        [line for key, line in scp.items() if key not in inputs],
        "These entries do not name an audio file to be used as it is",
        pipes.NEXT_STEP,
    )
    base = pipes.recipe_folder(folder, (found.path for found in inputs.values()))
    paths = {key: str(base / expanduser(found.path)) for key, found in inputs.items()}  # noqa: PTH111
    one_channel = (key for key, found in inputs.items() if found.one_channel)
    _refuse(
        [scp[key] for key in one_channel if pipes.has_several_channels(paths[key])],
        "These entries pick one of several channels, and lidbench would mix them all",
        "Write each channel to a file of its own, and list those.",
    )
    return paths


def _input(entry: str) -> pipes.Input | None:
    if entry.endswith("|"):
        return pipes.command_input(entry)
    is_archive_offset = re.search(r"\.ark:\d+$", entry)
    return pipes.Input(entry.strip("\"'")) if entry and not is_archive_offset else None


def _segment_rows(segments: dict[str, _Line], paths: dict[str, str]) -> list[Row]:
    fields = {key: line.rest.split() for key, line in segments.items()}
    _refuse(
        [segments[key] for key, found in fields.items() if len(found) != 3],
        "These lines are not 'utterance recording start end'",
        "Give these four fields, with spaces between them.",
    )
    _refuse(
        [segments[key] for key, found in fields.items() if found[0] not in paths],
        "The recordings of these segments are not in wav.scp",
        "Add them there, or delete the segments.",
    )
    return [
        {
            "id": key,
            "path": paths[recording],
            "start": start,
            "end": None if re.fullmatch(r"-1(\.0*)?", end) else end,
            "origin": segments[key].origin,
        }
        for key, (recording, start, end) in fields.items()
    ]
